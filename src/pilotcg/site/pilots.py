"""The service's records of the pilots on this node, and clearing up after those that the batch system ended."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable
from typing import Any

from pilotcg.backends.kernel import layout
from pilotcg.backends.kernel.pilot_brake import is_managers
from pilotcg.batch import slurm
from pilotcg.linux import files, ownership, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.site import usage
from pilotcg.wire import revival, statedir

RUNTIME = "/run/pilotcg"
DIRECTORIES = f"{RUNTIME}/pilots"
OWNERSHIP_RECORDS = f"{RUNTIME}/slots"
ENDED_JOURNALS_PER_USER = 8
_POOL_RECORD = "pool"  # names the pool, for as long as anything of it may be left
_UNCLAIMED = "unclaimed"  # is there until the pilot has been told of its manager


def directories(uid: int | None = None) -> list[str]:
    prefix = "" if uid is None else f"{uid}-"
    return [
        f"{DIRECTORIES}/{each}" for each in sorted(files.try_list(DIRECTORIES)) if each.startswith(prefix)
    ]


def new_directory(uid: int, gid: int) -> tuple[str, int]:
    """The directory, and its lock. Hold that until the start is over, or another service would clear it up."""
    os.mkdir(directory := f"{DIRECTORIES}/{uid}-{time.time_ns()}", 0o750)
    os.chown(directory, 0, gid)
    fcntl.flock(lock := os.open(directory, os.O_RDONLY), fcntl.LOCK_EX)
    files.replace(f"{directory}/{_UNCLAIMED}", b"")
    return directory, lock


def mark_claimed(directory: str) -> None:
    os.unlink(f"{directory}/{_UNCLAIMED}")


def record_pool(directory: str, pool: str) -> None:
    files.replace(f"{directory}/{_POOL_RECORD}", os.fsencode(pool), 0o644)


def is_running(directory: str) -> bool:
    return statedir.is_tended(statedir.read_info(directory))


def forget_old(uid: int, starting: set[str]) -> int:
    """Keep the journals of the user's last few pilots. Returns how many still run."""
    every = directories(uid)
    ended = [directory for directory in every if directory not in starting and not is_running(directory)]
    for directory in ended[:-ENDED_JOURNALS_PER_USER]:
        if not os.path.exists(f"{directory}/{_POOL_RECORD}"):
            shutil.rmtree(directory, ignore_errors=True)
    return len(every) - len(ended)


def _pilot_lives(pool: Cgroup) -> bool:
    pids = layout.pilots_pids(slurm.safe_slot(pool.parent), pool) + pool.parent.own_pids()
    return not all(map(is_managers, pids))


class Revivals:
    """Holds each running pilot's ledger, to bring its manager back if that is killed with its watchdog."""

    def __init__(self) -> None:
        self._revivers: dict[str, revival.Reviver] = {}

    def tend(self, starting: set[str], uid: int | None = None) -> bool:
        """Whether a manager is on its way back."""
        is_reviving = False
        for directory in set(directories(uid)) - starting:
            if statedir.is_tended(info := statedir.read_info(directory)):
                self._revivers.setdefault(directory, revival.Reviver(directory)).hold(info["keepers"][0][0])
            elif directory in self._revivers or os.path.exists(f"{directory}/{statedir.PLAN}"):
                reviver = self._revivers.setdefault(directory, revival.Reviver(directory))
                pool = Cgroup(info.get("pool") or "")
                if pool.path and pool.exists() and _pilot_lives(pool) and reviver.attempt():
                    is_reviving = True
                else:
                    self._revivers.pop(directory).close()
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(f"{directory}/{statedir.PLAN}")  # so that it is not tried again
        return is_reviving


def _dismantle(pool: Cgroup) -> bool:
    """False if that has to be tried again. The service never waits for a lock, which a user can hold."""
    in_slot = slurm.safe_slot(pool.parent)
    with contextlib.suppress(FileNotFoundError):  # the batch system is removing it too
        pool.kill()
        if not pool.remove():
            return False
        if (before := ownership.controllers_before(in_slot, OWNERSHIP_RECORDS)) is not None:
            if (lock := files.try_lock(in_slot.path)) is None:
                return False
            try:
                layout.dismantle(in_slot, pool, before, OWNERSHIP_RECORDS)
            finally:
                os.close(lock)
    return True


def _clear_unclaimed(directory: str, pool: Cgroup | None) -> None:
    """Its start failed, or its pilot gave up waiting. A manager ends by itself once its pool has gone."""
    if (lock := files.try_lock(directory)) is None:
        return  # another service, or the worker of an earlier one, is still starting it
    os.close(lock)
    if not os.path.exists(f"{directory}/{_UNCLAIMED}"):
        return  # that start has just succeeded
    is_cleared = pool is None or (
        _dismantle(pool) and (slurm.remove_remains(pool.parent) or _pilot_lives(pool))
    )
    if is_cleared and not is_running(directory):
        shutil.rmtree(directory, ignore_errors=True)


def tend(starting: set[str], write_usage: Callable[[dict[str, Any]], bool]) -> list[str]:
    """Sample each pilot's use. Write the records of those that have ended, and remove what they left.

    Returns the pools that had to be removed. `write_usage` says whether the log took the record.
    """
    cleared = []
    for directory in set(directories()) - starting:
        path = files.try_read(pool_record := f"{directory}/{_POOL_RECORD}")
        if os.path.exists(f"{directory}/{_UNCLAIMED}"):
            _clear_unclaimed(directory, Cgroup(path) if path else None)
            continue
        if not path:
            continue
        pool, is_managed = Cgroup(path), is_running(directory)
        record = usage.sample(directory, pool)
        with contextlib.suppress(FileNotFoundError):
            if is_managed or (pool.exists() and (slot.is_tended(pool) or _pilot_lives(pool))):
                continue
        if record:
            if not write_usage(record):
                continue
            usage.mark_written(directory)
        was_left = pool.exists()
        if not _dismantle(pool):
            continue
        cleared += [pool.path] * was_left
        if slurm.remove_remains(pool.parent):
            os.unlink(pool_record)
    ownership.forget_removed(OWNERSHIP_RECORDS)
    return cleared
