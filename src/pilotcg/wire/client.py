"""Talks to a manager or to the site service."""

from __future__ import annotations

# The socket module builds enums as it is imported, which every `pilotcg run` would pay for.
import _socket
import os
import sys
import time

from pilotcg.errors import Busy, PilotcgError, Unreachable, explain
from pilotcg.wire import protocol, statedir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, overload

    from pilotcg.wire import messages as m

# Longer than the watchdog takes to replace a silent manager on a crowded node.
PATIENCE_SECONDS = 60.0
RETRY_SECONDS = 0.1
_LONGEST_ADDRESS = 107


def reach(bind_or_connect: Callable[[str], None], path: str) -> None:
    """Use `path` as an address even if it is too long for one, as paths in job sandboxes often are."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        bind_or_connect(path)
        return
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        bind_or_connect(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
    finally:
        os.close(directory)


class Connection:
    def __init__(self, path: str, timeout: float = PATIENCE_SECONDS) -> None:
        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._unfinished = bytearray()
        try:
            self.socket.settimeout(timeout)
            reach(self.socket.connect, path)
        except OSError:
            self.socket.close()
            raise

    def send(self, request: m.Request) -> None:
        line = protocol.encode({"protocol": protocol.VERSION, **request})
        try:
            self.socket.sendall(line, _socket.MSG_NOSIGNAL)
        except (BrokenPipeError, ConnectionResetError):
            pass  # a server that turns a caller away says why first: receive() gets that, or the end

    def receive(self) -> list[Any]:
        """The messages that one read completes."""
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._unfinished += data
        if b"\n" not in data:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [protocol.decode(bytes(line)) for line in lines]

    def exchange(self, request: m.Request) -> Any:
        self.send(request)
        while not (replies := self.receive()):
            pass
        return replies[0]

    def servers_uid(self) -> int:
        credentials = self.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return int.from_bytes(credentials[4:8], sys.byteorder)

    def close(self) -> None:
        self.socket.close()


def ask_once(path: str, request: m.Request, timeout: float = PATIENCE_SECONDS) -> Any:
    connection = Connection(path, timeout)
    try:
        return protocol.checked(connection.exchange(request))
    finally:
        connection.close()


def site_socket() -> str:
    return os.environ.get("PILOTCG_SITE_SOCKET") or protocol.DEFAULT_SITE_SOCKET


def locate(state_dir: str) -> str:
    """The directory that really holds the manager's socket. In admin mode that is root's."""
    path = os.path.join(state_dir, statedir.SOCKET)
    if os.path.lexists(path):
        return os.path.dirname(os.path.realpath(path))
    try:  # the state directory may have been deleted under a running root manager
        found: m.Found = ask_once(site_socket(), {"op": "find", "tag": state_dir}, timeout=5)
    except (OSError, PilotcgError):
        return state_dir
    return found["home"]


if TYPE_CHECKING:

    @overload
    def ask(state_dir: str, request: m.AskStatus | m.Stop, patience: float = ...) -> m.HasStatus: ...
    @overload
    def ask(state_dir: str, request: m.AskOwn, patience: float = ...) -> m.Own: ...
    @overload
    def ask(state_dir: str, request: m.PlainRequest, patience: float = ...) -> m.Done: ...


def ask(state_dir: str, request: m.Request, patience: float = PATIENCE_SECONDS) -> Any:
    """Ask the manager, waiting through a restart."""
    deadline = time.monotonic() + patience
    while True:
        directory = locate(state_dir)
        try:
            return ask_once(os.path.join(directory, statedir.SOCKET), request, patience)
        except (OSError, Busy) as error:
            will_return = statedir.is_tended(statedir.read_info(directory))
            if isinstance(error, PermissionError) or not will_return or time.monotonic() > deadline:
                raise unreachable(state_dir, explain(error)) from None
        time.sleep(RETRY_SECONDS)


def unreachable(state_dir: str, cause: str) -> Unreachable:
    return Unreachable(
        f"no manager answers in {state_dir} ({cause}). "
        "Start one with `pilotcg start`, or check --state-dir and PILOTCG_STATE_DIR"
    )
