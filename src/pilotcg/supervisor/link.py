"""The supervisor's line to the manager. It outlives any one manager, and never stops relaying signals."""

from __future__ import annotations

import fcntl
import os

from pilotcg.base.clock import Clock
from pilotcg.errors import Busy, Unreachable, explain
from pilotcg.supervisor.relay import Relay
from pilotcg.wire import client, protocol, revival, statedir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, overload

    from pilotcg.wire import messages as m
    from pilotcg.wire.documents import ManagerInfo

_TICK_SECONDS = 1.0


class Link:
    def __init__(self, state_dir: str | None, relay: Relay) -> None:
        """Without a state directory there is no manager, and this only waits."""
        self._state_dir, self._relay = state_dir, relay
        self._directory = client.locate(state_dir) if state_dir else ""
        self.info: ManagerInfo = statedir.read_info(self._directory) if state_dir else {}
        self.greeting: m.Request | None = None  # said first to each new manager
        self.on_unattended: Callable[[], object] = lambda: None  # for when no manager will come
        self.reviver, self.clock = revival.Reviver(self._directory), Clock()
        self.reviver.replace_if_narrowed(self.info)
        self.events: list[m.Event] = []
        self._connection: client.Connection | None = None
        self._make_request: Callable[[], m.Request] | None = None
        self._reply: Any = None
        self._cause = "it did not answer in time"
        self._pause = self._next_attempt = 0.0
        self._is_untended = state_dir is None

    def hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
        self._pause = min(_TICK_SECONDS, self._pause * 2 or 0.02)
        self._next_attempt = self.clock.now() + self._pause

    def mention(self, request: m.Wake) -> None:
        """Send a request that has no reply. If no manager is connected, it is dropped."""
        if self._connection:
            try:
                self._connection.send(request)
            except OSError:
                self.hang_up()

    def _connect(self) -> None:
        try:
            self._connection = client.connect(self._directory, timeout=0)
            fcntl.fcntl(self._connection.socket.fileno(), fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._connection.socket.fileno(), fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            if self.greeting:
                self._connection.send(self.greeting)
            if self._make_request:
                self._connection.send(self._make_request())
            self._is_untended = False
            self.reviver.hold(self._connection.servers_pid())
        except OSError as error:
            self._cause = explain(error)
            self.hang_up()
            self.info = statedir.read_info(self._directory) or self.info
            will_return = statedir.is_tended(self.info) or client.will_return(self._directory, self.reviver)
            self._is_untended = isinstance(error, PermissionError) or not will_return
            if not will_return:
                self.on_unattended()

    def _read(self) -> None:
        try:
            while self._connection:
                for message in self._connection.receive():
                    if "event" in message:
                        self.events.append(message)
                    elif message.get("kind") == Busy.kind:
                        self._cause = message["error"]
                    else:
                        self._reply, self._pause = message, 0.0
        except BlockingIOError:
            pass
        except OSError:
            self.hang_up()

    def wait(self, until: Callable[[], object], seconds: float | None = None) -> bool:
        """Whether `until` came true in time. Time that the whole pilot spent suspended does not count."""
        deadline = None if seconds is None else self.clock.now() + seconds
        while True:
            if self._state_dir and self._connection is None and self.clock.now() >= self._next_attempt:
                self._connect()
            self._read()
            if until():
                return True
            now = self.clock.now()
            if deadline is not None and now >= deadline:
                return False
            naps = [] if deadline is None else [deadline - now, _TICK_SECONDS]
            if self._state_dir and self._connection is None:
                naps.append(self._next_attempt - now)
            self._relay.await_signal(nap := min(naps, default=None))
            self.clock.now(slept=float("inf") if nap is None else max(nap, 0))

    if TYPE_CHECKING:

        @overload
        def call(
            self, make_request: Callable[[], m.Launch], seconds: float, unless: Callable[[], object]
        ) -> m.Admitted | m.Refused: ...
        @overload
        def call(self, make_request: Callable[[], m.Finish]) -> m.Finished: ...
        @overload
        def call(self, make_request: Callable[[], m.PlainRequest], seconds: float = ...) -> m.Done: ...

    def call(
        self,
        make_request: Callable[[], m.Request],
        seconds: float = client.PATIENCE_SECONDS,
        unless: Callable[[], object] = lambda: False,
    ) -> Any:
        """The request is made again, to each new manager, until one answers."""
        self._make_request, self._reply = make_request, None
        if self._connection:
            self._connection.send(make_request())
        else:
            self._next_attempt = 0.0
        self.wait(lambda: self._reply or self._is_untended or unless(), seconds)
        self._make_request = None
        if self._reply is None:
            self.hang_up()  # or a late answer would be taken for the next one
            raise client.unreachable(self._state_dir, self._cause) if self._state_dir else Unreachable()
        return protocol.checked(self._reply)
