"""Why a payload ended, and what its owner should do about it."""

from __future__ import annotations

import math
import signal

import attrs

from pilotcg.base.units import MIB, format_size
from pilotcg.decide.life import Life
from pilotcg.wire.documents import Cause, Outcome

OUTCOME_OF_CAUSE: dict[Cause, Outcome] = {
    "own_limit": "memory_limit",
    "nested_limit": "memory_limit",
    "pool": "evicted",
    "host_short": "evicted",
    "starved": "evicted",
    "host": "host_oom",
    "stall": "stalled",
    "pilot_stopped": "signaled",
    "supervisor_lost": "signaled",
    "parent_ended": "signaled",
}
_REQUEST_STEP = 64 * MIB


@attrs.frozen
class Evidence:
    """What the kernel counted during the payload's life. None where nothing counts."""

    oom_kills: int | None = None
    own_ooms: int = 0
    nested_ooms: int = 0
    is_lost: bool = False


@attrs.frozen
class Ending:
    exit_code: int | None
    signal: int | None
    intent: Cause | None = None  # the cause, if the manager itself ended or doomed it
    evidence: Evidence = Evidence()
    shortage_above: Cause | None = None  # the cause that an OOM in its parent or its pool stands for
    warned_of: Cause | None = None  # the cause of a warning that it did not outlive
    filled_the_pool: bool = False


def fatal_warning(life: Life, grace: float) -> Cause | None:
    """A payload that quits when told of its eviction was evicted. One that quits near its limit chose to."""
    if life.warned_at is None or (life.ended_at or 0) > life.warned_at + grace + 1:
        return None
    return life.warned_of if life.warned_of != "own_limit" else None


def find_cause(ending: Ending) -> Cause | None:
    """None if it ended for reasons of its own."""
    evidence = ending.evidence
    if ending.exit_code == 0:
        return None
    killed = ending.signal == signal.SIGKILL or ending.exit_code == 128 + signal.SIGKILL  # through a shell
    was_hit = evidence.oom_kills and (evidence.own_ooms or not evidence.nested_ooms)
    found_dead = ending.intent in ("supervisor_lost", "parent_ended") and was_hit
    if ending.intent and not found_dead:
        return ending.intent
    if not (killed and evidence.oom_kills):
        return ending.warned_of
    if evidence.own_ooms:
        return "own_limit"
    # A nested limit may have killed long ago. If that does not explain every kill, a shortage above is likelier.
    is_unexplained = ending.shortage_above and evidence.oom_kills > evidence.nested_ooms
    if evidence.nested_ooms and not is_unexplained:
        return "nested_limit"
    return ending.shortage_above or "host"


def outcome_of(ending: Ending, cause: Cause | None) -> Outcome:
    if cause:
        return OUTCOME_OF_CAUSE[cause]
    has_no_status = ending.exit_code is None and ending.signal is None
    if has_no_status or (ending.signal == signal.SIGKILL and ending.evidence.is_lost):
        return "unknown"
    return "signaled" if ending.signal else "exited"


def suggest_request(request: int, limit: int) -> int:
    """A killed payload's real need is unknown, so this is half as much again as it had."""
    return math.ceil(max(request, limit) * 1.5 / _REQUEST_STEP) * _REQUEST_STEP


def request_for_files(need: int) -> int:
    return math.ceil(need * 1.1 / _REQUEST_STEP) * _REQUEST_STEP


def files_sentence(need: int | None, reread: int) -> str:
    """`reread` is 0 for a payload that was only observed."""
    if need is None:
        return ""
    remedy = f"ask for more memory, such as {format_size(request_for_files(need))}"
    if reread:
        return f" It was slowed by rereading {format_size(reread)} of files that did not fit in its limit; {remedy}."
    return f" Its mapped files would not have fitted in its limit, which may slow it a great deal; {remedy}."


def reach_sentence(has_survivors: bool) -> str:
    if has_survivors:
        return " Some of its processes still run, because they belong to another user, whom pilotcg may not signal."
    return " It went over its memory limit, but it ran as another user, whom pilotcg may not signal."


def _signal_name(number: int) -> str:
    try:
        return f"signal {number} ({signal.Signals(number).name})"
    except ValueError:
        return f"signal {number}"


def message_for(ending: Ending, cause: Cause | None, request: int, limit: int, detail: str) -> str:
    """One sentence for the job's owner."""
    innocent = "this was not its fault, so run it again unchanged"
    remedy = f"ask for more memory, such as {format_size(suggest_request(request, limit))}"
    sentences: dict[Cause, str] = {
        "own_limit": f"went over its memory limit of {format_size(limit)} and was killed; {remedy}",
        "nested_limit": "went over a memory limit that it set for itself inside its cgroup; "
        "raise that limit, since asking for more memory will not help",
        "pool": f"was evicted because the pilot ran short of memory; {innocent}",
        "host_short": f"was evicted because the machine ran short of memory; {innocent}",
        "starved": f"was evicted because the pilot had no cores left for it; {innocent}",
        "host": f"was killed by the kernel for a memory shortage outside the pilot's pool; {innocent}",
        "stall": f"was killed because it made no progress ({detail}); run it elsewhere",
        "pilot_stopped": f"was killed because the pilot stopped; {innocent}",
        "supervisor_lost": "was killed because the `pilotcg run` that supervised it was killed",
        "parent_ended": "was killed because the payload that it ran inside ended, or met its limit",
    }
    if cause == "pool" and ending.filled_the_pool:
        return (
            f"The payload was evicted because it needed more than the {format_size(limit)} that this pilot could give "
            "it; this was not its fault, so run it again where there is more memory."
        )
    if cause:
        return f"The payload {sentences[cause]}."
    if ending.exit_code is None and ending.signal is None:
        return "The payload ended, and its batch system did not say how."
    if outcome_of(ending, cause) == "unknown":
        return "The payload was killed, and its cgroup was removed before the cause could be read."
    how = (
        f"was ended by {_signal_name(ending.signal)}" if ending.signal else f"exited with {ending.exit_code}"
    )
    if kills := ending.evidence.oom_kills:
        how += f", after losing {kills} of its processes for lack of memory"
    return f"The payload {how}."
