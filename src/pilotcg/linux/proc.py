"""Processes, as /proc shows them."""

from __future__ import annotations

import errno
import os
import time

from pilotcg.linux.files import counters, try_list, try_read, try_write
from pilotcg.linux.signals import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_AWAITING_FUSE = ("request_wait_answer", "fuse_get_req")
_FORKED_BUT_DID_NOT_EXEC = 0x40
_LARGEST_JANITOR = 32 << 20


class Stat:
    """The fields of /proc/PID/stat that pilotcg uses."""

    def __init__(self, text: str) -> None:
        head, _, tail = text.rpartition(")")
        fields = tail.split()
        self.name = head.partition("(")[2]
        self.state = fields[0]
        self.parent = int(fields[1])
        self.has_terminal = fields[4] != "0"
        self.only_forked = bool(int(fields[6]) & _FORKED_BUT_DID_NOT_EXEC)
        self.minor_faults = int(fields[7])
        self.major_faults = int(fields[9])
        self.cpu_seconds = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND  # with its ended children's
        self.threads = int(fields[17])
        self.start = int(fields[19])
        self.resident_pages = int(fields[21])

    @property
    def ended(self) -> bool:
        # A process whose first thread has exited shows as a zombie while its other threads run.
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int) -> Stat | None:
    text = try_read(f"/proc/{pid}/stat")
    return Stat(text) if text else None


def is_stopped(pid: int) -> bool:
    found = stat(pid)
    return found is not None and found.state == "T"


def is_traced(pid: int) -> bool:
    return status(pid).get("TracerPid", "0") != "0"


def status(pid: int) -> dict[str, str]:
    rows = (line.partition(":") for line in (try_read(f"/proc/{pid}/status") or "").split("\n"))
    return {name: value.strip() for name, _, value in rows if name}


class Process:
    """A pid with its start time, which together never name another process."""

    def __init__(self, pid: int, start: int) -> None:
        self.pid, self.start = pid, start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Process) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    @classmethod
    def find(cls, pid: int) -> Process | None:
        found = stat(pid)
        return cls(pid, found.start) if found and not found.ended else None

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.start

    @property
    def started_at(self) -> float:
        """As a time of day."""
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + self.start / _TICKS_PER_SECOND

    def is_alive(self) -> bool:
        found = stat(self.pid)
        return found is not None and found.start == self.start and not found.ended

    def signal(self, number: int) -> None:
        signal_if(self.pid, number, self.is_alive)


def signal_if(pid: int, number: int, is_meant: Callable[[], bool]) -> None:
    """Signal `pid` if `is_meant()`. A pidfd, taken before asking, keeps a reused pid from being hit."""
    pidfd = None
    try:
        pidfd = os.pidfd_open(pid)
    except (OSError, AttributeError) as error:  # this kernel or this Python has no pidfds
        if getattr(error, "errno", None) == errno.ESRCH:
            return
    try:
        if not is_meant():
            return
        if pidfd is None:
            os.kill(pid, number)
        else:
            signal.pidfd_send_signal(pidfd, number)
    except (ProcessLookupError, PermissionError):
        pass
    finally:
        if pidfd is not None:
            os.close(pidfd)


def thread_ids(pid: int) -> list[int]:
    return [int(name) for name in try_list(f"/proc/{pid}/task")]


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(pid: int, through: Callable[[int], bool] = lambda _: True) -> list[int]:
    """Those of its children that pass the test `through`, and all that descend from them."""
    children: dict[int, list[int]] = {}
    for each in all_pids():
        if (found := stat(each)) and not found.ended:
            children.setdefault(found.parent, []).append(each)
    family = list(filter(through, children.pop(pid, [])))
    for member in family:
        family += children.pop(member, [])
    return family


def is_out_of_reach(pid: int) -> bool:
    """Whether it runs as another user, so that this process may not signal it."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno == errno.EPERM
    return False


def janitors(pids: list[int]) -> list[int]:
    """The helpers that ignore SIGTERM in order to clean up after their parent, as Python's resource tracker does."""
    found = {pid: status(pid) for pid in pids}
    parents = {fields.get("PPid") for fields in found.values()}
    return [
        pid
        for pid, fields in found.items()
        if has_signal(fields, signal.SIGTERM, "SigIgn") and str(pid) not in parents
        if resident(pid)[0] < _LARGEST_JANITOR
    ]


