"""The pilot's slot: finding it, carving a pool out of it, and putting it back.

slot/
├── pilotcg-pilot/                 the pilot's processes, unless they can stay in a cgroup of the site's
├── pilotcg-manager/               managers and watchdogs, outside the pilot's brake
└── pilotcg-pool-<id>-<claim>m/    the claim, in MiB, tells other pilots what this one wants

On Slurm the last two may be one level down, in the cgroup of a task. `backends.kernel.layout` decides that.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from pilotcg.errors import PilotcgError
from pilotcg.linux import files, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts

PILOT_LEAF = "pilotcg-pilot"
MANAGER_LEAF = "pilotcg-manager"
LEAVES = (PILOT_LEAF, MANAGER_LEAF)
POOL_PREFIX = "pilotcg-pool-"
TASK_PREFIX = "task_"
DELEGATED_FILES = ("cgroup.procs", "cgroup.subtree_control")
_WANTED_CONTROLLERS = ("memory", "cpu", "pids", "io")
_PATIENCE_SECONDS = 20.0


def own_cgroup(mounts: Mounts, pid: int | str = "self") -> Cgroup:
    """The process's cgroup, as the site made it: a leaf that pilotcg added is looked through."""
    path = mounts.cgroup_of(pid)
    if mounts.v1_memory or path is None:
        raise PilotcgError(
            "this host does not offer the memory controller on cgroup v2. Ask the site to boot with "
            "systemd.unified_cgroup_hierarchy=1, and to mount /sys/fs/cgroup in the pilot's container"
        )
    cgroup = Cgroup(path)
    return cgroup.parent if cgroup.name == PILOT_LEAF else cgroup


def find_delegated(mounts: Mounts, named: str | None, uid: int) -> Cgroup:
    own = own_cgroup(mounts)
    if named is not None:
        slot = _named_slot(mounts, named)
    elif uid == 0:
        raise PilotcgError("root owns every cgroup, so none is plainly the pilot's. Name one with --cgroup")
    else:
        owned = [cgroup for cgroup in own.lineage()[:2] if os.stat(cgroup.path).st_uid == uid]
        if not owned:
            raise PilotcgError(
                f"neither {own.path} nor its parent belongs to uid {uid}. Ask the site to delegate the job's "
                "cgroup, as HTCondor does from 23.1, or to run `pilotcg site serve`"
            )
        slot = owned[0]
    for path in (slot.path, *map(slot.file, DELEGATED_FILES)):
        if not os.access(path, os.W_OK):
            raise PilotcgError(
                f"cannot write {path}: it is read-only, or not delegated. Ask the site to mount cgroups "
                "writable, and to give the job's user the directory, cgroup.procs and cgroup.subtree_control"
            )
    if uid != 0 and slot.path not in [cgroup.path for cgroup in own.lineage()]:
        raise PilotcgError(f"the pilot runs in {own.path}, outside {slot.path}. Start it inside that cgroup")
    require_memory(slot)
    if "0" in slot.words("cgroup.procs"):
        raise PilotcgError(
            f"{slot.path} holds processes outside the pilot's pid namespace, which it cannot move to make room for a "
            "pool. Start the pilot's container without --pid, or in a cgroup of its own below that one"
        )
    return slot


def _named_slot(mounts: Mounts, named: str) -> Cgroup:
    for path in map(os.path.realpath, (named, f"{mounts.unified[0][1]}/{named}")):
        if mounts.top_of(path) and Cgroup(path).has("cgroup.procs"):
            return Cgroup(path)
    raise PilotcgError(f"{named} is not a cgroup v2 directory. Check --cgroup")


def require_memory(slot: Cgroup) -> None:
    if not slot.parent.has("cgroup.procs") and not slot.has("cgroup.type"):
        raise PilotcgError(f"cannot use {slot.path}: it is the whole machine. Run the pilot in a cgroup")
    if "memory" not in slot.words("cgroup.controllers"):
        raise PilotcgError(
            f"cannot use {slot.path}: the memory controller is not enabled for it. "
            f"Ask the site to add +memory to {slot.parent.file('cgroup.subtree_control')}"
        )


def missing_features(cgroup: Cgroup) -> list[str]:
    """What this kernel or site does not offer here, and what follows."""
    controllers, lacks_psi = cgroup.words("cgroup.controllers"), cgroup.pressure() is None
    absent = {
        "no cpu controller: cpu.weight is not enforced": "cpu" not in controllers,
        "no pids controller: pids.max is not enforced": "pids" not in controllers,
        "no memory.swap.max: swap is not limited": cgroup.read("memory.swap.max") is None,
        "no memory.peak: peaks are sampled": cgroup.read("memory.peak") is None,
        "no cgroup.kill: processes are killed one by one": not cgroup.has("cgroup.kill"),
        "no readable memory.pressure: pressure is not shown, and thrashing is judged by rereading alone": lacks_psi,
    }
    return [note for note, applies in absent.items() if applies]


def why_no_swap(cgroup: Cgroup) -> str | None:
    """Why the kernel would move nothing of this cgroup to swap, however much of that is free."""
    for file in ("memory.reclaim", "memory.swap.max"):
        if not cgroup.has(file):
            return f"this kernel has no {file}"
    if (files.try_read("/proc/sys/vm/swappiness") or "").strip() == "0":
        return "vm.swappiness is 0, so the kernel never swaps a cgroup"
    return None


