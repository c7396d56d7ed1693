"""Talks to a manager or to the site service."""

from __future__ import annotations

# The socket module builds enums as it is imported, which every `pilotcg run` would pay for.
import _socket
import os
import sys
import time

from pilotcg.errors import Busy, PilotcgError, Unreachable, explain
from pilotcg.wire import protocol, revival, statedir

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

    def _servers_credential(self, at: int) -> int:
        credentials = self.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return int.from_bytes(credentials[at : at + 4], sys.byteorder)

    def servers_pid(self) -> int:
        return self._servers_credential(0)

    def servers_uid(self) -> int:
        return self._servers_credential(4)

    def close(self) -> None:
        self.socket.close()


def spare_address(directory: str) -> str:
    """The abstract socket that stands in when the directory is deleted or read-only. Containers may share a path."""
    import hashlib

    where = f"{os.readlink('/proc/self/ns/mnt')} {os.path.realpath(directory)}"
    return f"pilotcg-manager-{hashlib.sha256(os.fsencode(where)).hexdigest()[:32]}"


def connect(directory: str, timeout: float) -> Connection:
    """To the manager whose socket belongs in this directory."""
    try:
        return Connection(os.path.join(directory, statedir.SOCKET), timeout)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        try:
            spare = Connection(f"\0{spare_address(directory)}", timeout)
        except OSError:
            raise error from None
        if spare.servers_uid() == os.geteuid():  # anybody can take such a name
            return spare
        spare.close()
        raise


def answers(directory: str) -> bool:
    try:
        connect(directory, timeout=0).close()
    except OSError:
        return False
    return True


def will_return(directory: str, reviver: revival.Reviver) -> bool:
    """Whether a manager that does not answer is on its way back. If nobody has seen to that yet, this does."""
    info = statedir.read_info(directory)
    if statedir.is_tended(info):
        return True
    if info.get("mode") != "admin":
        return reviver.attempt()
    try:
        reply: m.Released = ask_once(Connection(site_socket(), timeout=5), {"op": "release"})
    except (OSError, PilotcgError):
        return False
    return reply["is_reviving"]


def ask_once(connection: Connection, request: m.Request) -> Any:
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
        found: m.Found = ask_once(Connection(site_socket(), timeout=5), {"op": "find", "tag": state_dir})
    except (OSError, PilotcgError):
        return state_dir
    return found["home"]


if TYPE_CHECKING:

    @overload
    def ask(state_dir: str, request: m.AskStatus | m.Stop, patience: float = ...) -> m.HasStatus: ...
    @overload
    def ask(state_dir: str, request: m.AskOwn, patience: float = ...) -> m.Own: ...
    @overload
    def ask(state_dir: str, request: m.Finish, patience: float = ...) -> m.Finished: ...
    @overload
    def ask(state_dir: str, request: m.PlainRequest | m.Launch, patience: float = ...) -> m.Done: ...


def ask(state_dir: str, request: m.Request, patience: float = PATIENCE_SECONDS) -> Any:
    """Ask the manager, waiting through a restart. A dormant one is not woken just to be looked at."""
    deadline, directory = time.monotonic() + patience, locate(state_dir)
    reviver, info = revival.Reviver(directory), statedir.read_info(directory)
    reviver.replace_if_narrowed(info)
    while True:
        try:
            return ask_once(connect(locate(state_dir), patience), request)
        except (OSError, Busy) as error:
            is_hopeless = isinstance(error, PermissionError) or (
                info.get("is_dormant") and request["op"] == "status"
            )
            if is_hopeless or time.monotonic() > deadline or not will_return(directory, reviver):
                raise unreachable(state_dir, explain(error)) from None
        time.sleep(RETRY_SECONDS)


def unreachable(state_dir: str, cause: str) -> Unreachable:
    return Unreachable(
        f"no manager answers in {state_dir} ({cause}). "
        "Start one with `pilotcg start`, or check --state-dir and PILOTCG_STATE_DIR"
    )
