"""One payload's cgroup: the limits in `payload-<id>/`, and the processes in its `job/`."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable

import attrs

from pilotcg.backends.base import PayloadGroup, Spec, Topic, Usage, Wakeup
from pilotcg.backends.kernel.freezer import Freezer, move
from pilotcg.backends.kernel.gauge import Gauge, strain_of
from pilotcg.backends.kernel.swapper import Swapper
from pilotcg.backends.kernel.watches import BrakeWatch, WriteWatches
from pilotcg.decide.limits import Limits
from pilotcg.decide.shares import WEIGHT_RANGE
from pilotcg.decide.thrashing import Strain
from pilotcg.decide.verdict import Evidence
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import proc, shared_memory
from pilotcg.linux.cgroup import Cgroup, MemoryStat
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy.keys import Policy
from pilotcg.serving.loop import Loop

PREFIX = "payload-"
_MAX_DEPTH, _MAX_DESCENDANTS = 12, 1024  # so that root's walks over what a user nests are bounded
_JOBS_OWN = (".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control")
_CHARGED_AHEAD = 256 * 1024  # the kernel charges in batches, so memory.current runs a little ahead
_FOLLOWED = ("memory.max", "cpu.weight")  # the user-writable files that are inputs to the limits
_MOST_MAPS_READ = 64
_ESSENTIAL = ("memory.max", "memory.oom.group")


@attrs.frozen
class Context:
    """What all the payloads' cgroups in one pool share."""

    loop: Loop
    wakeup: Callable[[Wakeup], None]
    mounts: Mounts
    policy: Policy
    pool: Cgroup
    controllers: list[str]
    user: tuple[int, int] | None  # in admin mode, who gets `job/` and the writable files
    write_watches: WriteWatches | None  # where the user can write a file that the manager must follow
    refused_files: dict[str, str] = attrs.field(factory=dict)


def _brake_of(limits: Limits) -> int | None:
    at_the_limit = limits.own if limits.backstop != limits.own else None
    return min(filter(None, (limits.brake, at_the_limit)), default=None)


def _files_for(limits: Limits) -> dict[str, str]:
    """The cgroup files for these limits, in the order in which they must be written."""
    return {
        "memory.swap.max": "max" if limits.swap is None else str(limits.swap),
        "memory.oom.group": str(int(limits.oom_group)),
        "memory.max": str(limits.backstop or "max"),
        # Java, Node and others look for their limit only in their own cgroup. It is the one above that binds.
        "job/memory.oom.group": str(int(limits.oom_group)),
        "job/memory.max": str(limits.backstop or "max"),
        "memory.high": str(_brake_of(limits) or "max"),
        "pids.max": str(limits.pids or "max"),
        "cpu.weight": str(WEIGHT_RANGE[1] if limits.is_lifted else limits.weight or 100),
    }


