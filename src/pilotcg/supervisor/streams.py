"""The descriptors that a payload inherits, for `--retry-evicted`. A retry must find them as the first run did."""

from __future__ import annotations

import _thread
import fcntl
import os
import select
import stat

from pilotcg.linux import proc


def _is_exhausted(pipe: int) -> bool:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return poller.poll(0) == [(pipe, select.POLLHUP)]


class _Tap:
    """Takes the place of a pipe, and passes on what comes. Nothing else shows whether a pipe has been written to."""

    def __init__(self, fd: int) -> None:
        self._fd, self._onward, self.has_carried = fd, os.dup(fd), False
        self._source, inlet = os.pipe()
        self._stop, self._ask_to_stop = os.pipe()
        os.dup2(inlet, fd)
        os.close(inlet)
        self._is_copying = _thread.allocate_lock()
        self._is_copying.acquire()
        _thread.start_new_thread(self._copy, ())

    def _copy(self) -> None:
        try:
            while self._source in select.select([self._source, self._stop], [], [])[0]:
                self.has_carried, data = True, os.read(self._source, 1 << 16)
                while data:
                    select.select([], [self._onward], [])
                    data = data[os.write(self._onward, data) :]
        except OSError:
            pass  # the reader has gone, and the payload must get its SIGPIPE
        finally:
            os.close(self._source)
            self._is_copying.release()

    def remove(self) -> None:
        """Return when all has been passed on."""
        os.write(self._ask_to_stop, b".")
        self._is_copying.acquire()
        os.dup2(self._onward, self._fd)
        for fd in (self._onward, self._stop, self._ask_to_stop):
            os.close(fd)


class Streams:
    """Standard error is a log, which goes on. So is any descriptor that shares its file. Every signal must be blocked."""

    def __init__(self) -> None:
        # Each one's position, its status, and whether it is ours alone
        self._files: dict[int, tuple[int, os.stat_result, bool]] = {}
        self._taps: dict[int, _Tap] = {}
        self._obstacle: str | None = None
        for fd in map(int, proc.descriptors(os.getpid())):
            is_inherited = proc.link(f"/proc/self/fd/{fd}") and os.get_inheritable(fd)
            if is_inherited and not os.path.sameopenfile(fd, 2):
                self._note(fd)
        self._outlets = list(self._taps)

    def _note(self, fd: int) -> None:
        status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
        if stat.S_ISREG(status.st_mode):
            is_new_output = flags & os.O_ACCMODE and not (flags & os.O_APPEND or status.st_size)
            self._files[fd] = os.lseek(fd, 0, os.SEEK_CUR), status, bool(is_new_output) and _is_ours_alone(fd)
        elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            if fd == 1 or flags & os.O_ACCMODE == os.O_WRONLY:
                self._taps[fd] = _Tap(fd)
            elif not _is_exhausted(fd):
                self._obstacle = (
                    f"{_name(fd)} is a pipe, which cannot be read again. Give it a file, or /dev/null"
                )

    def close(self) -> list[int]:
        """Pass on the last of the output. Returns the pipes that had any."""
        taps, self._taps = self._taps, {}
        for tap in taps.values():
            tap.remove()
        return [fd for fd, tap in taps.items() if tap.has_carried]

    def rewind(self) -> str | None:
        """Put all back as it was, or say why that cannot be done."""
        now = {fd: os.fstat(fd) for fd in self._files if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE}
        written = [fd for fd, status in now.items() if _version(status) != _version(self._files[fd][1])]
        spent = self.close() + [fd for fd in written if not (self._files[fd][2] and _is_ours_alone(fd))]
        if spent or self._obstacle:
            advice = "Give it a file of its own, or send it to standard error"
            return self._obstacle or f"what it wrote to {_name(spent[0])} cannot be taken back. {advice}"
        for fd, (position, _, is_ours) in self._files.items():
            if fd in written:
                os.ftruncate(fd, 0)
            os.lseek(fd, position, os.SEEK_SET)
            self._files[fd] = position, os.fstat(fd), is_ours
        self._taps = {fd: _Tap(fd) for fd in self._outlets}
        return None


def _name(fd: int) -> str:
    return {0: "its standard input", 1: "its standard output"}.get(fd, f"its descriptor {fd}")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _is_ours_alone(fd: int) -> bool:
    return not proc.holders(proc.link(f"/proc/self/fd/{fd}"))
