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
from pilotcg.manager.core import adjustments, admission, finishing, measuring, payloads, reporting
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.policy.keys import Policy
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Outcome, Status

_BOOKKEEPING = (e.Save, e.Remind, e.Answer, e.Tell, e.Log, e.Audit, e.Store, e.Leave)
# A payload is killed only because its pilot, its supervisor or the payload that it runs in has ended.
_ALLOWED = (*_BOOKKEEPING, e.Confine, e.Apply, e.Repair, e.WriteFile, e.Kill, e.Remove)


def harmless_policy(policy: Policy) -> Policy:
    """No payload has a limit of its own, and what outlives one is left alone."""
    return attrs.evolve(policy, strict=False, memory_max=None, linger=None)


def harmless_effects(books: Books, effects: list[e.Effect]) -> list[e.Effect]:
    return [_made_harmless(books, effect) for effect in effects if isinstance(effect, _ALLOWED)]


def _made_harmless(books: Books, effect: e.Effect) -> e.Effect:
    if isinstance(effect, (e.Apply, e.Confine)):
        return effect._replace(limits=limits.unlimited(effect.limits.usable))
    if isinstance(effect, e.Leave):
        _show_no_overbooking(books, effect.status)
    elif isinstance(effect, e.Answer):
        reply: Any = effect.reply
        if "status" in reply:
            _show_no_overbooking(books, reply["status"])
        elif "caution" in reply:
            reply["caution"] = None
    return effect


def _show_no_overbooking(books: Books, status: Status) -> None:
    pool, allocation = status["pool"], books.budget.allocation
    pool["bookable"], pool["most_bookable"], pool["room"] = allocation, books.budget.share, allocation
    pool["unbooked"] = allocation - books.budget.leftovers - int(books.booked.memory)
    pool["overbook"], pool["overbook_cpus"], pool["overbook_reason"] = 1.0, None, "only observing"
    pool["openings"] = []
    pool["admitting"] = pool["usable"] = True
    for payload in status["payloads"]:
        payload["ends_claim"] = False


def _note(books: Books, payload: Payload, outcome: Outcome) -> None:
    if payload.findings.would_have is None:
        event = f"enforcement would have ended it as {outcome}"
        payloads.update(books, payload, would_have=outcome, event=event)


def _survivors(books: Books) -> list[Payload]:
    """The payloads that would still be running under enforcement."""
    return [payload for payload in books.running() if payload.findings.would_have is None]


def _launch(books: Books, asked: e.Asked) -> None:
    record, policy = admission.record_for(books, asked), books.written_policy
    is_repeat = record.origin.id in books.payloads or record.origin.id in books.entries
    if not is_repeat and (reason := admission.why_too_many(books)):
        admission.refuse(books, record, asked.caller, PilotcgError(reason))  # so that it runs unmanaged
    elif is_repeat or record.origin.parent_id or books.is_stopping:
        admission.launch(books, asked)
    else:
        pilot = attrs.evolve(measuring.snapshot(books), used=sum(each.used for each in _survivors(books)))
        no_room = books.scheduler.obstacle(record.demand.ask, pilot)
        payload = admission.admit(books, record, asked.caller)
        if no_room or budget.why_never(policy, books.budget, record.demand.request):
            _note(books, payload, "refused")


def _review_payload(books: Books, payload: Payload) -> None:
    limit = limits.own_limit(books.written_policy, payload.demand)
    if payload.findings.would_have is None and limit and payload.used > limit:
        usage = payloads.measure(books, payload, exact=True)
        if usage.used > limit and not usage.is_in_doubt:
            _note(books, payload, "memory_limit")
    _review_pool(books)


def _review_pool(books: Books) -> None:
    if books.backend.pool_used() >= books.budget.limit:
        members = [shortage.Member(survivor.candidate, survivor.life) for survivor in _survivors(books)]
        used = sum(member.candidate.used for member in members)
        for step in books.scheduler.victims(members, used, books.budget, 0, books.now()):
            _note(books, books.payloads[step.id], "memory_limit" if step.cause == "own_limit" else "evicted")


def _act_on_stall(books: Books, payload: Payload) -> None:
    """The job's ad is left alone too, since a job's hold expression may depend on it."""
    if payload.findings.is_stalled and books.policy.stall_action == "kill":
        _note(books, payload, "stalled")


def _clear_out(books: Books, payload: Payload) -> None:
    """The kernel's record of the peak also shows a spike that fell between two looks."""
    payloads.measure(books, payload)
    limit = limits.own_limit(books.written_policy, payload.demand)
    if limit and (reporting.peak_of(payload.measured) or 0) > limit:
        _note(books, payload, "memory_limit")
    finishing.clear_out(books, payload)


REQUESTS: dict[str, Callable[[Books, e.Asked], m.Reply | None]] = {
    "launch": _launch,
    "resize": adjustments.resize_unchecked,
}
POOL_CUES: dict[Topic, Callable[[Books], object]] = {"shortage": _review_pool}
PAYLOAD_CUES: dict[Topic, Callable[[Books, Payload], object]] = {
    "measured": _review_payload,
    "stall": _act_on_stall,
    "clear out": _clear_out,
}
