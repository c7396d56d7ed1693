"""The state directory: the socket, pilot.json, the journal and the log, even if it is deleted.

Its disk may hang, so once the manager's loop runs, only a worker thread calls these methods.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
from collections.abc import Mapping

from pilotcg.errors import explain
from pilotcg.linux import files
from pilotcg.serving import server
from pilotcg.wire import client, journal, protocol, statedir
from pilotcg.wire.documents import Entry, ManagerInfo, Plan, Status

_LOG_BYTES = 1024 * 1024


class Directory:
    def __init__(self, plan: Plan, info: ManagerInfo) -> None:
        self._plan, self._info = plan, info
        self._journal = journal.Journal(plan["directory"])
        self._journalled: set[str | None] | None = None  # by a predecessor that did not live to note it
        self._socket: os.stat_result | None = None
        self.has_info = False

    def _path(self, name: str) -> str:
        return os.path.join(self._plan["directory"], name)

    def _write(self, name: str, content: Mapping[str, object]) -> None:
        files.replace(self._path(name), protocol.encode(content))

    def _socket_is_ours(self) -> bool:
        try:
            return bool(self._socket and os.path.samestat(os.stat(self._path(statedir.SOCKET)), self._socket))
        except FileNotFoundError:
            return False

    def _another_manager_listens(self) -> bool:
        try:
            client.Connection(self._path(statedir.SOCKET), timeout=0).close()
        except (FileNotFoundError, ConnectionRefusedError, PermissionError):
            return False
        return True

    def new_listener(self) -> socket.socket | None:
        """None while the socket is in its place. Raises OSError if the manager cannot be reached at all."""
        if self._socket and (self._socket_is_ours() or self._another_manager_listens()):
            return None
        os.makedirs(self._plan["directory"], 0o700, exist_ok=True)
        # In admin mode the directory admits only the pilot's group, and the manager checks each uid.
        mode = 0o666 if self._plan["mode"] == "admin" else 0o600
        try:
            listener = server.listen(self._path(statedir.SOCKET), mode)
        except OSError as error:
            advice = "Put --state-dir, or TMPDIR, on a local filesystem that can hold one"
            cause = f"cannot make a socket in {self._plan['directory']}: {error.strerror or error}. {advice}"
            raise OSError(error.errno, cause) from None
        self._socket, self.has_info = os.stat(self._path(statedir.SOCKET)), False
        return listener

    def store(self, entries: list[Entry], checkpoint: Mapping[str, object] | None = None) -> tuple[int, str]:
        """How many of the entries are in the journal, and why the others are not."""
        with contextlib.suppress(OSError):
            if not self.has_info:
                self._write(statedir.PLAN, self._plan)
                self._write(statedir.INFO, self._info)
                self.has_info = True
            if checkpoint:
                self._write(statedir.CHECKPOINT, checkpoint)
            self._tend_log()
        if self._journalled is None:
            earlier = journal.last_entries(self._journal.path, len(entries)) if entries else []
            self._journalled = {entry["report"]["id"] for entry in earlier}
        written = 0
        try:
            self._journal.open()
            for entry in entries:
                if entry["report"]["id"] not in self._journalled:
                    self._journal.append(entry)
                written += 1
        except OSError as error:
            return written, f"the journal cannot be written ({explain(error)}); entries wait in memory"
        return written, ""

    def _tend_log(self) -> None:
        log = os.fstat(2)
        if log.st_nlink == 0 and self._logs_here():
            with open(self._path(statedir.LOG), "ab") as new:
                os.dup2(new.fileno(), 2)
        elif log.st_size > _LOG_BYTES and self._logs_here():
            os.ftruncate(2, 0)

    def _logs_here(self) -> bool:
        return os.readlink("/proc/self/fd/2").startswith(os.path.realpath(self._path(statedir.LOG)))

    def leave(self, last_status: Status, checkpoint: Mapping[str, object] | None = None) -> None:
        """The journal, the log and the last status stay, unless this was one `run`'s private manager.

        With a `checkpoint`, so does all that another manager needs to carry on.
        """
        if self._plan["is_private"]:
            shutil.rmtree(self._plan["directory"], ignore_errors=True)
            return
        with contextlib.suppress(OSError):
            if listener := self.new_listener():  # the directory has only just been deleted
                listener.close()
        if not self._socket_is_ours():
            return
        self.store([], checkpoint)
        with contextlib.suppress(OSError):
            self._write(statedir.LAST_STATUS, last_status)
            if checkpoint:
                self._write(statedir.INFO, {**self._info, "is_dormant": True})
        for name in (
            statedir.SOCKET,
            *(() if checkpoint else (statedir.PLAN, statedir.CHECKPOINT, statedir.INFO)),
        ):
            with contextlib.suppress(OSError):
                os.unlink(self._path(name))
