"""Admin mode: root takes a slot from its user, and later gives it back as it was.

While the user can write the slot's directory or its cgroup.procs, a payload can replace the pool or
move out of it. The kernel checks both at the time of use, so descriptors opened earlier do not help.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat

from pilotcg.linux import files
from pilotcg.linux.cgroup import Cgroup


def _record_path(records: str, slot: Cgroup) -> str:
    return os.path.join(records, f"{os.stat(slot.path).st_ino}.json")


def take(slot: Cgroup, records: str) -> list[str]:
    """Returns the controllers that the slot passed on before its first pilot came."""
    path = _record_path(records, slot)
    entries = {name: os.lstat(slot.file(name)) for name in (".", *os.listdir(slot.path))}
    open_to_users = {
        name: (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode))
        for name, status in entries.items()
        if (name == "." or stat.S_ISREG(status.st_mode)) and (status.st_uid != 0 or status.st_mode & 0o022)
    }
    record = json.loads(files.try_read(path) or "null") or {
        "slot": slot.path,
        "controllers": slot.words("cgroup.subtree_control"),
        "entries": open_to_users,
    }
    files.replace(path, json.dumps(record).encode(), 0o600)
    for name, (_, _, mode) in open_to_users.items():
        os.chown(slot.file(name), 0, 0)  # first, or the user could change the mode again
        os.chmod(slot.file(name), 0o755 if name == "." else mode & 0o644 | (0o044 if mode & 0o400 else 0))
    return list(record["controllers"])


def controllers_before(slot: Cgroup, records: str) -> list[str] | None:
    """The controllers that the slot passed on before root took it over. None unless root holds the slot."""
    record = json.loads(files.try_read(_record_path(records, slot)) or "null")
    return list(record["controllers"]) if record else None


def give_back(slot: Cgroup, records: str) -> None:
    path = _record_path(records, slot)
    record = json.loads(files.try_read(path) or "{}")
    for name, (uid, gid, mode) in record.get("entries", {}).items():
        with contextlib.suppress(FileNotFoundError):
            os.chmod(slot.file(name), mode)
            os.chown(slot.file(name), uid, gid)
    if record:
        os.unlink(path)


def forget_removed(records: str) -> None:
    """Drop the records of slots that the batch system has removed."""
    for name in files.try_list(records):
        with contextlib.suppress(OSError, ValueError):
            path = os.path.join(records, name)
            slot = Cgroup(json.loads(files.read(path))["slot"])
            if name.endswith(".json") and (not slot.exists() or _record_path(records, slot) != path):
                os.unlink(path)
