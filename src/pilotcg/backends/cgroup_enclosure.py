"""One payload's cgroup: the limits in `payload-<id>/`, and the processes in its `job/`."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

import attrs

from pilotcg.backends.base import Spec, Usage
from pilotcg.backends.watches import BrakeWatch, WriteWatches
from pilotcg.config import Policy
from pilotcg.errors import PilotcgError
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy.budget import whole_pages
from pilotcg.policy.verdict import Evidence
from pilotcg.serving.loop import Loop

PREFIX = "payload-"
_MAX_DEPTH, _MAX_DESCENDANTS = 12, 1024  # so that root's walks over what a user nests are bounded
_JOBS_OWN = (".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control")
_ESSENTIAL = ("memory.max", "memory.oom.group")


@attrs.frozen
class Context:
    """What all the enclosures of one pool share."""

    loop: Loop
    mounts: Mounts
    policy: Policy
    pool: Cgroup
    controllers: list[str]
    user: tuple[int, int] | None  # in admin mode, who gets `job/` and the writable files
    write_watches: WriteWatches | None  # in delegated mode


class CgroupEnclosure:
    def __init__(self, context: Context, spec: Spec) -> None:
        self.spec, self._context = spec, context
        above = Cgroup(spec.parent.path) if spec.parent and spec.parent.path else context.pool
        self._cgroup = above.child(PREFIX + spec.id)
        self._job = self._cgroup.child("job")
        self.path: str | None = self._cgroup.path
        self._brake: int | None = None
        self._brake_watch: BrakeWatch | None = None
        self._write_watches: list[int] = []
        self._cpu_stat: str | None = None

    def _limits(self) -> dict[str, str]:
        policy = self._context.policy
        return {
            "memory.swap.max": str(whole_pages(policy.swap_max)),
            "memory.oom.group": str(int(policy.oom_group)),
            "memory.high": str(self._brake or "max"),
            "memory.max": str(self.spec.limit or "max"),
            "pids.max": str(policy.pids_max or "max"),
            "cpu.weight": str(self.spec.weight),
        }

    def _guarded_limits(self) -> dict[str, str]:
        return {f: value for f, value in self._limits().items() if not self._context.policy.user_may_write(f)}

    def confine(self) -> None:
        self._cgroup.create()
        self._cgroup.enable(self._context.controllers)
        self._job.create()  # before the limit, which a tiny payload's own cgroup would not fit in
        for file, value in self._limits().items():
            if file in _ESSENTIAL or self._cgroup.has(file):
                self._cgroup.write(file, value)
        if self._context.user:
            self._hand_over(*self._context.user)
        self._move_in()

    def _hand_over(self, uid: int, gid: int) -> None:
        self._cgroup.try_write("cgroup.max.depth", _MAX_DEPTH)
        self._cgroup.try_write("cgroup.max.descendants", _MAX_DESCENDANTS)
        for name in filter(self._context.policy.user_may_write, os.listdir(self._cgroup.path)):
            mode = os.lstat(self._cgroup.file(name)).st_mode
            if stat.S_ISREG(mode) and mode & stat.S_IWUSR:
                os.chown(self._cgroup.file(name), uid, gid)
        for name in _JOBS_OWN:
            os.chown(self._job.file(name), uid, gid)

    def _move_in(self) -> None:
        """cgroup.procs takes a bare pid, so the process's identity is checked on both sides of the move."""
        main = self.spec.main
        origin = self._context.mounts.cgroup_of(main.pid)
        if origin and main.is_alive():
            self._job.write("cgroup.procs", main.pid)
            if main.is_alive():
                return
            Cgroup(origin).try_write("cgroup.procs", main.pid)  # whoever has the pid now is no payload
        raise PilotcgError("its process ended before it could be confined")

    def guard(self, on_tampering: Callable[[], object]) -> None:
        watches = self._context.write_watches
        if watches and not self._write_watches:
            paths = [self._cgroup.file(file) for file in self._guarded_limits() if self._cgroup.has(file)]
            self._write_watches = watches.add(paths, on_tampering)

    def repair(self) -> list[str]:
        if self._context.user:
            return []
        changed = [
            file
            for file, value in self._guarded_limits().items()
            if self._cgroup.read(file) not in (value, None) and self._cgroup.try_write(file, value)
        ]
        main = self.spec.main
        if not self.holds(main.pid) and main.is_alive() and self._job.try_write("cgroup.procs", main.pid):
            changed.append("cgroup.procs")
        return changed

    def pids(self) -> list[int]:
        return self._cgroup.pids()

    def thread_ids(self) -> list[int]:
        return self._cgroup.thread_ids()

    def holds(self, pid: int) -> bool:
        return is_within(self._context.mounts.cgroup_of(pid) or "", self._cgroup.path)

    def has_run(self) -> bool:
        before, self._cpu_stat = self._cpu_stat, self._cgroup.read("cpu.stat")
        return before is None or before != self._cpu_stat

    def measure(self) -> Usage:
        memory = self._cgroup.memory()
        microseconds = self._cgroup.counters("cpu.stat").get("usage_usec")
        return Usage(
            used=memory.used,
            cache=memory.cache,
            cpu_seconds=None if microseconds is None else microseconds / 1e6,
            major_faults=memory.major_faults,
            refaults=memory.refaults,
            peak_with_cache=self._cgroup.number("memory.peak"),
            tmpfs=memory.shmem,
        )

    def pressure(self) -> float | None:
        return self._cgroup.pressure()

    def evidence(self) -> Evidence:
        events = self._cgroup.counters("memory.events")
        if not events:
            return Evidence(is_lost=True)
        own = (self._cgroup.counters("memory.events.local") or events).get("oom", 0)
        kills = events.get("oom_kill", 0)
        if not kills:  # where the hierarchy is mounted with memory_localevents
            kills = self._job.counters("memory.events").get("oom_kill", 0)
        return Evidence(oom_kills=kills, own_ooms=own, nested_ooms=events.get("oom", 0) - own)

    def read(self, file: str) -> str | None:
        return self._cgroup.read(file)

    def write(self, file: str, value: str) -> None:
        self._cgroup.write(file, value)

    def set_brake(self, level: int | None, on_brake: Callable[[], object]) -> None:
        if self._context.policy.user_may_write("memory.high"):
            return  # it is the user's, so warnings come from the periodic look
        if level is not None and self._brake_watch is None:
            self._brake_watch = BrakeWatch(self._context.loop, self._cgroup, on_brake)
        self._brake = level
        self._cgroup.try_write("memory.high", level or "max")

    def freeze(self, frozen: bool) -> None:
        self._cgroup.try_write("cgroup.freeze", int(frozen))

    def kill(self) -> None:
        self._cgroup.kill()
        if self._brake:
            self.set_brake(None, lambda: None)
        if not self._context.user and not self.holds(self.spec.main.pid):
            self.spec.main.signal(9)  # it may have moved out

    def is_empty(self) -> bool:
        return not self._cgroup.is_populated()

    def remove(self) -> bool:
        if self._brake_watch:
            self._brake_watch.close()
            self._brake_watch = None
        if self._context.write_watches:
            self._context.write_watches.remove(self._write_watches)
            self._write_watches = []
        return self._cgroup.remove()