def kill_together(processes: list[Process]) -> None:
    """All stop before any dies, so that no shell gets to act on the death of its child."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.signal(number)


def uids(pid: int) -> set[int]:
    return set(map(int, status(pid).get("Uid", "").split()))


def has_signal(fields: dict[str, str], number: int, *masks: str) -> bool:
    """Whether any of the named masks of a `status()`, such as SigCgt, holds the signal."""
    return any(int(fields.get(mask, "0"), 16) >> (number - 1) & 1 for mask in masks)


def pending_signals(pid: int) -> list[int]:
    fields = status(pid)
    return [number for number in range(1, 65) if has_signal(fields, number, "ShdPnd", "SigPnd")]


def link(path: str) -> str:
    """Where a link in /proc leads. Empty if that cannot be read."""
    try:
        return os.readlink(path)
    except OSError:
        return ""


def descriptors(pid: int) -> dict[str, str]:
    """Where each of its first few thousand descriptors leads."""
    return {fd: link(f"/proc/{pid}/fd/{fd}") for fd in try_list(f"/proc/{pid}/fd")[:4096]}


def serves_fuse(pid: int) -> bool:
    return "/dev/fuse" in descriptors(pid).values()


def mappings(pid: int) -> list[list[str]]:
    """Its mappings of files and of shared memory, each as its addresses, mode, offset, device, inode and path."""
    rows = (line.split(None, 5) for line in (try_read(f"/proc/{pid}/maps") or "").split("\n") if "/" in line)
    return [row for row in rows if len(row) == 6]


def length_of(mapping: list[str]) -> int:
    start, end = mapping[0].split("-")
    return int(end, 16) - int(start, 16)


class DescriptorInfo:
    def __init__(self, fields: dict[str, int]) -> None:
        self.position, self.mount = fields["pos"], fields.get("mnt_id")
        self.access = int(str(fields["flags"]), 8) & os.O_ACCMODE


def descriptor_info(pid: int, fd: str) -> DescriptorInfo | None:
    fields = counters(try_read(f"/proc/{pid}/fdinfo/{fd}"))
    return DescriptorInfo(fields) if fields else None


def holders(target: str) -> list[str]:
    """The descriptors of other processes that lead to `target`, as paths in /proc."""
    others = (pid for pid in all_pids() if pid != os.getpid())
    return [f"/proc/{pid}/fd/{fd}" for pid in others for fd, to in descriptors(pid).items() if to == target]


def bytes_written(pid: int, *, to_disks: bool = True) -> int:
    """By the process and the children that it has reaped, through system calls."""
    fields = counters(try_read(f"/proc/{pid}/io"))
    return max(0, fields.get("wchar", 0) - (0 if to_disks else fields.get("write_bytes", 0)))


def files_in_use(pid: int) -> dict[str, int]:
    """How far it has mapped or read each file."""
    from pilotcg.linux.libc import file_facts

    reach: dict[str, int] = {}
    handles: dict[str, str] = {}
    for fd, path in descriptors(pid).items():
        info = descriptor_info(pid, fd) if path.startswith("/") else None
        if info and info.access != os.O_WRONLY:
            reach[path], handles[path] = max(reach.get(path, 0), info.position), f"/proc/{pid}/fd/{fd}"
    for row in mappings(pid):
        if row[1].startswith("r"):
            reach[row[5]] = max(reach.get(row[5], 0), int(row[2], 16) + length_of(row))
    # A database may map far more than its file holds, as LMDB does, and the file may be sparse.
    # Looking up a path can hang on a dead filesystem, so that is done only for a mapping larger than the machine.
    too_large = host_memory()[0]
    for path, size in reach.items():
        if handle := handles.get(path) or (size > too_large and f"/proc/{pid}/root{path}"):
            facts = file_facts(handle)
            held = facts.allocated if (facts.size or 0) > too_large else facts.size
            reach[path] = min(size, held or size)
    return {path: size for path, size in reach.items() if not path.startswith(("/dev/", "/memfd:", "/SYSV"))}


def _live_task(pid: int, file: str, key: str) -> dict[str, int]:
    """The counters in one of the process's files. An exited first thread has no memory to show."""
    fields = counters(try_read(f"/proc/{pid}/{file}"))
    if key not in fields and (others := thread_ids(pid)[1:2]):
        return counters(try_read(f"/proc/{pid}/task/{others[0]}/{file}"))
    return fields


def resident(pid: int) -> tuple[int, int, int]:
    """Bytes of anonymous memory, of shared memory and of mapped files. Shared pages count in full."""
    fields = _live_task(pid, "status", "RssAnon")
    return fields.get("RssAnon", 0) << 10, fields.get("RssShmem", 0) << 10, fields.get("RssFile", 0) << 10


