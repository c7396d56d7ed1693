"""Keeps the pool within its budget. The pool's brake wakes it, and `decide.shortage` says what to do."""

from __future__ import annotations

from pilotcg.base.units import format_size
from pilotcg.decide import shortage
from pilotcg.decide.budget import Budget
from pilotcg.decide.life import State
from pilotcg.decide.sampling import FASTEST_GROWTH_PER_SECOND
from pilotcg.manager.core import events as e
from pilotcg.manager.core import pauser, payloads, totals, warner
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload

_FOLLOW_UP_SECONDS = 0.02
_SOONEST_SURVEY_SECONDS = 0.1
_FEW_WAITERS = 4
_LEAVING_SECONDS = 3.0  # for waiters that were turned away to exit
_CROWDS_PATIENCE = 30.0  # for a crowd of launches that does not shrink


def no_usable_room(drawn: Budget) -> str:
    return (
        f"no usable room: only {format_size(drawn.attainable)} is left for payloads, so none is admitted. "
        f"The pilot keeps {format_size(drawn.reserve)}, and ended payloads left {format_size(drawn.leftovers)}"
    )


def tend(books: Books) -> None:
    """Count what ended payloads left behind, and draw up the budget again."""
    if (unowned := books.backend.unowned()) is not None:
        books.left_behind.know(unowned)
    elif books.left_behind.is_worth_counting:
        before = books.backend.pool_used()
        theirs = sum(payloads.measure(books, payload).used for payload in books.top_level())
        books.left_behind.count(min(before, books.backend.pool_used()) - theirs)
    rebudget(books)


def rebudget(books: Books, *, survey: bool = True) -> None:
    if survey:
        books.around = books.backend.survey()
        totals.note_peaks(books.totals, used=books.around.pool_used)
    before, drawn = books.budget, books.draw_up_budget()
    if drawn != before:
        payloads.set_budget(books, drawn)
        _announce(books, before, drawn)
    elif not survey:
        return
    set_pool(books)
    if survey:
        is_shared = len(books.payloads) > 1  # a lone payload that thrashes has nobody to make room for it
        fullness = is_shared * books.around.pool_used / max(drawn.limit, 1)
        books.thrashing = books.thrashing.advanced(books.now(), books.around.strain, fullness)
        books.emit(e.RestrainPilot(bool(books.payloads)))
    if books.payloads and books.around.pool_used >= books.thrashing.narrow(drawn).limit:
        books.remind("shortage")
    # The host has no brake, so it is watched closely while memory is borrowed, or could run out within a second.
    seconds = 0 if books.policy.burst > 1 else books.around.host_available / FASTEST_GROWTH_PER_SECOND
    if books.payloads and seconds < 1 and (drawn.host_is_short or books.policy.burst > 1):
        books.remind("survey", max(_SOONEST_SURVEY_SECONDS, seconds))


def _announce(books: Books, before: Budget, drawn: Budget) -> None:
    if before.is_usable != drawn.is_usable and not drawn.waits_for_neighbour:
        books.announce("there is room for payloads again" if drawn.is_usable else no_usable_room(drawn))
    elif before.leftovers != drawn.leftovers:
        books.announce(books.left_behind.problem or "what ended payloads left behind has gone")


def set_pool(books: Books) -> None:
    books.emit(e.SetPool(books.budget, books.budget.last_call if books.awaits_memory else books.budget.limit))


def forget_old_ooms(books: Books) -> None:
    """Once a second. The kernel counts an OOM for the pool, but does not say whom it killed.

    When the count has stood still for a second, each payload that lost no process takes note of it.
    If the host kills that payload later, the pool is then not taken for the cause.
    """
    settled, books.pool_ooms = books.pool_ooms, books.backend.pool_ooms()
    if settled == books.pool_ooms != books.settled_pool_ooms:
        books.settled_pool_ooms = settled
        for payload in books.payloads.values():
            if not payload.enclosure.evidence().oom_kills:
                payloads.update(books, payload, pool_ooms_seen=settled)