def free_swap(cgroup: Cgroup) -> int:
    """The bytes of swap that the slot may still use, or 0 where a payload cannot be paused."""
    if why_no_swap(cgroup):
        return 0
    free = [files.counters(files.try_read("/proc/meminfo")).get("SwapFree", 0) * 1024]
    for each in cgroup.lineage():
        if (most := each.number("memory.swap.max")) is not None:
            free.append(most - (each.number("memory.swap.current") or 0))
    return max(0, min(free))


def memory_ceiling(slot: Cgroup | None = None) -> int:
    """What the host and the cgroups above allow, in any cgroup version. By default, those above this process."""
    mounts, (total, _) = Mounts(), proc.host_memory()
    if slot is None and (path := mounts.cgroup_of()):
        slot = Cgroup(path.removesuffix(f"/{PILOT_LEAF}"))  # the brake there is no limit of the site's
    tightest = slot.tightest_limit() if slot else None
    return min(total, (tightest[0] if tightest else mounts.v1_memory_limit()) or total)


def pool_name(pilot_id: str, claim: int) -> str:
    return f"{POOL_PREFIX}{pilot_id}-{claim >> 20}m"


def pilot_of(pool: Cgroup) -> str:
    return pool.name.removeprefix(POOL_PREFIX).partition("-")[0]


def claim_of(pool: Cgroup) -> int:
    digits = pool.name.rpartition("-")[2][:-1]
    return int(digits) << 20 if digits.isdecimal() else 0


def pools_in(slot: Cgroup) -> list[Cgroup]:
    children = slot.children()
    children += [each for task in children if task.name.startswith(TASK_PREFIX) for each in task.children()]
    return [child for child in children if child.name.startswith(POOL_PREFIX)]


def pids_outside_pools(cgroup: Cgroup) -> list[int]:
    others = (child for child in cgroup.children() if not child.name.startswith(POOL_PREFIX))
    return cgroup.own_pids() + [pid for child in others for pid in pids_outside_pools(child)]


@contextlib.contextmanager
def locked(path: str, patience: float = _PATIENCE_SECONDS, *, insist: bool = True) -> Iterator[bool]:
    """Gives whether it got the lock. Anyone who can read the directory can hold that, so the wait is bounded."""
    deadline = time.monotonic() + patience
    while (fd := files.try_lock(path)) is None and time.monotonic() < deadline:
        time.sleep(0.02)
    if fd is None and insist:
        raise PilotcgError(f"another process keeps {path} locked. Find it in /proc/locks, and try again")
    try:
        yield fd is not None
    finally:
        if fd is not None:
            os.close(fd)


def is_tended(pool: Cgroup) -> bool:
    """Whether a manager or its watchdog still holds the pool."""
    with locked(pool.path, patience=0, insist=False) as is_ours:
        return not is_ours


def carve(slot: Cgroup, pool: Cgroup, *, every_controller: bool) -> int:
    """Make the pool, with the slot locked. The returned descriptor marks it as tended while it is open."""
    sweep(slot)
    offered = slot.words("cgroup.controllers")
    pass_on_memory(slot, slot.child(PILOT_LEAF))
    slot.enable([name for name in offered if every_controller or name in _WANTED_CONTROLLERS])
    if pool.parent.path != slot.path:
        pool.parent.enable(pool.parent.words("cgroup.controllers"))
    pool.create()
    # A controller that the pool passes on cannot be withdrawn through the slot's subtree_control.
    pool.enable(pool.words("cgroup.controllers"))
    lock = files.try_lock(pool.path)
    if lock is None:
        raise PilotcgError(f"{pool.path} already has a manager. Stop it first")
    return lock


def sweep(slot: Cgroup) -> None:
    """With the slot locked, take back what the pools of killed managers no longer need."""
    for pool in pools_in(slot):
        if is_tended(pool) or (not pool.is_populated() and pool.remove()):
            continue
        limits = [child.number("memory.max") for child in pool.children() if child.is_populated()]
        needed = sum(filter(None, limits)) + (4 << 20)
        if None not in limits and needed < (pool.number("memory.max") or 0):
            pool.try_write("memory.max", needed)


def pass_on_memory(slot: Cgroup, refuge: Cgroup) -> None:
    """A cgroup with processes cannot pass on controllers, and the pilot forks while they are moved."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        if slot.words("cgroup.procs"):
            refuge.create()
            move_all(slot, refuge)
        try:
            slot.write("cgroup.subtree_control", "+memory")
            return
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise


def move_all(source: Cgroup, target: Cgroup) -> None:
    for pid in source.own_pids():
        target.try_write("cgroup.procs", pid)


def put_back(slot: Cgroup, controllers_before: list[str]) -> None:
    """Undo `carve`, with the slot locked, once no pool is left."""
    leaf, managers = slot.child(PILOT_LEAF), slot.child(MANAGER_LEAF)
    sites = [child for child in slot.children() if child.name not in LEAVES]
    if managers.exists():
        for refuge in [leaf, *sorted(sites, key=Cgroup.is_populated, reverse=True)]:
            move_all(managers, refuge)
        managers.remove()
    if leaf.exists() and not all(child.may_write("cgroup.procs") for child in sites):
        return  # the pilot was moved out of a cgroup that only root could move it back to
    keep = [] if leaf.exists() else controllers_before
    for name in slot.words("cgroup.subtree_control"):
        if name not in keep:
            slot.try_write("cgroup.subtree_control", f"-{name}")
    deadline = time.monotonic() + 5
    while leaf.exists() and not slot.words("cgroup.subtree_control") and time.monotonic() < deadline:
        move_all(leaf, slot)
        if leaf.children() or leaf.remove():
            break
