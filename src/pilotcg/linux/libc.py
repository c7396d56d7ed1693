"""System calls that Python 3.9 does not wrap. ctypes is slow to import, so import this on demand."""

from __future__ import annotations

import ctypes
import os

_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: bytes | int | None) -> int:
    wide = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, name)(*wide)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result


def adopt_orphans() -> None:
    """Make this process the parent of every descendant that daemonises."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
