"""Keeps deadlines from running while the pilot's processes are stopped and the manager is not.

A batch system without cgroups suspends a job by signalling its process group or session, which the manager has left.
Where the manager is stopped too, `base.clock` leaves the time out.
"""

from __future__ import annotations

from pilotcg.decide.life import State
from pilotcg.manager.core import changes
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState

_CHECK_SECONDS = 0.1
_WITH_A_DEADLINE = (State.WARNED, State.DOOMED, State.PAUSED)


def _is_suspended(state: ManagerState, payload: Payload) -> bool:
    is_stopped = state.backend.is_stopped
    return is_stopped(payload.origin.supervisor) and (
        payload.limits.is_frozen or is_stopped(payload.origin.main)
    )


def hold_deadlines(state: ManagerState) -> None:
    """A grace stands still only if all payloads do. Otherwise the others would go on needing the victim's memory."""
    before, state.suspension_checked_at = state.suspension_checked_at, state.now()
    elapsed = state.suspension_checked_at - before
    for waiter in state.queue:
        if waiter.until > waiter.since and state.backend.is_stopped(waiter.record.origin.supervisor):
            waiter.until += elapsed
    if timed := [each for each in state.payloads.values() if each.life.state in _WITH_A_DEADLINE]:
        state.remind("suspension", _CHECK_SECONDS)
        living = (each for each in state.payloads.values() if not each.life.is_ending)
        for payload in timed if all(_is_suspended(state, each) for each in living) else ():
            changes.update(state, payload, life=payload.life.delayed(elapsed))
