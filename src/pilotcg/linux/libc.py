"""System calls that Python 3.9 does not wrap. ctypes is slow to import, so import this on demand."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct

_PR_SET_PDEATHSIG, _PR_SET_SECUREBITS, _PR_SET_CHILD_SUBREAPER = 1, 28, 36
_SECBIT_NOROOT_AND_LOCKED = 0x1 | 0x2
_CLOCK_MONOTONIC, _SIGEVENT_BYTES = 1, 64
_MFD_CLOEXEC = 1
_AT_FDCWD, _AT_STATX_DONT_SYNC = -100, 0x4000
_STATX_BASIC_STATS, _STATX_BTIME, _STATX_BYTES = 0x7FF, 0x800, 256
_SYS_PROCESS_MRELEASE = 448  # on every architecture
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: bytes | int | None) -> int:
    wide = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, name)(*wide)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result


def adopt_orphans(is_on: bool = True) -> None:
    """Make this process the parent of every descendant that daemonises."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)


def signal_when_orphaned(number: int) -> None:
    call("prctl", _PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def deny_root_its_powers() -> None:
    """From now on, uid 0 gains no capability at exec."""
    call("prctl", _PR_SET_SECUREBITS, _SECBIT_NOROOT_AND_LOCKED, 0, 0, 0)


class SignalTimer:
    """Has the kernel send this process a signal, over and over. setitimer has no choice of signal."""

    def __init__(self, seconds: int, number: int) -> None:
        self._library, self._id = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        self._period = struct.pack("4l", seconds, 0, seconds, 0)
        event = ctypes.create_string_buffer(struct.pack("Pii", 0, number, 0), _SIGEVENT_BYTES)
        if self._library.timer_create(_CLOCK_MONOTONIC, event, ctypes.byref(self._id)) != 0:
            raise OSError("the kernel refused a timer")
        self.restart()

    def restart(self) -> None:
        self._library.timer_settime(self._id, 0, self._period, None)


class FileFacts:
    """What the kernel has cached of a file. Each is None where the kernel or the C library does not say."""

    born: float | None = None
    size: int | None = None
    allocated: int | None = None


def file_facts(path: str) -> FileFacts:
    """Unlike stat, this asks no file server, which might never answer."""
    facts, found = FileFacts(), ctypes.create_string_buffer(_STATX_BYTES)
    arguments = _AT_FDCWD, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_BASIC_STATS | _STATX_BTIME, found
    if hasattr(_libc, "statx") and _libc.statx(*arguments) == 0:
        mask, facts.size, blocks, seconds, nanoseconds = struct.unpack_from("I36xQQ24xqI", found)
        facts.allocated = blocks * 512
        facts.born = seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None
    return facts


def release_memory(pids: list[int]) -> None:
    """Free killed processes' memory from here, in case they get no CPU to do so. Needs Linux 5.15."""
    for pid in pids:
        with (
            contextlib.suppress(OSError, AttributeError),
            open(os.pidfd_open(pid), "rb", buffering=0) as pidfd,
        ):
            call("syscall", _SYS_PROCESS_MRELEASE, pidfd.fileno(), 0)


def memory_file(name: str) -> int:
    """Pythons built against an old C library, such as conda-forge's, lack os.memfd_create."""
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)
