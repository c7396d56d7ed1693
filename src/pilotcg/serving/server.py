"""A Unix socket server that never waits for a client, and bounds what each can cost."""

from __future__ import annotations

import collections
import contextlib
import os
import resource
import select
import socket
import struct
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, Protocol, TypeVar, get_args, get_type_hints

import attrs

from pilotcg.errors import Busy, Denied, Incompatible, Invalid, PilotcgError, explain
from pilotcg.linux import proc
from pilotcg.serving.loop import Loop
from pilotcg.serving.timers import log
from pilotcg.wire import protocol, shapes
from pilotcg.wire.client import reach
from pilotcg.wire.messages import Event, Reply

R = TypeVar("R")
SILENCE_SECONDS = 10.0
_MAX_UNSENT_BYTES = 16 * 1024 * 1024


@attrs.frozen
class Peer:
    """The caller, as the kernel names it."""

    uid: int
    gid: int
    process: proc.Process


@attrs.frozen
class Quota:
    """The limits that the callers in one `group` share."""

    group: Hashable
    connections: int
    requests_per_second: int


class Caller(Protocol):
    """One connection, as the handlers of its requests see it."""

    peer: Peer
    is_open: bool

    def keep(self) -> None:
        """Keep this connection open even if the caller sends nothing."""

    def reply(self, reply: Reply) -> None: ...
    def send(self, message: Event | protocol.Failure) -> None: ...
    def close(self, patience: float = 0) -> None: ...


@attrs.frozen
class Route(Generic[R]):
    """One kind of request. Its type gives its name, and the fields that are checked before anything else."""

    shape: type[R]
    check_access: Callable[[Peer, R], object]  # raises Denied
    handle: Callable[[Caller, R], Reply | None]  # None: the handler answers later, or never

    @property
    def op(self) -> str:
        return str(get_args(get_type_hints(self.shape)["op"])[0])


def anyone(peer: Peer, request: object) -> None:
    """The access rule of a request that is open to every caller that the server admits."""


def listen(path: str, mode: int) -> socket.socket:
    """Bind beside `path` and rename, which replaces a stale socket with no moment in between."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    temporary = path + ".new"
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        reach(listener.bind, temporary)
        os.chmod(temporary, mode)
        listener.listen(4096)
        os.replace(temporary, path)
    except OSError:
        listener.close()
        raise
    return listener


def listen_abstract(name: str) -> socket.socket:
    """Such a socket has no file, so it can be reached from any container that shares the network."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        listener.bind(f"\0{name}")
    except OSError:
        listener.close()
        raise
    listener.listen(256)
    return listener