class PayloadCgroup(PayloadGroup):
    def __init__(self, context: Context, spec: Spec) -> None:
        self._spec, self._context = spec, context
        above = Cgroup(spec.parent.path) if spec.parent and spec.parent.path else context.pool
        self._cgroup = above.child(PREFIX + spec.id)
        self._job = self._cgroup.child("job")
        self.path = self._cgroup.path
        self._written: dict[str, str] = {}
        self._brake_watch: BrakeWatch | None = None
        self._write_watches: list[int] | None = None
        self._cpu_stat: str | None = None
        self._usage = Usage()
        self._swapper, self._freezer = Swapper(self._cgroup), Freezer(self._cgroup, context.mounts)
        self._memory = MemoryStat(None)
        self._strain: Strain | None = None
        self._gauge, self._lasting = Gauge(self._cgroup), 0

    def confine(self, limits: Limits) -> None:
        self._cgroup.create()
        self._cgroup.enable(self._context.controllers)
        self._job.create()  # before the limit, which a tiny payload's own cgroup would not fit in
        self._written = self._wanted(limits)
        for file, value in self._written.items():
            if file in _ESSENTIAL or self._cgroup.has(file):
                self._cgroup.write(file, value)
        self._write_admins_files(limits)
        self._show_cpu_quota()
        if self._context.user:
            self._hand_over(*self._context.user)
        self._watch(limits)
        self._move_in()

    def _write_admins_files(self, limits: Limits) -> None:
        """A value that this node refuses is reported, and keeps no job from running."""
        for file, text in limits.files:
            try:
                for line in text.splitlines():  # io.max takes one device at a time
                    self._cgroup.write(file, line)
            except OSError as error:
                is_absent = error.errno == errno.ENOENT
                cause = "its controller is not enabled for the slot" if is_absent else error.strerror
                self._context.refused_files[file] = f"payload.files' {file} is not enforced: {cause}"

    def _show_cpu_quota(self) -> None:
        """Go, ninja and others size their thread pools by the cpu.max of their own cgroup, and look no higher."""
        holder = self._cgroup.tightest_cpu_quota() or self._cgroup
        for file in ("cpu.max", "cpu.max.burst"):
            if (value := holder.read(file)) and value != self._job.read(file):
                self._job.try_write(file, value)

    def _is_users(self, file: str) -> bool:
        return "/" not in file and self._context.policy.user_may_write(file)

    def _wanted(self, limits: Limits) -> dict[str, str]:
        files = _files_for(limits)
        if self._is_users("memory.high"):  # warnings then come from the periodic look
            del files["memory.high"]
        return files

    def apply(self, limits: Limits) -> None:
        if not self._cgroup.exists():
            return  # its launch, or its removal, was cut short
        self._watch(limits)
        if limits.is_lifted:
            self._cgroup.try_write("cpu.idle", 0)  # the kernel takes no weight for an idle cgroup
        for file, value in self._wanted(limits).items():
            # A manager that takes over leaves the user's files as it finds them.
            if self._written.get(file, value if self._is_users(file) else None) != value:
                self._cgroup.try_write(file, value)
            self._written[file] = value
        self._freezer.set(limits.is_frozen, spares_mounts=not limits.is_swapped_out)
        self._swapper.want(limits.is_swapped_out)

    def _watch(self, limits: Limits) -> None:
        if _brake_of(limits) and self._brake_watch is None:
            self._brake_watch = BrakeWatch(self._context.loop, self._cgroup, lambda: self._wake("brake"))
        if self._context.write_watches and self._write_watches is None:
            files = {"memory.max", *filter(self._is_guarded, _files_for(limits))}
            paths = [self._cgroup.file(file) for file in files if self._cgroup.has(file)]
            self._write_watches = self._context.write_watches.add(paths, lambda: self._wake("files"))

    def _wake(self, topic: Topic) -> None:
        self._context.wakeup(Wakeup(topic, self._spec.id))

    def _is_guarded(self, file: str) -> bool:
        return not (self._context.user or self._is_users(file) or "/" in file)

    def is_past(self, limits: Limits, now: float) -> bool:
        """The kernel's limit leaves out what is in swap, and on some sites it is only the backstop."""
        if not limits.own or (limits.own == limits.backstop and not self._usage.swapped):
            return False
        return self._usage.size > limits.own and self.measure().size > limits.own

    def squeeze(self, limit: int) -> bool:
        """A lower memory.high takes back page cache as a lower memory.max would, but never kills."""
        brake = self._cgroup.read("memory.high")
        self._cgroup.try_write("memory.high", limit)
        try:
            return (self._cgroup.number("memory.current") or 0) <= limit + _CHARGED_AHEAD
        finally:
            self._cgroup.try_write("memory.high", self._written.get("memory.high", brake))

    def _hand_over(self, uid: int, gid: int) -> None:
        self._cgroup.try_write("cgroup.max.depth", _MAX_DEPTH)
        self._cgroup.try_write("cgroup.max.descendants", _MAX_DESCENDANTS)
        for name in filter(self._is_users, os.listdir(self._cgroup.path)):
            mode = os.lstat(self._cgroup.file(name)).st_mode
            if stat.S_ISREG(mode) and mode & stat.S_IWUSR:
                os.chown(self._cgroup.file(name), uid, gid)
        for name in _JOBS_OWN:
            os.chown(self._job.file(name), uid, gid)

    def _move_in(self) -> None:
        origin = self._context.mounts.cgroup_of(self._spec.main.pid)
        if not (origin and move(self._spec.main, origin, self._job)):
            raise PilotcgError("its process ended before it could be confined")

    def users_changes(self) -> dict[str, str]:
        changes = {
            file: value
            for file in filter(self._is_users, self._written)
            if (value := self._cgroup.read(file)) and value != self._written[file] and file in _FOLLOWED
        }
        self._written.update(changes)
        return changes

    def repair(self) -> list[str]:
        self._show_cpu_quota()
        if self._context.user:
            return []
        guarded = filter(self._is_guarded, self._written)
        differing = (file for file in guarded if self._cgroup.read(file) not in (self._written[file], None))
        changed = [file for file in differing if self._cgroup.try_write(file, self._written[file])]
        main = self._spec.main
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

    def measure(self, *, exact: bool = False) -> Usage:
        brake = self._written.get("memory.high", "max")
        memory = self._memory = self._gauge.read(int(brake) if brake.isdigit() else None)
        if exact and memory.shmem > memory.used // 16:
            named = max(0, memory.shmem - shared_memory.nameless_bytes(self.pids()[:_MOST_MAPS_READ]))
            self._lasting = 0 if self.janitors(self._spec.main) else named
        microseconds = self._cgroup.counters("cpu.stat").get("usage_usec")
        policy = self._context.policy
        in_swap = (self._cgroup.number("memory.swap.current") or 0) if policy.on_shortage == "pause" else 0
        self._usage = Usage(
            swapped=max(0, in_swap - memory.swap_cached - policy.swap_max),
            used=memory.used,
            cache=memory.cache,
            reclaimable=memory.reclaimable,
            cpu_seconds=None if microseconds is None else microseconds / 1e6,
            mapped=memory.mapped,
            is_refused_swap=self._swapper.is_refused,
            peak_with_reclaimable=self._cgroup.number("memory.peak"),
            tmpfs=memory.shmem,
            lasting=min(self._lasting, memory.shmem),
        )
        return self._usage

    def strain(self) -> Strain | None:
        if self._strain is None or self._strain.reread != self._memory.reread:
            events = [cgroup.counters("memory.events.local") for cgroup in (self._cgroup, self._job)]
            touches = sum(each.get("high", 0) + each.get("max", 0) for each in events)
            self._strain = strain_of(self._cgroup, self._memory, touches)
        return self._strain

    def files_in_use(self) -> dict[str, int]:
        return {
            path: n for pid in self.pids()[:_MOST_MAPS_READ] for path, n in proc.files_in_use(pid).items()
        }

    def pressure(self) -> float | None:
        return self._cgroup.pressure()

    def evidence(self) -> Evidence:
        events = self._cgroup.counters("memory.events")
        if not events:
            return Evidence(is_lost=True)
        own = (self._cgroup.counters("memory.events.local") or events).get("oom", 0)
        if self._job.read("memory.max") == self._written.get("job/memory.max"):
            own += self._job.counters("memory.events.local").get("oom", 0)
        kills = events.get("oom_kill", 0)
        if not kills:  # where the hierarchy is mounted with memory_localevents
            kills = self._job.counters("memory.events").get("oom_kill", 0)
        return Evidence(oom_kills=kills, own_ooms=own, nested_ooms=max(0, events.get("oom", 0) - own))

    def write(self, file: str, value: str) -> None:
        try:
            self._cgroup.write(file, value)
        except FileNotFoundError:
            raise PilotcgError(f"there is no {file}: its controller is not enabled for the slot") from None
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not text")
            raise Invalid(f"the kernel refused {value!r} for {file} ({cause}). Check its format") from None
        self._show_cpu_quota()

    def kill(self, *, nested: bool = True, spare_janitors: bool = False) -> None:
        cgroup = self._cgroup if nested else self._job
        if spare_janitors and cgroup.memory().shmem and (spared := self.janitors(self._spec.main)):
            others = map(proc.Process.find, set(cgroup.pids()).difference(spared))
            proc.kill_together([process for process in others if process and self.holds(process.pid)])
        else:
            cgroup.kill()
        if not self._context.user and not self.holds(self._spec.main.pid):
            self._spec.main.signal(9)  # it may have moved out

    def is_empty(self, *, nested: bool = True) -> bool:
        return not (self._cgroup if nested else self._job).is_populated()

    def remove(self) -> bool:
        self._swapper.want(False)
        if self._brake_watch:
            self._brake_watch.close()
            self._brake_watch = None
        if self._context.write_watches:
            self._context.write_watches.remove(self._write_watches or [])
            self._write_watches = []
        return self._cgroup.remove()
