"""A child that is forked first, and goes on only once the manager has confined it."""

from __future__ import annotations

import errno
import os

from pilotcg.errors import PilotcgError, explain
from pilotcg.linux.signals import signal
from pilotcg.wire import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import NoReturn, TypedDict

    class Orders(TypedDict, total=False):
        """What is known only once the manager has answered."""

        seal: bool
        limit: int | None
        variables: dict[str, str | None]  # None takes one out of the environment


FAILED, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127


class CannotRun(PilotcgError):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Child:
    def __init__(self, prepare: Callable[[], None], act: Callable[[Orders], object]) -> None:
        """In the child, `prepare` runs at once, and `act` at the release."""
        gate, self._gate = os.pipe()
        self._complaint, complaint = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self.wait_status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            exit_code = FAILED
            try:
                os.close(self._gate)
                prepare()
                with open(gate, "rb") as file:
                    orders = file.read()
                if orders:  # else the supervisor has died, and nothing may run unconfined
                    act(protocol.decode(orders))
                    exit_code = 0
            except (PilotcgError, OSError) as error:
                exit_code = getattr(error, "exit_code", FAILED)
                os.write(complaint, explain(error)[:1000].encode(errors="backslashreplace"))
            finally:
                os._exit(exit_code)
        os.close(gate)
        os.close(complaint)
        self.fds = {self._gate, self._complaint}

    @property
    def has_ended(self) -> bool:
        return self.wait_status is not None

    def release(self, orders: Orders) -> None:
        try:
            os.write(self._gate, protocol.encode(orders))
        except BrokenPipeError:
            pass
        self._close(self._gate)

    def kill(self) -> None:
        if not self.has_ended:
            os.kill(self.pid, signal.SIGKILL)

    def complaint(self) -> str | None:
        """Why it could not do what it was forked for. Call it once, at the end."""
        try:
            return os.read(self._complaint, 8192).decode(errors="replace") or None
        except BlockingIOError:
            return None
        finally:
            for fd in list(self.fds):
                self._close(fd)

    def _close(self, fd: int) -> None:
        self.fds.remove(fd)
        os.close(fd)


def restore_signals(mask: Iterable[int], *, ignore_children: bool = False) -> None:
    """Undo what Python and the supervisor did to the dispositions that a child inherits."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if ignore_children:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Dispositions:
    """How the caller of `pilotcg run` left the signals, for its payload to start with."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self._ignores_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN

    def restore(self) -> None:
        restore_signals(self._mask, ignore_children=self._ignores_children)


def variables_in(entries: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def execute(command: list[str], environment: dict[str, str]) -> NoReturn:
    """As execvp(3) does, which os.execvpe does not: it also runs a script that has no #! line."""
    program = command[0]
    directories = environment.get("PATH", os.defpath).split(":")
    paths = [program] if "/" in program else [os.path.join(each or ".", program) for each in directories]
    failure = None
    for path in paths if program else ():
        try:
            os.execve(path, command, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_text(path):
                os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], environment)
            if error.errno == errno.ENOENT and os.path.exists(path):
                raise CannotRun(f"the interpreter that {path} needs was not found", NOT_FOUND) from None
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and ("/" in program or os.path.isfile(path)):
                failure = error
    if failure:
        message = f"cannot execute {program}: {failure.strerror}. Check its mode and type"
        raise CannotRun(message, NOT_EXECUTABLE)
    raise CannotRun(f"{program}: command not found. Check the name and PATH", NOT_FOUND)


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(80)
