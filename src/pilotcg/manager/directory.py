"""Keeps the manager findable: its socket, pilot.json, journal and log, even if their directory is deleted."""

from __future__ import annotations

import contextlib
import os
import shutil

from pilotcg.linux import files, proc
from pilotcg.manager.context import Context
from pilotcg.serving import server
from pilotcg.wire import client, protocol, statedir
from pilotcg.wire.documents import ManagerInfo, Status

_LOG_BYTES = 1024 * 1024


class Directory:
    def __init__(self, context: Context, serving: server.Server, for_containers: server.Server) -> None:
        self._unserved: server.Server | None = for_containers
        self._context, self._server = context, serving
        self._plan = context.plan
        self._socket: os.stat_result | None = None
        self._has_info = False

    def _path(self, name: str) -> str:
        return os.path.join(self._plan["directory"], name)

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
            os.makedirs(self._plan["directory"], 0o700, exist_ok=True)
            # In admin mode the directory admits only the pilot's group, and the manager checks each uid.
            mode = 0o666 if self._plan["mode"] == "admin" else 0o600
            self._server.serve(server.listen(self._path(statedir.SOCKET), mode))
            self._socket, self._has_info = os.stat(self._path(statedir.SOCKET)), False
        with contextlib.suppress(OSError):
            if not self._has_info:
                files.replace(self._path(statedir.INFO), protocol.encode(self._info()))
                self._has_info = True
            self._tend_log()
        if self._unserved:
            with contextlib.suppress(OSError):  # a predecessor may still hold the name
                self._unserved.serve(server.listen_abstract(protocol.OWN_SOCKET_PREFIX + self._plan["id"]))
                self._unserved = None
        self._context.journal.flush()

    def _tend_log(self) -> None:
        log = os.fstat(2)
        if log.st_nlink == 0 and self._logs_here():
            with open(self._path(statedir.LOG), "ab") as new:
                os.dup2(new.fileno(), 2)
        elif log.st_size > _LOG_BYTES and self._logs_here():
            os.ftruncate(2, 0)

    def _logs_here(self) -> bool:
        return os.readlink("/proc/self/fd/2").startswith(os.path.realpath(self._path(statedir.LOG)))

    def _info(self) -> ManagerInfo:
        daemons = filter(None, map(proc.Process.find, (os.getppid(), os.getpid())))
        return {
            "keepers": [process.identity for process in daemons],
            "mode": self._plan["mode"],
            "state_dir": self._plan["state_dir"],
            "pool": self._plan["pool"],
            "on_failure": self._context.policy.on_failure,
            "pilots_job_ad": self._plan["pilots_job_ad"],
        }

    def leave(self, last_status: Status) -> None:
        """The journal, the log and the last status stay, unless this was one `run`'s private manager."""
        self._context.journal.flush()
        if self._plan["is_private"]:
            shutil.rmtree(self._plan["directory"], ignore_errors=True)
        elif self._socket_is_ours():
            with contextlib.suppress(OSError):
                files.replace(self._path(statedir.LAST_STATUS), protocol.encode(last_status))
            for name in (statedir.SOCKET, statedir.INFO):
                with contextlib.suppress(OSError):
                    os.unlink(self._path(name))