def most_waiters(books: Books) -> int:
    """A waiting `pilotcg run` takes its memory from the pool, so few may wait while that is short."""
    return _FEW_WAITERS if books.now() < books.shed_at + _LEAVING_SECONDS else books.host.most_payloads


def review(books: Books) -> None:
    drawn = books.thrashing.narrow(books.budget)
    if not books.awaits_memory and books.backend.pool_used() < drawn.limit:
        books.crowd = None
        return
    members = books.tenants()
    steps = _weigh(books, members, drawn, exact=False)
    if any(step.action == "condemn" for step in steps):
        if _pilot_is_shrinking(books):
            books.remind("survey", _SOONEST_SURVEY_SECONDS)
            return
        steps = _weigh(books, members, drawn, exact=True)
    if not any(payload.measured.usage.is_in_doubt for payload in members):
        for step in steps:
            _take(books, step, "shortage" if drawn == books.budget else "the pool was thrashing")

    awaited_memory, books.awaits_memory = books.awaits_memory, any(map(_is_leaving, members))
    if awaited_memory != books.awaits_memory:
        set_pool(books)
    if steps or awaited_memory or any(shortage.is_dying(p.life, books.now()) for p in members):
        books.remind("shortage", _FOLLOW_UP_SECONDS)


def _is_leaving(payload: Payload) -> bool:
    """Whether the payload is being ended or paused, and has not yet freed its memory."""
    is_swapping = payload.limits.is_swapped_out and payload.used > payload.life.size_when_paused // 4
    return is_swapping or payload.life.state is State.DOOMED


def _pilot_is_shrinking(books: Books) -> bool:
    """Whether a shortage that the pilot's own processes or the host caused is about to pass without an eviction."""
    if not (books.budget.pilot_has_outgrown or books.budget.host_is_short):
        return False
    if _crowd_is_leaving(books) or sum(waiter.caller.is_open for waiter in books.queue) > _FEW_WAITERS:
        books.shed_at = books.now()
        books.remind("queue")
    books.around = books.backend.survey()
    return most_waiters(books) == _FEW_WAITERS or books.draw_up_budget().limit > books.budget.limit


def _crowd_is_leaving(books: Books) -> bool:
    """On a busy node, launches take long to ask for room, and to exit once they are turned away."""
    admitted = {payload.origin.supervisor.pid for payload in books.payloads.values()}
    unstarted = len(books.backend.launchers() - admitted)
    if unstarted <= 2 * _FEW_WAITERS:  # each has forked its payload's process already
        return False
    if not books.crowd or unstarted < books.crowd[0]:
        books.crowd = unstarted, books.now()
    return books.now() < books.crowd[1] + _CROWDS_PATIENCE


def _weigh(books: Books, members: list[Payload], drawn: Budget, *, exact: bool) -> list[shortage.Step]:
    # Payloads first, then the pool: memory that is freed in between must not look like a shortage.
    for payload in members:
        payloads.measure(books, payload, exact=exact)
    totals.note_peaks(books.totals, used=(used := books.backend.pool_used()))
    weighed = [shortage.Member(pauser.as_candidate(books, payload), payload.life) for payload in members]
    return books.scheduler.victims(weighed, used, drawn, books.policy.grace, books.now())


def _take(books: Books, step: shortage.Step, kind: str) -> None:
    payload = books.payloads[step.id]
    if step.action == "spare":
        payloads.update(books, payload, life=payload.life.spared(), event="spared: the shortage has passed")
    elif step.action == "kill":
        payloads.note_largest(books, payload)
        payloads.kill(books, payload, step.cause)
    elif not (step.cause != "own_limit" and pauser.pause(books, payload)):
        warner.condemn(books, payload, step.cause)
    if step.reason:
        payloads.update(books, payload, event=f"{kind}: {step.reason}")
