"""Keeps the manager findable: its socket, card, journal and log, even if their directory is deleted."""

from __future__ import annotations

import contextlib
import os
import shutil

from pilotcg import client, protocol, statedir
from pilotcg.linux import files, proc
from pilotcg.manager.pilot import Pilot
from pilotcg.serving import server

_LOG_BYTES = 1024 * 1024


class Home:
    def __init__(self, pilot: Pilot, serving: server.Server) -> None:
        self._pilot, self._server = pilot, serving
        self._plan = pilot.plan
        self._socket: os.stat_result | None = None
        self._has_card = False

    def _path(self, name: str) -> str:
        return os.path.join(self._plan.home, name)

    def _socket_is_ours(self) -> bool:
        try:
            return self._socket is not None and os.path.samestat(
                os.stat(self._path(statedir.SOCKET)), self._socket
            )
        except FileNotFoundError:
            return False

    def _another_manager_listens(self) -> bool:
        try:
            client.Connection(self._path(statedir.SOCKET), timeout=0).close()
        except (FileNotFoundError, ConnectionRefusedError, PermissionError):
            return False
        return True

    def tend(self) -> None:
        """Raises OSError if the manager cannot be reached at all."""
        if self._socket is None or not (self._socket_is_ours() or self._another_manager_listens()):
            os.makedirs(self._plan.home, 0o700, exist_ok=True)
            # In admin mode the directory admits only the pilot's group, and the manager checks each uid.
            mode = 0o666 if self._plan.mode == "admin" else 0o600
            self._server.serve(server.listen(self._path(statedir.SOCKET), mode))
            self._socket, self._has_card = os.stat(self._path(statedir.SOCKET)), False
        with contextlib.suppress(OSError):
            if not self._has_card:
                files.replace(self._path(statedir.CARD), protocol.encode(self._card()))
                self._has_card = True
            self._tend_log()
        self._pilot.journal.flush()

    def _tend_log(self) -> None:
        log = os.fstat(2)
        if log.st_nlink == 0 and self._logs_at_home():
            with open(self._path(statedir.LOG), "ab") as new:
                os.dup2(new.fileno(), 2)
        elif log.st_size > _LOG_BYTES and self._logs_at_home():
            os.ftruncate(2, 0)

    def _logs_at_home(self) -> bool:
        return os.readlink("/proc/self/fd/2").startswith(os.path.realpath(self._path(statedir.LOG)))

    def _card(self) -> protocol.Message:
        keepers = filter(None, map(proc.Process.find, (os.getppid(), os.getpid())))
        return {
            "keepers": [process.identity for process in keepers],
            "mode": self._plan.mode,
            "state_dir": self._plan.state_dir,
            "pool": self._plan.pool,
            "on_failure": self._pilot.policy.on_failure,
            "pilots_job_ad": self._plan.pilots_job_ad,
        }

    def leave(self) -> None:
        """The journal and the log stay, unless this was one `run`'s private manager."""
        self._pilot.journal.flush()
        if self._plan.is_private:
            shutil.rmtree(self._plan.home, ignore_errors=True)
        elif self._socket_is_ours():
            for name in (statedir.SOCKET, statedir.CARD):
                with contextlib.suppress(OSError):
                    os.unlink(self._path(name))
