"""Brings a manager back after it and its watchdog were both killed. Any command of the pilot's may do that.

The plan is in the state directory. The ledger is a memory file, which lasts for as long as a process has it open, so each
supervisor keeps it open, and so does the site service for root's managers. `startup.revive` does the work.
"""

from __future__ import annotations

import os

from pilotcg import boot
from pilotcg.base.clock import attempts
from pilotcg.linux import files, proc
from pilotcg.wire import protocol, statedir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import ManagerInfo

_MOST_TRIES = 2  # in a row
_PATIENCE_SECONDS = 60.0


class Reviver:
    def __init__(self, directory: str) -> None:
        self._directory, self._tries = directory, 0
        self._ledger: int | None = None
        self._keepers: object = None  # those that the tries were made to replace
        self.adopts_orphans = False

    def hold(self, manager_pid: int) -> None:
        """Call it whenever a manager is found to be running."""
        self._tries = 0
        for fd in files.try_list(f"/proc/{manager_pid}/fd") if self._ledger is None else ():
            if proc.link(path := f"/proc/{manager_pid}/fd/{fd}").startswith(
                f"/memfd:{protocol.LEDGER_PREFIX}"
            ):
                try:
                    self._ledger = os.open(path, os.O_PATH)
                except OSError:
                    pass  # it has just died
                return

    def close(self) -> None:
        if self._ledger is not None:
            os.close(self._ledger)
            self._ledger = None

    def attempt(self, *, replace: bool = False) -> bool:
        """Whether a manager runs or is on its way. Both a start and a revival hold the directory's lock."""
        try:
            if (lock := files.try_lock(self._directory)) is None:
                return True
        except OSError:
            return False
        try:
            info = statedir.read_info(self._directory)
            if statedir.is_tended(info) and not (replace and info.get("is_narrowed")):
                return True
            # A watchdog that gives up removes the plan, and so does a manager that stops.
            if not (info and os.path.exists(os.path.join(self._directory, statedir.PLAN))):
                return False
            if os.environ.get(protocol.ID_VARIABLE) not in (None, info.get("within")):
                return True  # this is a payload, whose supervisor will see to it
            self._tries = 1 + (self._tries if info["keepers"] == self._keepers else 0)
            self._keepers = info["keepers"]
            if self._tries <= _MOST_TRIES:
                self._spawn(lock)
            return self._tries <= _MOST_TRIES
        finally:
            os.close(lock)

    def replace_if_narrowed(self, info: ManagerInfo) -> None:
        """Keepers that came back under one job's lower limits make way for a caller who has the pilot's."""
        if info.get("is_narrowed") and self.attempt(replace=True):
            for _ in attempts(_PATIENCE_SECONDS, 0.02):
                if (lock := files.try_lock(self._directory)) is not None:
                    os.close(lock)
                    return

    def _spawn(self, lock: int) -> None:
        """The helper inherits the lock. It is orphaned at once, or a batch system would end it with this job."""
        command = [*boot.command_for("pilotcg.startup.revive"), self._directory]
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "TZ") if name in os.environ}
        from pilotcg.linux import libc

        os.set_inheritable(lock, True)
        if self.adopts_orphans:
            libc.adopt_orphans(False)
        try:
            if (middle := os.fork()) == 0:
                try:
                    files.close_all_but({lock})
                    os.posix_spawn(command[0], command, kept, setsid=True, setsigmask=[])
                finally:
                    os._exit(0)
            os.waitpid(middle, 0)
        except ChildProcessError:
            pass  # the caller ignores SIGCHLD
        finally:
            if self.adopts_orphans:
                libc.adopt_orphans()
