"""The manager's decisions: an event goes in, the books change, and effects come out.

The core reads its backend's measurements and a clock. It writes nothing and calls nobody back, so
`manager.driver` can run it on a real kernel, and a test on a made-up one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pilotcg.backends.base import Cue, Topic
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
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.wire import messages as m
from pilotcg.wire import protocol

_SCORE_REFUSED = "the kernel refused an oom_score_adj: its OOM killer may pick out of order"
# By op. A handler that returns no reply answers later, or never.
_REQUESTS: dict[str, Callable[[Books, e.Asked], m.Reply | None]] = {
    "launch": admission.launch,
    "attach": requests.attach,
    "wake": requests.wake,
    "aide": side_tasks.request,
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
_POOL_CUES: dict[Topic, Callable[[Books], object]] = {
    "start": lifecycle.start,
    "tick": lifecycle.tick,
    "stop": lifecycle.stop,
    "drain": lifecycle.drain,
    "suspension": suspension.hold_deadlines,
    "wind down": lifecycle.wind_down,
    "survey": arbiter.rebudget,
    "shortage": arbiter.review,
    "queue": admission.serve_queue,
    "paused": pauser.tend,
    "classes": booking.review_classes,
    "score refused": lambda books: books.notice(_SCORE_REFUSED),
}
_PAYLOAD_CUES: dict[Topic, Callable[[Books, Payload], object]] = {
    "look": monitor.look_and_plan,
    "brake": monitor.on_brake,
    "measured": warner.review,
    "inspect": inspector.inspect,
    "files": inspector.check_files,
    "stall": inspector.act_on_stall,
    "side task": side_tasks.follow,
    "supervisor": finishing.check_supervisor,
    "clear out": finishing.clear_out,
}
_RESULTS: dict[type, Callable[[Books, Any, Any], object]] = {
    e.Confine: admission.after_confining,
    e.WriteFile: adjustments.after_writing,
    e.Repair: inspector.after_repair,
    e.Remove: finishing.after_removal,
    e.Store: journalling.after_storing,
}


class Core:
    def __init__(self, books: Books) -> None:
        self.books = books
        self._requests, self._pool_cues, self._payload_cues = _REQUESTS, _POOL_CUES, _PAYLOAD_CUES
        self._amend: Callable[[Books, list[e.Effect]], list[e.Effect]] = lambda _, effects: effects
        if books.policy.observe:
            books.policy = observing.harmless_policy(books.policy)
            self._requests = _REQUESTS | observing.REQUESTS
            self._pool_cues = _POOL_CUES | observing.POOL_CUES
            self._payload_cues = _PAYLOAD_CUES | observing.PAYLOAD_CUES
            self._amend = observing.harmless_effects

    def step(self, event: e.Event) -> list[e.Effect]:
        """If a measurement fails with OSError, `take_effects` still has the effects of what did change."""
        self._handle(event)
        while self.books.follow_ups:
            self._handle(self.books.follow_ups.pop(0))
        return self.take_effects()

    def take_effects(self) -> list[e.Effect]:
        return self._amend(self.books, self.books.take_effects())

    def _handle(self, event: e.Event) -> None:
        books = self.books
        if isinstance(event, Cue):
            if event.id is None:
                self._pool_cues[event.topic](books)
            elif payload := books.payloads.get(event.id):
                self._payload_cues[event.topic](books, payload)
        elif isinstance(event, e.Done):
            _RESULTS[type(event.effect)](books, event.effect, event.result)
        elif isinstance(event, e.HungUp):
            requests.hung_up(books, event.caller)
        else:
            books.last_busy_at = books.now()
            try:
                if (reply := self._requests[event.request["op"]](books, event)) is not None:
                    books.emit(e.Answer(event.caller, reply))
            except PilotcgError as error:
                books.emit(e.Tell(event.caller, protocol.failure(error)))
