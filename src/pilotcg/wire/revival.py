"""Brings a manager back after it and its watchdog were both killed.

The plan and the ledger are memory files, which last for as long as a process has them open. Each supervisor
keeps them open, and so does the site service for root's managers.
"""

from __future__ import annotations

import os

from pilotcg import boot
from pilotcg.linux import files
from pilotcg.wire import statedir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import ManagerInfo

_MOST_TRIES = 2  # in a row


def is_under_way(directory: str) -> bool:
    """Whether a manager runs or is starting. Both a start and a revival hold the directory's lock."""
    try:
        if (lock := files.try_lock(directory)) is not None:
            os.close(lock)
    except OSError:
        return False
    return lock is None or statedir.is_tended(statedir.read_info(directory))


class Reviver:
    def __init__(self, directory: str) -> None:
        self._directory, self._tries = directory, 0
        self._files: list[int] = []

    def hold(self, info: ManagerInfo) -> None:
        """Call it whenever a manager is found to be running."""
        self._tries = 0
        for pid, _ in info.get("keepers", ()):
            try:
                for fd in info.get("memory_fds", ())[len(self._files) :]:
                    if os.readlink(path := f"/proc/{pid}/fd/{fd}").startswith("/memfd:pilotcg-"):
                        self._files.append(os.open(path, os.O_PATH))
            except OSError:
                pass  # it has gone, or it is root's

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def attempt(self, *, adopts_orphans: bool = False) -> bool:
        """Whether a manager is on its way."""
        # A watchdog that gives up empties the plan, and a manager that stops removes pilot.json.
        has_plan = len(self._files) == 2 and os.stat(self._files[0]).st_size
        if not (has_plan and statedir.read_info(self._directory)):
            return is_under_way(self._directory)
        if (lock := files.try_lock(self._directory)) is None:
            return True
        try:
            if statedir.is_tended(statedir.read_info(self._directory)):
                return True
            self._tries += 1
            if self._tries <= _MOST_TRIES:
                self._spawn(lock, adopts_orphans)
            return self._tries <= _MOST_TRIES
        finally:
            os.close(lock)

    def _spawn(self, lock: int, adopts_orphans: bool) -> None:
        """The helper inherits the lock. It must be no descendant of a supervisor, or it would pass for a payload."""
        paths = [f"/proc/{os.getpid()}/fd/{fd}" for fd in self._files]
        command = [*boot.command_for("pilotcg.startup.revive"), *paths]
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "TZ") if name in os.environ}
        from pilotcg.linux import libc

        os.set_inheritable(lock, True)
        libc.adopt_orphans(False)
        try:
            if (middle := os.fork()) == 0:
                try:
                    files.close_all_but({lock})
                    os.posix_spawn(command[0], command, kept, setsid=True, setsigmask=[])
                finally:
                    os._exit(0)
            os.waitpid(middle, 0)
        finally:
            libc.adopt_orphans(adopts_orphans)
