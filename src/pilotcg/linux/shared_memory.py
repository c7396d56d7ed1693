"""Finds the shared memory that processes hold: tmpfs files, memory files, System V segments and anonymous mappings.

Only files that are known to be in memory are ever touched, since another filesystem may hang.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pilotcg.linux import libc, mounts, proc
from pilotcg.linux.files import try_read

Key = tuple[int, int]  # the device and the inode, or SEGMENT and the id
SEGMENT = -1
_ANONYMOUS = "/dev/zero"
_WITHOUT_A_FILESYSTEM = (_ANONYMOUS, "/memfd:", "/SYSV")
_DELETED = " (deleted)"
_MARKED_FOR_REMOVAL = 0o1000


class Segment(NamedTuple):
    creator: int
    size: int
    is_lasting: bool


def segments() -> dict[int, Segment]:
    rows = (line.split() for line in (try_read("/proc/sysvipc/shm") or "").splitlines()[1:])
    return {
        int(row[1]): Segment(int(row[4]), int(row[14]), not int(row[2], 8) & _MARKED_FOR_REMOVAL)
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


class Sighting(NamedTuple):
    """One piece of shared memory that some processes can write to."""

    size: int
    path: str = ""  # by which it can be found once no process holds it
    is_lasting: bool = False
    born: float | None = None
    is_theirs: bool = False  # one of them is on record as its creator, or it can only be inherited
    is_open: bool = False
    is_mapped: bool = False


def lasting_size(key: Key, path: str) -> int | None:
    """The size of a named file or a segment. None once it has been removed."""
    if key[0] == SEGMENT:
        return segment.size if (segment := segments().get(key[1])) else None
    status = _stat(path)
    return status.st_blocks * 512 if status and (status.st_dev, status.st_ino) == key else None


def _shares_of(pid: int, keys: Collection[Key]) -> Iterator[tuple[Key, int]]:
    """What it has touched of these mappings, with each page divided among the processes that map it."""
    key = None
    for line in (try_read(f"/proc/{pid}/smaps") or "").split("\n"):
        if line.startswith("Pss:") and key and key in keys:
            yield key, int(line.split()[1]) << 10
        elif line and line[0] in "0123456789abcdef":
            row = line.split(None, 5)
            key = key_of(row) if len(row) == 6 else None


def find(pids: Collection[int], creators: Collection[int], names: Mapping[Key, str]) -> dict[Key, Sighting]:
    """What `pids` can write to, the segments that `creators` made, and those of the named files that still exist."""
    opened: dict[Key, tuple[str, str]] = {}  # a path to stat, and its name here
    mappers: dict[Key, set[int]] = {}
    named, anonymous = dict(names), set()
    ours, views, known_segments = mounts.in_memory(), {}, segments()

    def name_here(device: int, path: str) -> str:
        is_here = any(device == each and mounts.is_within(path, point) for each, point in ours.values())
        return path if is_here and not path.endswith(_DELETED) else ""

    for pid in pids:
        if (view := proc.link(f"/proc/{pid}/ns/mnt")) not in views:
            views[view] = mounts.in_memory(pid)
        devices = {device for device, _ in views[view].values()}
        for row in _writable_mappings(pid):
            if (key := key_of(row))[0] in devices or row[5].startswith(_WITHOUT_A_FILESYSTEM):
                mappers.setdefault(key, set()).add(pid)
                anonymous |= {key} if row[5].startswith(_ANONYMOUS) else set()
                if path := name_here(key[0], row[5]):
                    named[key] = path
        for key, handle, path in _writable_files(pid, views[view]):
            opened[key] = handle, name_here(key[0], path)

    found = {
        (SEGMENT, id): Sighting(each.size, "", each.is_lasting, is_theirs=each.creator in creators)
        for id, each in known_segments.items()
        if each.creator in creators or (SEGMENT, id) in names or (SEGMENT, id) in mappers
    }
    for key, (handle, path) in ({key: (path, path) for key, path in named.items() if path} | opened).items():
        if (status := _stat(handle)) and (status.st_dev, status.st_ino) == key:
            size, born = status.st_blocks * 512, libc.file_facts(handle).born
            found[key] = Sighting(size, path, status.st_nlink > 0, born, False, key in opened, key in mappers)
    sizeless = mappers.keys() - found.keys()  # only the mappings show how much there is of these
    for pid in {pid for key in sizeless for pid in mappers[key]}:
        for key, size in _shares_of(pid, sizeless):
            found[key] = Sighting(size + found.get(key, Sighting(0)).size, is_theirs=key in anonymous)
    return found


def _writable_mappings(pid: int) -> list[list[str]]:
    return [row for row in proc.mappings(pid) if row[1][1] + row[1][3] == "ws"]


def _writable_files(pid: int, tmpfs_mounts: Collection[int]) -> Iterator[tuple[Key, str, str]]:
    for fd, path in proc.descriptors(pid).items():
        info = proc.descriptor_info(pid, fd) if path.startswith("/") else None
        is_in_memory = info and (info.mount in tmpfs_mounts or path.startswith("/memfd:"))
        if info and is_in_memory and info.access != os.O_RDONLY:
            handle = f"/proc/{pid}/fd/{fd}"
            if (status := _stat(handle)) and status.st_size:
                yield (status.st_dev, status.st_ino), handle, path


def most_made_by_others(keys: Collection[Key], pids: Collection[int]) -> dict[Key, int]:
    """For each piece, the most that can have come from this user's other processes that can now write to it."""
    most = dict.fromkeys(keys, 0)
    users = {uid for pid in pids for uid in proc.uids(pid)}
    tmpfs_mounts = mounts.in_memory()
    for pid in set(proc.all_pids()).difference(pids):
        if (status := _stat(f"/proc/{pid}")) and status.st_uid in users:
            for key in most.keys() & {key for key, _, _ in _writable_files(pid, tmpfs_mounts)}:
                most[key] += proc.bytes_written(pid, to_disks=False)
            for row in _writable_mappings(pid):
                if (key := key_of(row)) in most:
                    most[key] += proc.length_of(row)
    return most
