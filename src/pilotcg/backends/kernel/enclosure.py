"""One payload's cgroup: the limits in `payload-<id>/`, and the processes in its `job/`."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Callable

import attrs

from pilotcg.backends.base import Cue, Enclosure, Spec, Topic, Usage
from pilotcg.backends.kernel.gauge import Gauge
from pilotcg.backends.kernel.watches import BrakeWatch, WriteWatches
from pilotcg.decide.limits import Limits
from pilotcg.decide.verdict import Evidence
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import shared_memory
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy.keys import Policy
from pilotcg.serving.loop import Loop

PREFIX = "payload-"
_MAX_DEPTH, _MAX_DESCENDANTS = 12, 1024  # so that root's walks over what a user nests are bounded
_JOBS_OWN = (".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control")
_CHARGED_AHEAD = 256 * 1024  # the kernel charges in batches, so memory.current runs a little ahead
_FOLLOWED = ("memory.max", "cpu.weight")  # the user-writable files that are inputs to the limits
_MOST_MAPS_READ = 64
_SWAP_STEP = 32 * 1024 * 1024
_ESSENTIAL = ("memory.max", "memory.oom.group")


@attrs.frozen
class Context:
    """What all the enclosures of one pool share."""

    loop: Loop
    cue: Callable[[Cue], None]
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
    """In the order of writing."""
    return {
        "memory.swap.max": "max" if limits.swap is None else str(limits.swap),
        "memory.oom.group": str(int(limits.oom_group)),
        "memory.max": str(limits.backstop or "max"),
        # Java, Node and others look for their limit only in their own cgroup. It is the one above that binds.
        "job/memory.oom.group": str(int(limits.oom_group)),
        "job/memory.max": str(limits.backstop or "max"),
        "memory.high": str(_brake_of(limits) or "max"),
        "pids.max": str(limits.pids or "max"),
        "cpu.weight": str(limits.weight or 100),
        "cgroup.freeze": str(int(limits.is_frozen)),
    }


class CgroupEnclosure(Enclosure):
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
        self._limits: Limits | None = None
        self._usage = Usage()
        self._swapper: threading.Thread | None = None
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
        for file, value in self._wanted(limits).items():
            # A manager that takes over leaves the user's files as it finds them.
            if self._written.get(file, value if self._is_users(file) else None) != value:
                self._cgroup.try_write(file, value)
            self._written[file] = value
        if limits.is_swapped_out and not (self._swapper and self._swapper.is_alive()):
            self._swapper = threading.Thread(target=self._swap_out, daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread to be had, so the pause will be too slow
                self._swapper.start()

    def _swap_out(self) -> None:
        """In a thread, because the kernel does the work in whoever asks for it."""
        with contextlib.suppress(OSError):
            while self._limits and self._limits.is_swapped_out:
                if (resident := self._cgroup.number("memory.current") or 0) <= _CHARGED_AHEAD:
                    return
                self._cgroup.write("memory.reclaim", min(resident, _SWAP_STEP))

    def _watch(self, limits: Limits) -> None:
        self._limits = limits
        if _brake_of(limits) and self._brake_watch is None:
            self._brake_watch = BrakeWatch(self._context.loop, self._cgroup, lambda: self._cue("brake"))
        if self._context.write_watches and self._write_watches is None:
            files = {"memory.max", *filter(self._is_guarded, _files_for(limits))}
            paths = [self._cgroup.file(file) for file in files if self._cgroup.has(file)]
            self._write_watches = self._context.write_watches.add(paths, lambda: self._cue("files"))

    def _cue(self, topic: Topic) -> None:
        self._context.cue(Cue(topic, self._spec.id))

    def _is_guarded(self, file: str) -> bool:
        return not (self._context.user or self._is_users(file) or file == "cgroup.freeze" or "/" in file)

    def is_past(self, limits: Limits, now: float) -> bool:
        """The kernel's limit leaves out what is in swap, and on some sites it is only the backstop."""
        if not limits.own or (limits.own == limits.backstop and not self._usage.swapped):
            return False
        return self._usage.size > limits.own and self.measure().size > limits.own

    def fits_in(self, limit: int) -> bool:
        """A lower memory.high takes back page cache as a lower memory.max would, but never kills."""
        brake = self._cgroup.read("memory.high")
        self._cgroup.try_write("memory.high", limit)
        try:
            return (self._cgroup.number("memory.current") or 0) <= limit + _CHARGED_AHEAD
        finally:
            self._cgroup.try_write("memory.high", brake)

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
        """cgroup.procs takes a bare pid, so the process's identity is checked on both sides of the move."""
        main = self._spec.main
        origin = self._context.mounts.cgroup_of(main.pid)
        if origin and main.is_alive():
            self._job.write("cgroup.procs", main.pid)
            if main.is_alive():
                return
            Cgroup(origin).try_write("cgroup.procs", main.pid)  # whoever has the pid now is no payload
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
        memory = self._gauge.read(int(brake) if brake.isdigit() else None)
        if exact and memory.shmem > memory.used // 16:
            self._lasting = max(0, memory.shmem - shared_memory.nameless_bytes(self.pids()[:_MOST_MAPS_READ]))
        microseconds = self._cgroup.counters("cpu.stat").get("usage_usec")
        policy = self._context.policy
        in_swap = (self._cgroup.number("memory.swap.current") or 0) if policy.on_shortage == "pause" else 0
        self._usage = Usage(
            swapped=max(0, in_swap - memory.swap_cached - policy.swap_max),
            used=memory.used,
            cache=memory.cache,
            reclaimable=memory.reclaimable,
            cpu_seconds=None if microseconds is None else microseconds / 1e6,
            major_faults=memory.major_faults,
            refaults=memory.refaults,
            peak_with_reclaimable=self._cgroup.number("memory.peak"),
            tmpfs=memory.shmem,
            lasting=min(self._lasting, memory.shmem),
        )
        return self._usage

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

    def kill(self, *, nested: bool = True) -> None:
        (self._cgroup if nested else self._job).kill()
        if not self._context.user and not self.holds(self._spec.main.pid):
            self._spec.main.signal(9)  # it may have moved out

    def is_empty(self, *, nested: bool = True) -> bool:
        return not (self._cgroup if nested else self._job).is_populated()

    def remove(self) -> bool:
        if self._brake_watch:
            self._brake_watch.close()
            self._brake_watch = None
        if self._context.write_watches:
            self._context.write_watches.remove(self._write_watches or [])
            self._write_watches = []
        return self._cgroup.remove()
