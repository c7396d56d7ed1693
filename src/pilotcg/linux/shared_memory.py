"""Shared memory: tmpfs files, memory files, System V segments and anonymous mappings.

The kernel does not say who made a piece of it, so `Holdings` works that out from when the piece appeared.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pilotcg.linux import libc, mounts, proc
from pilotcg.linux.files import counters, try_read

Key = tuple[int, int]  # the device and the inode, or SEGMENT and the id
SEGMENT = -1
_WITHOUT_A_FILESYSTEM = ("/dev/zero", "/memfd:", "/SYSV")
_DELETED = " (deleted)"
_MARKED_FOR_REMOVAL = 0o1000
_NEARLY_EMPTY = 1 << 20
_CLOCK_TICK = 0.01  # files are stamped by a coarse clock
_MOST_REMEMBERED = 4096


class Segment(NamedTuple):
    creator: int
    size: int
    users: int
    is_lasting: bool


def segments() -> dict[int, Segment]:
    rows = (line.split() for line in (try_read("/proc/sysvipc/shm") or "").splitlines()[1:])
    return {
        int(row[1]): Segment(int(row[4]), int(row[14]), int(row[6]), not int(row[2], 8) & _MARKED_FOR_REMOVAL)
        for row in rows
    }


def key_of(mapping: list[str]) -> Key:
    device = os.makedev(*(int(number, 16) for number in mapping[3].split(":")))
    return SEGMENT if mapping[5].startswith("/SYSV") else device, int(mapping[4])


def _is_nameless(path: str) -> bool:
    return path.startswith((*_WITHOUT_A_FILESYSTEM, "/dev/shm/")) and path.endswith(_DELETED)


def nameless_bytes(pids: list[int]) -> int:
    """At most this much shared memory goes when these processes do."""
    sizes: dict[Key, int] = {}
    lasting = {(SEGMENT, id) for id, segment in segments().items() if segment.is_lasting}
    for pid in pids:
        for row in proc.mappings(pid):
            if _is_nameless(row[5]) and (key := key_of(row)) not in lasting:
                sizes[key] = max(sizes.get(key, 0), proc.length_of(row))
        for fd, path in proc.descriptors(pid).items():
            if _is_nameless(path) and (status := _stat(f"/proc/{pid}/fd/{fd}")):
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


class Piece(NamedTuple):
    """Shared memory that a payload made."""

    size: int
    path: str = ""  # by which it can be found once no process holds it
    is_lasting: bool = False
    was_mapped: bool = False


def _shares_of(pid: int, keys: Collection[Key]) -> Iterator[tuple[Key, int]]:
    """What it has touched of these mappings, with each page divided among the processes that map it."""
    key = None
    for line in (try_read(f"/proc/{pid}/smaps") or "").split("\n"):
        if line.startswith("Pss:") and key and key in keys:
            yield key, int(line.split()[1]) << 10
        elif line and line[0] in "0123456789abcdef":
            row = line.split(None, 5)
            key = key_of(row) if len(row) == 6 else None


class Holdings:
    """The shared memory that one payload has made, as far as looks at its processes have shown.

    A piece is the payload's if the payload can write to it, and it appeared since the last look or was still empty.
    """

    def __init__(self, started: float) -> None:
        self.pieces: dict[Key, Piece] = {}
        self._started = started - 2 * _CLOCK_TICK
        self._strangers: set[Key] = set()
        self._pids: set[int] = set()  # that it has lately had

    def look(self, pids: Collection[int], since: float, *, with_mappings: bool) -> None:
        """Find its pieces. Whatever it made before the time of day `since` has been seen already.

        A mapping that has neither a name nor a descriptor is costly to measure, and counts only `with_mappings`.
        """
        self._pids = {*pids, *(self._pids if len(self._pids) < _MOST_REMEMBERED else ())}
        since = max(self._started, since - _CLOCK_TICK)
        handles, mapped = self._held_by(pids)
        pieces = self._segments()
        for key, (handle, path) in handles.items():
            status = _stat(handle)
            if not status or (status.st_dev, status.st_ino) != key:
                continue
            if key in self.pieces or (key not in self._strangers and self._is_new(handle, status, since)):
                pieces[key] = Piece(status.st_blocks * 512, path, status.st_nlink > 0)
            else:
                self._strangers.add(key)
        self._strangers &= handles.keys() | mapped.keys()
        unmeasured = mapped.keys() - pieces.keys() - self._strangers
        for pid in {pid for key in unmeasured for pid in mapped[key]} if with_mappings else ():
            for key, size in _shares_of(pid, unmeasured):
                pieces[key] = Piece(size + pieces.get(key, Piece(0)).size)
        were_mapped = mapped.keys() | {key for key, piece in self.pieces.items() if piece.was_mapped}
        self.pieces = {key: piece._replace(was_mapped=key in were_mapped) for key, piece in pieces.items()}

    def _is_new(self, handle: str, status: os.stat_result, since: float) -> bool:
        born = libc.birth_time(handle) or min(status.st_atime, status.st_mtime, status.st_ctime)
        return born >= (self._started if status.st_blocks * 512 < _NEARLY_EMPTY else since)

    def _segments(self) -> dict[Key, Piece]:
        return {
            (SEGMENT, id): Piece(segment.size, "", segment.is_lasting)
            for id, segment in segments().items()
            if segment.creator in self._pids or (SEGMENT, id) in self.pieces
        }

    def _held_by(self, pids: Collection[int]) -> tuple[dict[Key, tuple[str, str]], dict[Key, set[int]]]:
        """What they can write to: each file with a path to stat and its name here, and who maps each piece.

        Only files that are known to be in memory are ever touched, since another filesystem may hang.
        """
        remembered = [(key, piece.path) for key, piece in self.pieces.items() if piece.path]
        handles = {key: (path, path) for key, path in remembered[:_MOST_REMEMBERED]}
        mapped: dict[Key, set[int]] = {}
        ours, views = mounts.in_memory(), {}

        def name_here(device: int, path: str) -> str:
            is_here = any(device == each and mounts.is_within(path, point) for each, point in ours.values())
            return path if is_here and not path.endswith(_DELETED) else ""

        for pid in pids:
            if (view := proc.link(f"/proc/{pid}/ns/mnt")) not in views:
                views[view] = mounts.in_memory(pid)
            devices = {device for device, _ in views[view].values()}
            for row in (row for row in proc.mappings(pid) if row[1][1] + row[1][3] == "ws"):
                key = key_of(row)
                if key[0] == SEGMENT and proc.link(f"/proc/{pid}/ns/ipc") == proc.link("/proc/self/ns/ipc"):
                    self._strangers.add(key)  # unless its creator says otherwise
                if key[0] in devices or row[5].startswith(_WITHOUT_A_FILESYSTEM):
                    mapped.setdefault(key, set()).add(pid)
                    if path := name_here(key[0], row[5]):
                        handles.setdefault(key, (path, path))
            for handle, path in _writable_files(pid, views[view]):
                if (status := _stat(handle)) and status.st_size:
                    handles[status.st_dev, status.st_ino] = handle, name_here(status.st_dev, path)
        return handles, mapped


def _writable_files(pid: int, tmpfs_mounts: Collection[int]) -> Iterator[tuple[str, str]]:
    for fd, path in proc.descriptors(pid).items():
        fields = counters(try_read(f"/proc/{pid}/fdinfo/{fd}")) if path.startswith("/") else {}
        is_in_memory = fields.get("mnt_id") in tmpfs_mounts or path.startswith("/memfd:")
        if fields and is_in_memory and int(str(fields["flags"]), 8) & os.O_ACCMODE:
            yield f"/proc/{pid}/fd/{fd}", path


def start_of(process: proc.Process) -> float:
    """When the process started, as a time of day."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.start / os.sysconf("SC_CLK_TCK")


def removable(pieces: dict[Key, Piece]) -> list[tuple[int, int, str]]:
    """Segments and POSIX shared memory. Any other file in tmpfs may be a log or a result, and is left alone."""
    return [
        (*key, piece.path)
        for key, piece in pieces.items()
        if piece.is_lasting and piece.was_mapped
        if key[0] == SEGMENT or os.path.dirname(piece.path) == "/dev/shm"
    ]


def remove_unused(pieces: list[tuple[int, int, str]]) -> None:
    """Remove those that no process maps or has open."""
    held: set[Key | str] = set()
    for pid in proc.all_pids():
        held.update(map(key_of, proc.mappings(pid)), proc.descriptors(pid).values())
    for device, inode, path in pieces:
        try:
            if device == SEGMENT and (segment := segments().get(inode)) and not segment.users:
                libc.call("shmctl", inode, 0, None)  # IPC_RMID
            elif path and held.isdisjoint([(device, inode), path]) and os.lstat(path).st_ino == inode:
                os.unlink(path)
        except OSError:
            pass  # the payload's own clean-up was quicker