class Client:
    def __init__(self, server: Server, connection: socket.socket, peer: Peer, quota: Quota) -> None:
        self.peer, self.quota = peer, quota
        self.is_open = True
        self._last_heard = server.loop.now()
        self._server, self._socket = server, connection
        self._received = b""
        self._unsent = bytearray()
        self._deadline = server.loop.after(SILENCE_SECONDS, self._close_if_silent)
        server.loop.watch(connection.fileno(), self._read)

    def _close_if_silent(self) -> None:
        left = self._last_heard + SILENCE_SECONDS - self._server.loop.now()
        if left > 0:
            self._deadline = self._server.loop.after(left, self._close_if_silent)
        else:
            self.close()

    def keep(self) -> None:
        self._deadline.cancel()

    def reply(self, reply: Reply) -> None:
        self._queue({"ok": True, **reply})

    def send(self, message: Event | protocol.Failure) -> None:
        self._queue(message)

    def _queue(self, message: Mapping[str, object]) -> None:
        if self.is_open:
            self._unsent += protocol.encode(message)
            self._write()

    def close(self, patience: float = 0) -> None:
        """It waits for the client to take what is unsent, for at most `patience`."""
        if not self.is_open:
            return
        if patience:
            with contextlib.suppress(OSError):
                self._socket.settimeout(patience)
                self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)
        was_kept, self.is_open = self._deadline.callback is None, False
        self._deadline.cancel()
        self._server.loop.unwatch(self._socket.fileno())
        self._socket.close()
        self._server.forget(self)
        if was_kept:
            self._server.loop.after(0, lambda: self._server.on_hang_up(self))

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if len(self._unsent) > _MAX_UNSENT_BYTES:
            self.close()
        elif self._unsent:  # and nothing more is read until the client has taken it
            self._server.loop.watch(self._socket.fileno(), self._write, select.EPOLLOUT)
        else:
            self._server.loop.watch(self._socket.fileno(), self._read)

    def _read(self) -> None:
        try:
            data = self._socket.recv(protocol.MAX_REQUEST_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._received = (self._received + data).split(b"\n")
        if any(len(line) > self._server.most_bytes for line in (*lines, self._received)):
            self.send(protocol.failure(Invalid(f"the request is over {self._server.most_bytes} bytes")))
            self.close()
        for line in lines:
            if self.is_open:
                self._last_heard = self._server.loop.now()
                self._server.dispatch(self, line)
        if not data:
            self.close()


class Server:
    def __init__(
        self,
        loop: Loop,
        routes: Iterable[Route[Any]],
        admit: Callable[[Peer], Quota],
        on_hang_up: Callable[[Caller], object] = lambda _: None,
        most_bytes: int = protocol.MAX_REQUEST_BYTES,
    ) -> None:
        """`admit` raises Denied for a caller who may not ask at all. Only kept callers reach `on_hang_up`."""
        self.loop, self.on_hang_up, self.most_bytes = loop, on_hang_up, most_bytes
        self._routes = {route.op: route for route in routes}
        self._admit = admit
        self._listener: socket.socket | None = None
        self._open: collections.Counter[Hashable] = collections.Counter()
        self._second = 0
        self._requests: collections.Counter[Hashable] = collections.Counter()

    def serve(self, listener: socket.socket) -> None:
        if self._listener:
            self.loop.unwatch(self._listener.fileno())
            self._listener.close()
        self._listener = listener
        listener.setblocking(False)
        self.loop.watch(listener.fileno(), self._accept)

    def _accept(self) -> None:
        assert self._listener
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        connection.setblocking(False)
        try:
            peer = _identify(connection)
            quota = self._admit(peer)
            # Descriptors are given out lowest first, so a high one means that few are left.
            most_fds = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            crowded = connection.fileno() > most_fds - min(64, most_fds // 4)
            if crowded or self._open[quota.group] >= quota.connections:
                raise Busy("too many connections are open. Try again")
        except (PilotcgError, OSError) as error:
            refusal = error if isinstance(error, PilotcgError) else Busy(explain(error))
            with connection, contextlib.suppress(OSError):
                connection.send(protocol.encode(protocol.failure(refusal)), socket.MSG_NOSIGNAL)
            return
        self._open[quota.group] += 1
        Client(self, connection, peer, quota)

    def forget(self, client: Client) -> None:
        self._open[client.quota.group] -= 1
        if not self._open[client.quota.group]:
            del self._open[client.quota.group]

    def _is_over_rate(self, quota: Quota) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second = second
            self._requests.clear()
        self._requests[quota.group] += 1
        return self._requests[quota.group] > quota.requests_per_second

    def dispatch(self, client: Client, line: bytes) -> None:
        try:
            if self._is_over_rate(client.quota):
                raise Busy(f"more than {client.quota.requests_per_second} requests in a second. Try again")
            message = protocol.decode(line)
            protocol.require_version("the request", message.get("protocol", 1), protocol.VERSION)
            if (route := self._routes.get(str(message.get("op")))) is None:
                raise Incompatible("unknown request. Use the same version of pilotcg on both sides")
            request = shapes.parse(route.shape, message)
            route.check_access(client.peer, request)
            if (reply := route.handle(client, request)) is not None:
                client.reply(reply)
        except PilotcgError as error:
            client.send(protocol.failure(error))
            if isinstance(error, Busy):
                client.close()
        except OSError as error:
            client.send(protocol.failure(Busy(explain(error))))
            client.close()
        except Exception:  # one request must never cost the others their server
            log.exception("a request from uid %d failed", client.peer.uid)
            client.send(protocol.failure(PilotcgError("internal error; the server's log has the details")))


def _identify(connection: socket.socket) -> Peer:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, gid = struct.unpack("iII", credentials)
    process = proc.Process.find(pid)
    if process is None or uid not in proc.uids(pid):
        raise Denied("the caller has gone, or is in a process namespace that the server cannot see")
    return Peer(uid, gid, process)
