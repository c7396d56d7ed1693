"""The service's records of the pilots on this node, and clearing up after those that the batch system ended.

Each sign of life here is one that no user can give: root's own records, root's processes, and processes that the batch
system itself ends. A lock on a cgroup is none, since anyone who can read a directory can hold its lock.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable
from typing import Any

from pilotcg.backends.kernel import layout
from pilotcg.backends.kernel.pilot_brake import is_managers
from pilotcg.base.units import MIB
from pilotcg.batch import slurm
from pilotcg.linux import files, ownership
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.slot import locked
from pilotcg.site import usage
from pilotcg.wire import revival, statedir

RUNTIME = "/run/pilotcg"
DIRECTORIES = f"{RUNTIME}/pilots"
OWNERSHIP_RECORDS = f"{RUNTIME}/slots"
# What ended pilots may leave in /run, which is memory:
ENDED_PER_USER, ENDED_PER_NODE, ENDED_BYTES = 8, 100, 128 * MIB
_POOL_RECORD = "pool"  # names the pool, for as long as anything of it may be left
_UNCLAIMED = "unclaimed"  # is there until the pilot has been told of its manager; only root can lock it


def directories(uid: int | None = None) -> list[str]:
    form = re.compile(rf"{'[0-9]+' if uid is None else uid}-[0-9]+")
    return [f"{DIRECTORIES}/{each}" for each in sorted(files.try_list(DIRECTORIES)) if form.fullmatch(each)]


def new_directory(uid: int, gid: int) -> tuple[str, int]:
    """The directory, and its lock. Hold that until the start is over, or another service would clear it up."""
    os.mkdir(directory := f"{DIRECTORIES}/{uid}-{time.time_ns()}", 0o750)
    os.chown(directory, 0, gid)
    fcntl.flock(lock := os.open(f"{directory}/.new", os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    os.rename(f"{directory}/.new", f"{directory}/{_UNCLAIMED}")
    return directory, lock


def mark_claimed(directory: str) -> None:
    os.unlink(f"{directory}/{_UNCLAIMED}")


def record_pool(directory: str, pool: str) -> None:
    files.replace(f"{directory}/{_POOL_RECORD}", os.fsencode(pool), 0o644)


def is_running(directory: str) -> bool:
    return statedir.is_tended(statedir.read_info(directory))


def managed_pools() -> set[str | None]:
    infos = map(statedir.read_info, directories())
    return {info["pool"] for info in infos if statedir.is_tended(info)}


def forget_old(starting: set[str]) -> None:
    """Keep the journals of the last few pilots that have ended."""
    ended = [each for each in set(directories()) - starting if not os.path.exists(f"{each}/{_POOL_RECORD}")]
    kept, size = collections.Counter[str](), 0
    for directory in sorted(ended, key=lambda path: int(path.rpartition("-")[2]), reverse=True):
        with contextlib.suppress(FileNotFoundError):
            if os.path.exists(f"{directory}/{_UNCLAIMED}") or is_running(directory):
                continue
            user = directory.rpartition("-")[0]
            its_size = sum(each.stat().st_size for each in os.scandir(directory))
            has_place = kept[user] < ENDED_PER_USER and sum(kept.values()) < ENDED_PER_NODE
            if has_place and size + its_size <= ENDED_BYTES:
                kept[user], size = kept[user] + 1, size + its_size
            else:
                shutil.rmtree(directory, ignore_errors=True)


def _pilot_lives(pool: Cgroup) -> bool:
    pids = layout.pilots_pids(slurm.slot_around(pool.parent), pool) + pool.parent.own_pids()
    return not all(map(is_managers, pids))


class Revivals:
    """Holds each running pilot's ledger, to bring its manager back if that is killed with its watchdog."""

    def __init__(self) -> None:
        self._revivers: dict[str, revival.Reviver] = {}

    def hold(self, directory: str) -> bool:
        """False if its keepers have gone."""
        if is_tended := statedir.is_tended(info := statedir.read_info(directory)):
            self._revivers.setdefault(directory, revival.Reviver(directory)).hold(info["keepers"][0][0])
        return is_tended

    def tend(self, starting: set[str], uid: int | None = None) -> bool:
        """Whether a manager is on its way back."""
        is_reviving = False
        for directory in set(directories(uid)) - starting:
            if self.hold(directory):
                continue
            if directory in self._revivers or os.path.exists(f"{directory}/{statedir.PLAN}"):
                reviver = self._revivers.setdefault(directory, revival.Reviver(directory))
                pool = Cgroup(statedir.read_info(directory).get("pool") or "")
                if pool.path and pool.exists() and _pilot_lives(pool) and reviver.attempt():
                    is_reviving = True
                else:
                    self._revivers.pop(directory).close()
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(f"{directory}/{statedir.PLAN}")  # so that it is not tried again
        return is_reviving


def _dismantle(pool: Cgroup) -> bool:
    """False if that has to be tried again. The service never waits for a lock, which a user can hold."""
    in_slot = slurm.slot_around(pool.parent)
    with contextlib.suppress(FileNotFoundError):  # the batch system is removing it too
        pool.kill()
        if not pool.remove():
            return False
        if (before := ownership.controllers_before(in_slot, OWNERSHIP_RECORDS)) is not None:
            with locked(in_slot.path, patience=0, insist=False) as is_ours:
                if not is_ours:
                    return False
                layout.dismantle(in_slot, pool, before, OWNERSHIP_RECORDS)
    return True


def _clear_unclaimed(directory: str, pool: Cgroup | None) -> None:
    """Its start failed, or its pilot gave up waiting. A manager ends by itself once its pool has gone."""
    try:
        with open(mark := f"{directory}/{_UNCLAIMED}") as file:
            if not (files.lock(file.fileno()) and os.path.exists(mark)):
                return  # another service, or the worker of an earlier one, is still starting it
    except FileNotFoundError:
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
        has_step_ended = record and record["job_named_by"] == "slurmstepd" and not slurm.step_daemon(path)
        with contextlib.suppress(FileNotFoundError):
            if not has_step_ended and (is_managed or (pool.exists() and _pilot_lives(pool))):
                continue
        was_left = pool.exists()
        is_gone = _dismantle(pool)  # whether or not the log is busy, which a user can make it
        cleared += [pool.path] if was_left and not pool.exists() else []
        if record:
            if not write_usage(record):
                continue
            usage.mark_written(directory)
        if is_gone and slurm.remove_remains(pool.parent):
            os.unlink(pool_record)
    ownership.forget_removed(OWNERSHIP_RECORDS)
    return cleared
