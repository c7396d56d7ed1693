"""Keeps the pool within its budget. The pool's brake wakes it, and `decide.shortage` says what to do."""

from __future__ import annotations

from pilotcg.base.units import format_size
from pilotcg.decide import shortage
from pilotcg.decide.budget import Budget
from pilotcg.decide.life import State
from pilotcg.decide.sampling import FASTEST_GROWTH_PER_SECOND
from pilotcg.manager.core import changes, pauser, totals, warner
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState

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


def recount(state: ManagerState) -> None:
    """Count what ended payloads left behind, and draw up the budget again."""
    if (unowned := state.backend.unowned()) is not None:
        state.left_behind.know(unowned)
    elif state.left_behind.is_worth_counting:
        before = state.backend.pool_used()
        theirs = sum(changes.measure(state, payload).used for payload in state.top_level())
        state.left_behind.count(min(before, state.backend.pool_used()) - theirs)
    rebudget(state)


def rebudget(state: ManagerState, *, measure: bool = True) -> None:
    if measure:
        state.around = state.backend.measure_pool()
        totals.note_peaks(state.totals, used=state.around.pool_used)
    before, drawn = state.budget, state.draw_up_budget()
    if drawn != before:
        changes.set_budget(state, drawn)
        _announce(state, before, drawn)
    elif not measure:
        return
    set_pool(state)
    if measure:
        is_shared = len(state.payloads) > 1  # a lone payload that thrashes has nobody to make room for it
        fullness = is_shared * state.around.pool_used / max(drawn.limit, 1)
        state.thrashing = state.thrashing.advanced(state.now(), state.around.strain, fullness)
        state.emit(e.RestrainPilot(bool(state.payloads)))
    if state.payloads and state.around.pool_used >= state.thrashing.narrow(drawn).limit:
        state.remind("shortage")
    # The host has no brake, so it is watched closely while memory is borrowed, or could run out within a second.
    seconds = 0 if state.policy.burst > 1 else state.around.host_available / FASTEST_GROWTH_PER_SECOND
    if state.payloads and seconds < 1 and (drawn.host_is_short or state.policy.burst > 1):
        state.remind("measure pool", max(_SOONEST_SURVEY_SECONDS, seconds))


def _announce(state: ManagerState, before: Budget, drawn: Budget) -> None:
    if before.is_usable != drawn.is_usable and not drawn.waits_for_neighbour:
        state.announce("there is room for payloads again" if drawn.is_usable else no_usable_room(drawn))
    elif before.leftovers != drawn.leftovers:
        state.announce(state.left_behind.problem or "what ended payloads left behind has gone")


def set_pool(state: ManagerState) -> None:
    state.emit(
        e.SetPool(state.budget, state.budget.high_during_grace if state.awaits_memory else state.budget.limit)
    )


def forget_old_ooms(state: ManagerState) -> None:
    """Once a second. The kernel counts an OOM for the pool, but does not say whom it killed.

    When the count has stood still for a second, each payload that lost no process takes note of it.
    If the host kills that payload later, the pool is then not taken for the cause.
    """
    settled, state.pool_ooms = state.pool_ooms, state.backend.pool_ooms()
    if settled == state.pool_ooms != state.settled_pool_ooms:
        state.settled_pool_ooms = settled
        for payload in state.payloads.values():
            if not payload.group.evidence().oom_kills:
                changes.update(state, payload, pool_ooms_seen=settled)


def most_waiters(state: ManagerState) -> int:
    """A waiting `pilotcg run` takes its memory from the pool, so few may wait while that is short."""
    return _FEW_WAITERS if state.now() < state.shed_at + _LEAVING_SECONDS else state.host.most_payloads


def review(state: ManagerState) -> None:
    drawn = state.thrashing.narrow(state.budget)
    if not state.awaits_memory and state.backend.pool_used() < drawn.limit:
        state.crowd = None
        return
    members = state.tenants()
    steps = _weigh(state, members, drawn, exact=False)
    if any(step.action == "condemn" for step in steps):
        if _pilot_is_shrinking(state):
            state.remind("measure pool", _SOONEST_SURVEY_SECONDS)
            return
        steps = _weigh(state, members, drawn, exact=True)
    if not any(payload.measured.usage.is_in_doubt for payload in members):
        for step in steps:
            _take(state, step, "shortage" if drawn == state.budget else "the pool was thrashing")

    awaited_memory, state.awaits_memory = state.awaits_memory, any(map(_is_leaving, members))
    if awaited_memory != state.awaits_memory:
        set_pool(state)
    if steps or awaited_memory or any(shortage.is_dying(p.life, state.now()) for p in members):
        state.remind("shortage", _FOLLOW_UP_SECONDS)


def _is_leaving(payload: Payload) -> bool:
    """Whether the payload is being ended or paused, and has not yet freed its memory."""
    is_swapping = payload.limits.is_swapped_out and payload.used > payload.life.size_when_paused // 4
    return is_swapping or payload.life.state is State.DOOMED


def _pilot_is_shrinking(state: ManagerState) -> bool:
    """Whether a shortage that the pilot's own processes or the host caused is about to pass without an eviction."""
    if not (state.budget.pilot_has_outgrown or state.budget.host_is_short):
        return False
    if _crowd_is_leaving(state) or sum(waiter.caller.is_open for waiter in state.queue) > _FEW_WAITERS:
        state.shed_at = state.now()
        state.remind("queue")
    state.around = state.backend.measure_pool()
    return most_waiters(state) == _FEW_WAITERS or state.draw_up_budget().limit > state.budget.limit


def _crowd_is_leaving(state: ManagerState) -> bool:
    """On a busy node, launches take long to ask for room, and to exit once they are turned away."""
    admitted = {payload.origin.supervisor.pid for payload in state.payloads.values()}
    unstarted = len(state.backend.launchers() - admitted)
    if unstarted <= 2 * _FEW_WAITERS:  # each has forked its payload's process already
        return False
    if not state.crowd or unstarted < state.crowd[0]:
        state.crowd = unstarted, state.now()
    return state.now() < state.crowd[1] + _CROWDS_PATIENCE


def _weigh(state: ManagerState, members: list[Payload], drawn: Budget, *, exact: bool) -> list[shortage.Step]:
    # Payloads first, then the pool: memory that is freed in between must not look like a shortage.
    for payload in members:
        changes.measure(state, payload, exact=exact)
    totals.note_peaks(state.totals, used=(used := state.backend.pool_used()))
    weighed = [shortage.Member(pauser.as_candidate(state, payload), payload.life) for payload in members]
    return state.scheduler.victims(weighed, used, drawn, state.policy.grace, state.now())


def _take(state: ManagerState, step: shortage.Step, kind: str) -> None:
    payload = state.payloads[step.id]
    if step.action == "spare":
        changes.update(state, payload, life=payload.life.spared(), event="spared: the shortage has passed")
    elif step.action == "kill":
        changes.note_largest(state, payload)
        changes.kill(state, payload, step.cause)
    elif not (step.cause != "own_limit" and pauser.pause(state, payload)):
        warner.condemn(state, payload, step.cause)
    if step.reason:
        changes.update(state, payload, event=f"{kind}: {step.reason}")
