"""All that differs with `observe`: the same decisions are made, noted as `would_have`, and not carried out.

The core swaps in the handlers below, and passes its effects through `harmless_effects`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from pilotcg.backends.base import Topic
from pilotcg.decide import budget, limits, shortage
from pilotcg.errors import PilotcgError
from pilotcg.manager.core import adjustments, admission, changes, finishing, measuring, reporting
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.policy.keys import Policy
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Outcome, Status

_BOOKKEEPING = (e.Save, e.Remind, e.Answer, e.Tell, e.Log, e.Audit, e.Store, e.Leave)
# A payload is killed only because its pilot, its supervisor or the payload that it runs in has ended.
_ALLOWED = (*_BOOKKEEPING, e.Confine, e.Apply, e.Repair, e.WriteFile, e.Kill, e.Remove)


def harmless_policy(policy: Policy) -> Policy:
    """No payload has a limit of its own, and what outlives one is left alone."""
    return attrs.evolve(policy, strict=False, memory_max=None, linger=None)


def harmless_effects(state: ManagerState, effects: list[e.Effect]) -> list[e.Effect]:
    return [_made_harmless(state, effect) for effect in effects if isinstance(effect, _ALLOWED)]


def _made_harmless(state: ManagerState, effect: e.Effect) -> e.Effect:
    if isinstance(effect, (e.Apply, e.Confine)):
        return effect._replace(limits=limits.unlimited(effect.limits.usable))
    if isinstance(effect, e.Leave):
        _show_no_overbooking(state, effect.status)
    elif isinstance(effect, e.Answer):
        reply: Any = effect.reply
        if "status" in reply:
            _show_no_overbooking(state, reply["status"])
        elif "caution" in reply:
            reply["caution"] = None
    return effect


def _show_no_overbooking(state: ManagerState, status: Status) -> None:
    pool, allocation = status["pool"], state.budget.allocation
    pool["bookable"], pool["most_bookable"], pool["room"] = allocation, state.budget.share, allocation
    pool["unbooked"] = allocation - state.budget.leftovers - int(state.booked.memory)
    pool["overbook"], pool["overbook_cpus"], pool["overbook_reason"] = 1.0, None, "only observing"
    pool["openings"] = []
    pool["admitting"] = pool["usable"] = True
    for payload in status["payloads"]:
        payload["ends_claim"] = False


def _note(state: ManagerState, payload: Payload, outcome: Outcome) -> None:
    if payload.facts.would_have is None:
        event = f"enforcement would have ended it as {outcome}"
        changes.update(state, payload, would_have=outcome, event=event)


def _survivors(state: ManagerState) -> list[Payload]:
    """The payloads that would still be running under enforcement."""
    return [payload for payload in state.running() if payload.facts.would_have is None]


def _launch(state: ManagerState, asked: e.Asked) -> None:
    record, policy = admission.record_for(state, asked), state.written_policy
    is_repeat = record.origin.id in state.payloads or record.origin.id in state.entries
    if not is_repeat and (reason := admission.why_too_many(state)):
        admission.refuse(state, record, asked.caller, PilotcgError(reason))  # so that it runs unmanaged
    elif is_repeat or record.origin.parent_id or state.is_stopping:
        admission.launch(state, asked)
    else:
        pilot = attrs.evolve(measuring.snapshot(state), used=sum(each.used for each in _survivors(state)))
        no_room = state.scheduler.obstacle(record.demand.ask, pilot)
        payload = admission.admit(state, record, asked.caller)
        if no_room or budget.why_never(policy, state.budget, record.demand.request):
            _note(state, payload, "refused")


def _review_payload(state: ManagerState, payload: Payload) -> None:
    limit = limits.own_limit(state.written_policy, payload.demand)
    if payload.facts.would_have is None and limit and payload.used > limit:
        usage = changes.measure(state, payload, exact=True)
        if usage.used > limit and not usage.is_in_doubt:
            _note(state, payload, "memory_limit")
    _review_pool(state)


def _review_pool(state: ManagerState) -> None:
    if state.backend.pool_used() >= state.budget.limit:
        members = [shortage.Member(survivor.candidate, survivor.life) for survivor in _survivors(state)]
        used = sum(member.candidate.used for member in members)
        for step in state.scheduler.victims(members, used, state.budget, 0, state.now()):
            _note(state, state.payloads[step.id], "memory_limit" if step.cause == "own_limit" else "evicted")


def _act_on_stall(state: ManagerState, payload: Payload) -> None:
    """The job's ad is left alone too, since a job's hold expression may depend on it."""
    if payload.facts.is_stalled and state.policy.stall_action == "kill":
        _note(state, payload, "stalled")


def _clear_out(state: ManagerState, payload: Payload) -> None:
    """The kernel's record of the peak also shows a spike that fell between two looks."""
    changes.measure(state, payload)
    limit = limits.own_limit(state.written_policy, payload.demand)
    if limit and (reporting.peak_of(payload.measured) or 0) > limit:
        _note(state, payload, "memory_limit")
    finishing.clear_out(state, payload)


REQUESTS: dict[str, Callable[[ManagerState, e.Asked], m.Reply | None]] = {
    "launch": _launch,
    "resize": adjustments.resize_unchecked,
}
POOL_WAKEUPS: dict[Topic, Callable[[ManagerState], object]] = {"shortage": _review_pool}
PAYLOAD_WAKEUPS: dict[Topic, Callable[[ManagerState, Payload], object]] = {
    "measured": _review_payload,
    "stall": _act_on_stall,
    "clear out": _clear_out,
}
