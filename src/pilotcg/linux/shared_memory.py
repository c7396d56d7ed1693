"""Tells the shared memory that ends with its processes from the files and segments that outlive them."""

from __future__ import annotations

import os

from pilotcg.linux.files import try_list, try_read

_IN_MEMORY = ("/dev/zero", "/memfd:", "/dev/shm/", "/SYSV")
_MARKED_FOR_REMOVAL = 0o1000


def _lasting_segments() -> set[int]:
    rows = (line.split() for line in (try_read("/proc/sysvipc/shm") or "").splitlines()[1:])
    return {int(row[1]) for row in rows if not int(row[2], 8) & _MARKED_FOR_REMOVAL}


def _is_nameless(path: str) -> bool:
    return path.startswith(_IN_MEMORY) and path.endswith(" (deleted)")


def nameless_bytes(pids: list[int]) -> int:
    """At most this much shared memory goes when these processes do."""
    sizes: dict[int, int] = {}  # by inode
    lasting = _lasting_segments()
    for pid in pids:
        for row in (line.split(None, 5) for line in (try_read(f"/proc/{pid}/maps") or "").splitlines()):
            is_nameless = len(row) == 6 and _is_nameless(row[5])
            if is_nameless and not (row[5].startswith("/SYSV") and int(row[4]) in lasting):
                start, end = (int(address, 16) for address in row[0].split("-"))
                sizes[int(row[4])] = max(sizes.get(int(row[4]), 0), end - start)
        for link in (f"/proc/{pid}/fd/{fd}" for fd in try_list(f"/proc/{pid}/fd")[:1024]):
            try:
                if _is_nameless(os.readlink(link)):
                    status = os.stat(link)
                    sizes[status.st_ino] = status.st_blocks * 512
            except OSError:
                pass  # it was closed meanwhile
    return sum(sizes.values())
