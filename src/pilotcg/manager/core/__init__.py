"""The manager's decisions: an event goes in, the state changes, and effects come out.

The core reads its backend's measurements and a clock. It writes nothing and calls nobody back, so
`manager.driver` can run it on a real kernel, and a test on a made-up one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pilotcg.backends.base import Topic, Wakeup
from pilotcg.errors import PilotcgError
from pilotcg.manager.core import (
    adjustments,
    admission,
    arbiter,
    booking,
    finishing,
    inspector,
    journalling,
    lifecycle,
    monitor,
    observing,
    pauser,
    requests,
    side_tasks,
    suspension,
    warner,
)
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire import messages as m
from pilotcg.wire import protocol

_SCORE_REFUSED = "the kernel refused an oom_score_adj: its OOM killer may pick out of order"
# By op. A handler that returns no reply answers later, or never.
_REQUESTS: dict[str, Callable[[ManagerState, e.Asked], m.Reply | None]] = {
    "launch": admission.launch,
    "attach": requests.attach,
    "wake": requests.wake,
    "side_task": side_tasks.request,
    "finish": requests.finish,
    "own": requests.own,
    "status": requests.status,
    "set": adjustments.set_file,
    "prioritise": adjustments.set_priority,
    "resize": adjustments.resize,
    "hold": requests.hold,
    "watch": requests.watch,
    "stop": lifecycle.stop_for_caller,
}
_POOL_WAKEUPS: dict[Topic, Callable[[ManagerState], object]] = {
    "start": lifecycle.start,
    "tick": lifecycle.tick,
    "stop": lifecycle.stop,
    "drain": lifecycle.drain,
    "suspension": suspension.hold_deadlines,
    "wind down": lifecycle.wind_down,
    "measure pool": arbiter.rebudget,
    "shortage": arbiter.review,
    "queue": admission.serve_queue,
    "paused": pauser.check_paused,
    "classes": booking.review_classes,
    "score refused": lambda state: state.notice(_SCORE_REFUSED),
}
_PAYLOAD_WAKEUPS: dict[Topic, Callable[[ManagerState, Payload], object]] = {
    "sample memory": monitor.sample_and_plan,
    "brake": monitor.on_brake,
    "measured": warner.review,
    "check threads": inspector.check_threads,
    "files": inspector.check_files,
    "stall": inspector.act_on_stall,
    "side task": side_tasks.follow,
    "supervisor": finishing.check_supervisor,
    "clear out": finishing.clear_out,
}
_RESULTS: dict[type, Callable[[ManagerState, Any, Any], object]] = {
    e.Confine: admission.after_confining,
    e.WriteFile: adjustments.after_writing,
    e.Squeeze: adjustments.after_squeezing,
    e.Repair: inspector.after_repair,
    e.Remove: finishing.after_removal,
    e.Store: journalling.after_storing,
}


class Core:
    def __init__(self, state: ManagerState) -> None:
        self.state = state
        self._requests, self._pool_wakeups, self._payload_wakeups = _REQUESTS, _POOL_WAKEUPS, _PAYLOAD_WAKEUPS
        self._amend: Callable[[ManagerState, list[e.Effect]], list[e.Effect]] = lambda _, effects: effects
        if state.policy.observe:
            state.policy = observing.harmless_policy(state.policy)
            self._requests = _REQUESTS | observing.REQUESTS
            self._pool_wakeups = _POOL_WAKEUPS | observing.POOL_WAKEUPS
            self._payload_wakeups = _PAYLOAD_WAKEUPS | observing.PAYLOAD_WAKEUPS
            self._amend = observing.harmless_effects

    def step(self, event: e.Event) -> list[e.Effect]:
        """If a measurement fails with OSError, `take_effects` still has the effects of what did change."""
        self._handle(event)
        while self.state.follow_ups:
            self._handle(self.state.follow_ups.pop(0))
        return self.take_effects()

    def take_effects(self) -> list[e.Effect]:
        return self._amend(self.state, self.state.take_effects())

    def _handle(self, event: e.Event) -> None:
        state = self.state
        if isinstance(event, Wakeup):
            if event.id is None:
                self._pool_wakeups[event.topic](state)
            elif payload := state.payloads.get(event.id):
                self._payload_wakeups[event.topic](state, payload)
        elif isinstance(event, e.Done):
            _RESULTS[type(event.effect)](state, event.effect, event.result)
        elif isinstance(event, e.HungUp):
            requests.hung_up(state, event.caller)
        else:
            state.last_busy_at = state.now()
            try:
                if (reply := self._requests[event.request["op"]](state, event)) is not None:
                    state.emit(e.Answer(event.caller, reply))
            except PilotcgError as error:
                state.emit(e.Tell(event.caller, protocol.failure(error)))
