"""When a victim can be paused instead of evicted, and when it goes on."""

from __future__ import annotations

import signal

from pilotcg.base.units import MIB, format_size
from pilotcg.decide import victims
from pilotcg.decide.life import Life
from pilotcg.decide.victims import Candidate
from pilotcg.policy.keys import Policy

_RESUME_BELOW = 0.95  # of the limit, counting what comes back
_SLOWEST_BYTES_PER_SECOND = 20 * MIB
_SECONDS_TO_BEGIN = 20.0  # on a crowded node, reclaim waits for a CPU too
_ASKING_TO_END = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
# A payload's own timers and children, and job control, can wait until its pause is over.
_CAN_WAIT = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGCHLD, signal.SIGURG, signal.SIGIO}
_CAN_WAIT |= {signal.SIGWINCH, signal.SIGCONT, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def life_after(signals: set[int], life: Life, grace: float, now: float) -> Life:
    """A paused payload that has been sent these signals is awake until it ends, or for one grace period."""
    if not signals.isdisjoint(_ASKING_TO_END):
        return life.woken()
    return life.woken(until=now + grace) if signals - _CAN_WAIT else life


def why_not(policy: Policy, victim: Candidate, free_swap: int, *, has_company: bool) -> str | None:
    if policy.on_shortage != "pause":
        return "the policy is to evict"
    if not has_company:
        return "no other payload could make room for it"
    if free_swap < victim.used:
        return f"only {format_size(free_swap)} of swap is free" if free_swap else "there is no swap to use"
    return None


def why_give_up(
    policy: Policy, life: Life, resident: int, now: float, *, is_refused: bool = False
) -> str | None:
    """Why a paused payload must be evicted after all."""
    if now - (life.paused_at or now) > policy.pause_max:
        return "it has been paused for as long as pool.pause_max allows"
    allowed = _SECONDS_TO_BEGIN + life.size_when_paused / _SLOWEST_BYTES_PER_SECOND
    is_late = now - (life.swapping_since or now) > allowed
    if (is_late or is_refused) and not life.is_awake and resident > max(life.size_when_paused // 4, 8 * MIB):
        cause = "the kernel will swap no more of it" if is_refused else "swap is too slow"
        return f"{cause}, and {format_size(resident)} of it is still in memory"
    return None


def next_to_resume(paused: list[Candidate], used: int, limit: int, *, has_company: bool) -> Candidate | None:
    """The most valuable paused payload, if there is room for what it used when it was paused."""
    first = victims.in_eviction_order(paused)[-1]
    return first if used + first.used < _RESUME_BELOW * limit or not has_company else None
