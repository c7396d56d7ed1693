"""Tells when a watched file has been written."""

from __future__ import annotations

import os
import struct

from pilotcg.linux import libc

_IN_MODIFY = 0x2
_EVENT = struct.Struct("iIII")  # events on files, as opposed to directories, carry no name


class Inotify:
    def __init__(self) -> None:
        self.fd = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, path: str) -> int:
        return libc.call("inotify_add_watch", self.fd, os.fsencode(path), _IN_MODIFY)

    def forget(self, watch: int) -> None:
        try:
            libc.call("inotify_rm_watch", self.fd, watch)
        except OSError:
            pass  # it went with its file

    def written(self) -> set[int]:
        try:
            events = _EVENT.iter_unpack(os.read(self.fd, 1 << 16))
        except BlockingIOError:
            return set()
        return {watch for watch, mask, _, _ in events if mask & _IN_MODIFY}
