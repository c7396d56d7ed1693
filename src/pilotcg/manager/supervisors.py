"""The manager's line to each payload's supervisor."""

from __future__ import annotations

import collections
from collections.abc import Callable

from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.serving.server import Caller
from pilotcg.wire.messages import Event

_MOST_UNDELIVERED = 16


class Supervisors:
    def __init__(self, payloads: Payloads) -> None:
        self._callers: dict[str, Caller] = {}
        self._undelivered: dict[str, collections.deque[Event]] = {}
        self.on_hang_up: Callable[[Payload], object] = lambda _: None
        payloads.on_departure.append(self._forget)

    def attach(self, payload: Payload, caller: Caller) -> None:
        """From now on, this connection gets the payload's events."""
        if self._callers.get(payload.id) is not caller:
            self._callers[payload.id] = caller
            caller.keep(lambda: self.on_hang_up(payload))
        for event in self._undelivered.pop(payload.id, ()):
            caller.send(event)

    def is_connected(self, payload: Payload) -> bool:
        return payload.id in self._callers and self._callers[payload.id].is_open

    def notify(self, payload: Payload, event: Event) -> None:
        """Now, or in order when the supervisor has reconnected."""
        if self.is_connected(payload):
            self._callers[payload.id].send(event)
            return
        waiting = self._undelivered.setdefault(payload.id, collections.deque(maxlen=_MOST_UNDELIVERED))
        if not waiting or waiting[-1] != event:
            waiting.append(event)

    def _forget(self, payload: Payload) -> None:
        self._callers.pop(payload.id, None)
        self._undelivered.pop(payload.id, None)