def proportional(pid: int) -> tuple[int, int] | None:
    """Its share of anonymous memory, and how much of that it has freed lazily.

    This walks the page tables, at some 10 ms for each GiB. None if /proc will not say.
    """
    fields = _live_task(pid, "smaps_rollup", "Pss")
    if "Pss" not in fields:
        return None
    return fields.get("Pss_Anon", fields["Pss"]) << 10, fields.get("LazyFree", 0) << 10


def largest(pids: list[int]) -> list[tuple[int, str, int]]:
    """The pid, name and bytes of the three that hold the most memory, without those too small to matter."""

    def pages(pid: int) -> int:
        return int((try_read(f"/proc/{pid}/statm") or "0 0").split()[1])

    sizes = sorted(((sum(resident(pid)[:2]), pid) for pid in sorted(pids, key=pages)[-16:]), reverse=True)[:3]
    return [(pid, found.name[:16], used) for used, pid in sizes if used >= 1 << 19 and (found := stat(pid))]


def blocked_thread(tid: int) -> tuple[str, int] | None:
    """For a thread in D state, or waiting for a FUSE server: where it waits, and a count that moves whenever it has run."""
    thread = f"/proc/{tid}/task/{tid}"  # /proc/TID/stat would add up every thread of its process
    state = (try_read(f"{thread}/stat") or "").rpartition(")")[2][1:2]
    wchan = (try_read(f"{thread}/wchan") or "").strip() if state in ("D", "S") else ""
    if state != "D" and not wchan.startswith(_AWAITING_FUSE):
        return None
    fields = counters(try_read(f"{thread}/status"))
    switches = fields.get("voluntary_ctxt_switches", 0) + fields.get("nonvoluntary_ctxt_switches", 0)
    return (wchan if wchan not in ("", "0") else "unknown"), switches


def raise_nice(tid: int, nice: int) -> None:
    try:
        if os.getpriority(os.PRIO_PROCESS, tid) < nice:
            os.setpriority(os.PRIO_PROCESS, tid, nice)
    except (ProcessLookupError, PermissionError):
        pass


def environment(pid: int | str = "self") -> list[str]:
    """`NAME=value` strings as exec passed them. Python edits its own copy to coerce the locale."""
    return (try_read(f"/proc/{pid}/environ") or "").split("\0")[:-1]


def command_line(pid: int) -> list[str]:
    return (try_read(f"/proc/{pid}/cmdline") or "").split("\0")[:-1]


def oom_score(pid: int) -> int:
    return int(try_read(f"/proc/{pid}/oom_score_adj") or 0)


def set_oom_score(pid: int, score: int, is_meant: Callable[[int], bool]) -> bool:
    """False if the kernel refused. The directory, opened before asking, pins the process."""
    try:
        directory = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, ProcessLookupError):
        return True
    try:
        return not is_meant(pid) or try_write("oom_score_adj", score, directory) or not Process.find(pid)
    finally:
        os.close(directory)


def thread_times(tid: int) -> tuple[float, float] | None:
    """The seconds that a thread has run, and waited for a core. None where the kernel does not count them."""
    counts = (try_read(f"/proc/{tid}/task/{tid}/schedstat") or "0").split()
    return (int(counts[0]) / 1e9, int(counts[1]) / 1e9) if int(counts[0]) else None


def cpu_clock(pid: int) -> float:
    """The CPU time of all its threads, for one system call. 0 if it has gone."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) names
    except OSError:
        return 0.0


def newest_pid() -> str:
    """Changes whenever anything forks."""
    return (try_read("/proc/sys/kernel/ns_last_pid") or os.urandom(8).hex()).strip()


def host_memory() -> tuple[int, int]:
    """Total and available bytes."""
    fields = counters(try_read("/proc/meminfo"))
    total, available = fields["MemTotal"] * 1024, fields["MemAvailable"] * 1024
    if available < total // 4:
        # Pages that were just freed wait in lists of each CPU, which MemAvailable leaves out. Since Linux 6.7 those
        # can hold an eighth of the memory, so that an eviction would seem to have freed nothing.
        rows = (line.split() for line in (try_read("/proc/zoneinfo") or "").splitlines())
        available += sum(int(row[1]) for row in rows if row[:1] == ["count:"]) * os.sysconf("SC_PAGE_SIZE")
    return total, available
