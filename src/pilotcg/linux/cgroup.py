"""One cgroup v2 directory."""

from __future__ import annotations

import os

from pilotcg.linux import files, proc

_SIGKILL = 9
_PAGE_BYTES = os.sysconf("SC_PAGESIZE")


class MemoryStat:
    """memory.stat, split into what the kernel can take back and what it cannot."""

    def __init__(self, text: str | None) -> None:
        stat = files.counters(text)

        def total(*names: str) -> int:
            return sum(stat.get(name, 0) for name in names)

        if "kernel" in stat:
            kernel = stat["kernel"] - total("slab_reclaimable")
        else:  # an older kernel gives no total
            kernel = total("slab_unreclaimable", "kernel_stack", "pagetables", "percpu")
        self.shmem = total("shmem")
        files_held = total("file") - self.shmem
        on_the_file_lists = total("active_file", "inactive_file")
        locked = max(0, min(total("unevictable"), files_held - on_the_file_lists))
        # Pages freed with MADV_FREE still count as anonymous, but have moved to the file lists.
        off_the_anon_lists = total("anon") + self.shmem - total("active_anon", "inactive_anon", "unevictable")
        from_the_anon_lists = min(on_the_file_lists - files_held, off_the_anon_lists)
        lazily_freed = max(0, from_the_anon_lists + locked)
        self.used = max(0, total("anon", "sock") - lazily_freed + self.shmem + locked + kernel)
        self.cache = max(0, files_held - locked)
        self.swap_cached = total("swapcached")
        self.slab = total("slab_reclaimable")
        self.reclaimable = self.cache + self.slab + lazily_freed
        self.major_faults = total("pgmajfault")
        self.mapped = max(0, total("file_mapped") - self.shmem)
        self.reread = total("workingset_refault_file", "workingset_refault") * _PAGE_BYTES


class Cgroup:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)

    @property
    def parent(self) -> Cgroup:
        return Cgroup(os.path.dirname(self.path))

    def child(self, name: str) -> Cgroup:
        return Cgroup(self.file(name))

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def has(self, name: str) -> bool:
        return os.path.exists(self.file(name))

    def may_write(self, name: str) -> bool:
        return os.access(self.file(name), os.W_OK)

    def children(self) -> list[Cgroup]:
        try:
            with os.scandir(self.path) as entries:
                return [Cgroup(entry.path) for entry in entries if entry.is_dir()]
        except (FileNotFoundError, PermissionError):
            return []

    def walk(self) -> list[Cgroup]:
        """This cgroup and all below it, parents first."""
        found = [self]
        for cgroup in found:
            found += cgroup.children()
        return found

    def lineage(self) -> list[Cgroup]:
        """This cgroup and its visible ancestors, nearest first."""
        return [self, *self.parent.lineage()] if self.path != "/" and self.has("cgroup.procs") else []

    def read(self, name: str) -> str | None:
        text = files.try_read(self.file(name))
        return None if text is None else text.strip()

    def words(self, name: str) -> list[str]:
        return (self.read(name) or "").split()

    def number(self, name: str) -> int | None:
        """None for `max`, and for a file that cannot be read."""
        text = self.read(name)
        return int(text) if text and text.isdigit() else None

    def counters(self, name: str) -> dict[str, int]:
        return files.counters(self.read(name))

    def write(self, name: str, value: object) -> None:
        files.write(self.file(name), value)

    def try_write(self, name: str, value: object) -> bool:
        return files.try_write(self.file(name), value)

    def create(self) -> None:
        try:
            os.mkdir(self.path, 0o755)
        except FileExistsError:
            pass

    def remove(self) -> bool:
        """False while a process is left in it."""
        for cgroup in reversed(self.walk()):
            try:
                os.rmdir(cgroup.path)
            except OSError:
                pass
        return not self.exists()

    def enable(self, controllers: list[str]) -> None:
        """Give the children each controller that the kernel lets them have."""
        if not self.try_write("cgroup.subtree_control", " ".join(f"+{name}" for name in controllers)):
            for name in controllers:
                self.try_write("cgroup.subtree_control", f"+{name}")

    def own_pids(self) -> list[int]:
        return [int(pid) for pid in self.words("cgroup.procs") if pid != "0"]  # 0: in another namespace

    def pids(self) -> list[int]:
        return [pid for cgroup in self.walk() for pid in cgroup.own_pids()]

    def thread_ids(self) -> list[int]:
        return [int(tid) for cgroup in self.walk() for tid in cgroup.words("cgroup.threads")]

    def is_populated(self) -> bool:
        return bool(self.counters("cgroup.events").get("populated"))

    def kill(self) -> None:
        """Send SIGKILL to everything inside. Without cgroup.kill, call it until nothing is left."""
        if self.try_write("cgroup.kill", 1):
            return
        self.try_write("cgroup.freeze", 1)  # frozen processes cannot fork, and still die
        for cgroup in self.walk():
            for pid in cgroup.own_pids():
                cgroup._kill_member(pid)

    def _kill_member(self, pid: int) -> None:
        proc.signal_if(pid, _SIGKILL, lambda: pid in self.own_pids())

    def memory(self) -> MemoryStat:
        return MemoryStat(self.read("memory.stat"))

    def pressure(self) -> float | None:
        """The share of the last ten seconds in which some task waited for memory."""
        words = self.words("memory.pressure")
        return float(words[1].partition("=")[2]) / 100 if len(words) > 1 else None

    def seconds_waited(self, resource: str) -> float | None:
        """For how long, in all, some task has waited for `memory` or `cpu`."""
        words = self.words(f"{resource}.pressure")
        return int(words[4].partition("=")[2]) / 1e6 if len(words) > 4 else None

    def tightest_cpu_quota(self) -> Cgroup | None:
        """The cgroup, here or above, whose cpu.max allows the fewest cores."""
        quotas = [(cgroup.words("cpu.max"), cgroup) for cgroup in self.lineage()]
        cores = [
            (int(words[0]) / int(words[1]), each) for words, each in quotas if words and words[0] != "max"
        ]
        return min(cores, key=lambda pair: pair[0])[1] if cores else None

    def tightest_limit(self) -> tuple[int, Cgroup] | None:
        """The lowest memory.max or memory.high here or above, and the cgroup that has it."""
        limits = [
            (limit, cgroup)
            for cgroup in self.lineage()
            for name in ("memory.max", "memory.high")
            if (limit := cgroup.number(name)) is not None
        ]
        return min(limits, key=lambda pair: pair[0], default=None)
