"""Confines a payload's hook or salvage, which its supervisor runs."""

from __future__ import annotations

from pilotcg.backends.base import Spec
from pilotcg.decide import limits
from pilotcg.decide.life import State
from pilotcg.errors import Denied
from pilotcg.manager.core import changes
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire import messages as m

_LOOK_SECONDS = 0.02


def request(state: ManagerState, asked: e.Asked) -> m.Done | None:
    payload, process = state.payloads.get(asked.request["id"]), asked.child
    if payload and not process:
        dismiss(state, payload)
        return {}
    if not (payload and process and (payload.life.hook_until or payload.life.state is State.ENDED)):
        raise Denied("the time for it has passed")
    end(state, payload)
    transient, above = payload.transient, payload.parent.group if payload.parent else None
    task = state.backend.group(Spec(f"{process.pid}-{process.start}-side", process, None, above))
    transient.side_task = task, limits.for_side_task(payload.limits, state.budget, payload.life)
    state.emit(e.Confine(payload, *transient.side_task, asked.caller))
    state.remind("side task", _LOOK_SECONDS, payload)
    return None


def follow(state: ManagerState, payload: Payload) -> None:
    if payload.transient.side_task:
        task, its_limits = payload.transient.side_task
        task.measure()
        if task.is_past(its_limits, state.now()):
            state.emit(e.Kill(task))
        state.remind("side task", _LOOK_SECONDS, payload)


def dismiss(state: ManagerState, payload: Payload) -> None:
    """End it, and thaw the payload if that was frozen for it."""
    end(state, payload)
    if payload.life.hook_until is not None:
        changes.update(state, payload, life=payload.life.thawed())


def end(state: ManagerState, payload: Payload) -> None:
    if (transient := payload.transient).side_task:
        state.emit(e.Kill(transient.side_task[0]))
        state.emit(e.Remove(transient.side_task[0]))
        transient.side_task = None
