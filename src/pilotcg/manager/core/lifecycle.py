"""The manager's own life: taking over, the chores of each second, and stopping."""

from __future__ import annotations

from pilotcg.decide.life import State
from pilotcg.linux.proc import Process
from pilotcg.manager.core import (
    arbiter,
    changes,
    finishing,
    inspector,
    journalling,
    monitor,
    suspension,
    totals,
)
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.records import decode
from pilotcg.manager.core.state import ManagerState
from pilotcg.manager.core.status import describe

_LONGEST_END_SECONDS = finishing.KILL_PATIENCE + 15.0  # to die, salvage and report, when the pilot stops
_SIGNALS_SECONDS = 1.0  # for a SIGTERM that ended the pilot to be reported by the supervisors too
_SECONDS_TO_DORMANCY = 10.0


def start(state: ManagerState) -> None:
    if state.totals["managers"] > 1:
        _take_over(state)
    state.has_unsaved_totals = True
    state.remind("tick", 1)
    journalling.store(state)
    arbiter.rebudget(state)
    if state.is_stopping:
        drain(state)


def _take_over(state: ManagerState) -> None:
    journalling.recall(state)
    saved, state.inherited = state.inherited, {}
    in_order = sorted(map(decode, saved.values()), key=lambda record: record.life.started)
    adopted = [changes.add(state, record) for record in in_order]
    changes.set_budget(state, state.draw_up_budget())
    state.emit(e.Sweep(set(state.payloads)))
    for payload in adopted:
        _adopt(state, payload)
    for payload in reversed(adopted):
        if payload.id in state.payloads and (payload.id in state.entries or payload.facts.is_journalled):
            finishing.retire(state, payload)
    state.remind("paused")
    state.announce(f"a new manager adopted {len(state.payloads)} payloads")


def _adopt(state: ManagerState, payload: Payload) -> None:
    """The watchdog has lifted the brakes, so any grace is over, and a paused payload has been running."""
    state.emit(e.Apply(payload.group, payload.limits))  # so that the backend knows what there is to undo
    life = payload.life.taken_over(state.now())
    if life.state is State.DOOMED and life.paused_at is not None:
        changes.kill(state, payload, "pool")
    else:
        has_grace = life.state in (State.WARNED, State.DOOMED)
        changes.update(state, payload, life=life.spared() if has_grace else life)
    inspector.check_files(state, payload)
    monitor.sample_and_plan(state, payload)


def tick(state: ManagerState) -> None:
    state.remind("tick", 1)
    finishing.check_endings(state)
    arbiter.forget_old_ooms(state)
    arbiter.recount(state)
    state.follow_up("classes")
    journalling.forget_old(state)
    journalling.store(state)
    _meter(state)
    suspension.hold_deadlines(state)
    if state.kill_at is None and state.pilot_has_gone():
        state.emit(e.Log("the pilot has ended"))
        stop(state, state.policy.grace if state.is_stopping else _SIGNALS_SECONDS, spare_terminated=True)
    elif _is_unwanted(state):
        state.emit(
            e.Log("the shell that started the manager has ended; the next `run` brings the manager back")
        )
        state.emit(e.Leave(describe(state), [], [], is_dormant=True))


def _is_unwanted(state: ManagerState) -> bool:
    """Where nothing says which process is the pilot, the manager can only guess, and so it ends nothing."""
    if state.payloads or state.queue or state.watchers or state.is_stopping or journalling.unwritten(state):
        state.last_busy_at = state.now()
    starter, is_idle = state.plan["starter"], state.now() >= state.last_busy_at + _SECONDS_TO_DORMANCY
    return is_idle and starter is not None and not state.backend.is_alive(Process(*starter))


def _meter(state: ManagerState) -> None:
    before, state.metered_at = state.metered_at, state.now()
    used = sum(payload.used for payload in state.top_level())
    totals.add_time(
        state.totals, state.metered_at - before, int(state.booked.memory), state.booked.cpus, used
    )
    state.has_unsaved_totals = True


def stop_for_caller(state: ManagerState, asked: e.Asked) -> None:
    state.awaiting_stop.append(asked.caller)
    stop(state)


def drain(state: ManagerState) -> None:
    """Refuse new payloads, and end when the running ones have."""
    state.is_stopping = state.has_unsaved_totals = state.has_changed = True
    state.remind("wind down")


def stop(state: ManagerState, delay: float = 0, *, spare_terminated: bool = False) -> None:
    """Drain, and kill the payloads after `delay`. A site that has sent them SIGTERM times their grace itself."""
    is_stricter = state.spares_terminated and not spare_terminated
    if state.kill_at is None or is_stricter:
        state.kill_at = state.now() + delay
    state.spares_terminated &= spare_terminated
    drain(state)


def wind_down(state: ManagerState) -> None:
    for payload in state.tenants() if state.kill_at is not None and state.now() >= state.kill_at else ():
        if state.spares_terminated and payload.facts.was_terminated:
            continue
        if state.now() > (state.kill_at or 0) + _LONGEST_END_SECONDS:
            finishing.abandon(state, payload, "pilot_stopped")
        elif state.backend.is_alive(payload.origin.main):
            changes.kill(state, payload, "pilot_stopped")
    if state.payloads or state.queue or state.awaiting_disk:
        state.remind("wind down", 0.02 if state.kill_at else 0.2)
        return
    _meter(state)
    state.audit("stop", payloads=sum(state.totals["outcomes"].values()))
    state.emit(e.Leave(describe(state), journalling.unwritten(state), state.awaiting_stop))
