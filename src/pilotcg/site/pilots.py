"""The service's records of the pilots on this node, and clearing up after those that the batch system ended."""

from __future__ import annotations

import contextlib
import os
import shutil

from pilotcg.backends.kernel.pilot_brake import is_managers
from pilotcg.batch import slurm
from pilotcg.linux import files, ownership, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.wire import revival, statedir

RUNTIME = "/run/pilotcg"
DIRECTORIES = f"{RUNTIME}/pilots"
OWNERSHIP_RECORDS = f"{RUNTIME}/slots"
ENDED_JOURNALS_PER_USER = 8
_POOL_RECORD = "pool"  # names the pool, for as long as anything of it may be left


def directories(uid: int | None = None) -> list[str]:
    prefix = "" if uid is None else f"{uid}-"
    return [
        f"{DIRECTORIES}/{each}" for each in sorted(files.try_list(DIRECTORIES)) if each.startswith(prefix)
    ]


def record_pool(directory: str, pool: str) -> None:
    files.replace(f"{directory}/{_POOL_RECORD}", os.fsencode(pool), 0o644)


def is_running(directory: str) -> bool:
    return statedir.is_tended(statedir.read_info(directory))


def forget_old(uid: int, starting: set[str]) -> int:
    """Keep the journals of the user's last few pilots. Returns how many still run."""
    ownership.forget_removed(OWNERSHIP_RECORDS)
    every = directories(uid)
    ended = [directory for directory in every if directory not in starting and not is_running(directory)]
    for directory in ended[:-ENDED_JOURNALS_PER_USER]:
        if not os.path.exists(f"{directory}/{_POOL_RECORD}"):
            shutil.rmtree(directory, ignore_errors=True)
    return len(every) - len(ended)


def _pilot_lives(in_slot: Cgroup) -> bool:
    others = (child for child in in_slot.children() if not child.name.startswith(slot.POOL_PREFIX))
    return any(not is_managers(pid) for cgroup in others for pid in cgroup.pids())


class Revivals:
    """Holds each running pilot's plan and ledger, to bring its manager back if that is killed with its watchdog."""

    def __init__(self) -> None:
        self._revivers: dict[str, revival.Reviver] = {}

    def tend(self, starting: set[str], uid: int | None = None) -> bool:
        """Whether a manager is on its way back."""
        is_reviving = False
        for directory in set(directories(uid)) - starting:
            if statedir.is_tended(info := statedir.read_info(directory)):
                self._revivers.setdefault(directory, revival.Reviver(directory)).hold(info)
            elif reviver := self._revivers.get(directory):
                pool = Cgroup(info.get("pool") or "")
                if pool.path and pool.exists() and _pilot_lives(pool.parent) and reviver.attempt():
                    is_reviving = True
                else:
                    self._revivers.pop(directory).close()
        return is_reviving


def clear_up(starting: set[str]) -> list[str]:
    """End and remove the pools whose manager and pilot have both gone. Returns those that needed it."""
    cleared = []
    for directory in directories():
        path = files.try_read(record := f"{directory}/{_POOL_RECORD}")
        if not path or directory in starting or is_running(directory):
            continue
        pool = Cgroup(path)
        with contextlib.suppress(FileNotFoundError):  # the batch system is removing it too
            if pool.exists() and (slot.is_tended(pool) or _pilot_lives(pool.parent)):
                continue
            if pool.exists():
                pool.kill()
                if not pool.remove():
                    continue
                cleared.append(pool.path)
            if pool.parent.exists() and not slot.pools_in(pool.parent):
                pool.parent.child(slot.MANAGER_LEAF).remove()
        if slurm.remove_remains(pool.parent):
            os.unlink(record)
    return cleared
