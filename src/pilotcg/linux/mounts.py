"""Where cgroups are mounted, and which one a process is in."""

from __future__ import annotations

import os

from pilotcg.linux.files import try_read

_V1_UNLIMITED = 2**62


def _unescape(field: str) -> str:
    for code, character in (("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")):
        field = field.replace(code, character)
    return field


class Mounts:
    """`proc` is another directory only in tests of parsing."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self.unified: list[tuple[str, str]] = []  # (the cgroup at the mount's top, the mount point)
        self.v1_memory: list[tuple[str, str]] = []
        self._v1_cpu: list[tuple[str, str]] = []
        for line in (try_read(f"{proc}/self/mountinfo") or "").splitlines():
            head, _, tail = line.partition(" - ")
            mount = _unescape(head.split()[3]), _unescape(head.split()[4])
            if tail.startswith("cgroup2 "):
                self.unified.append(mount)
            elif tail.startswith("cgroup ") and "memory" in tail.split()[-1].split(","):
                self.v1_memory.append(mount)
            elif tail.startswith("cgroup ") and "cpu" in tail.split()[-1].split(","):
                self._v1_cpu.append(mount)

    def cgroup_of(self, pid: int | str = "self") -> str | None:
        """The directory of the process's v2 cgroup."""
        return self._directory(pid, "", self.unified)

    def top_of(self, path: str) -> str | None:
        """The v2 mount point above `path`."""
        return next((point for _, point in self.unified if is_within(path, point)), None)

    def v1_memory_limit(self) -> int | None:
        directory = self._directory("self", "memory", self.v1_memory)
        for line in ((directory and try_read(f"{directory}/memory.stat")) or "").splitlines():
            name, _, value = line.partition(" ")
            if name == "hierarchical_memory_limit" and int(value) < _V1_UNLIMITED:
                return int(value)
        return None

    def cpu_quota(self) -> float | None:
        """The cores that the tightest quota above this process allows, in any cgroup version."""
        cores, path = [], self._directory("self", "cpu", self._v1_cpu) or self.cgroup_of() or "/"
        while path != "/":
            texts = (
                try_read(f"{path}/{name}") for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            )
            if (words := " ".join(filter(None, texts)).split()) and words[0].isdecimal():
                cores.append(int(words[0]) / int(words[1]))
            path = os.path.dirname(path)
        return min(cores, default=None)

    def _directory(self, pid: int | str, controller: str, mounts: list[tuple[str, str]]) -> str | None:
        for line in (try_read(f"{self._proc}/{pid}/cgroup") or "").split("\n"):
            fields = line.split(":", 2)
            if len(fields) == 3 and controller in fields[1].split(",") and "/../" not in fields[2] + "/":
                for top, point in mounts:
                    if is_within(fields[2], top):
                        return os.path.normpath(f"{point}/{fields[2][len(top) :]}")
        return None


def is_within(path: str, ancestor: str) -> bool:
    return (path + "/").startswith(ancestor.rstrip("/") + "/")


def in_memory(pid: int | str = "self") -> dict[int, tuple[int, str]]:
    """The device and the mount point of each tmpfs that the process sees, by mount id."""
    found = {}
    for line in (try_read(f"/proc/{pid}/mountinfo") or "").splitlines():
        if " - tmpfs " in line:
            id, _, device, _, point = line.split()[:5]
            found[int(id)] = os.makedev(*map(int, device.split(":"))), _unescape(point)
    return found


def nfs_traffic(pid: int) -> dict[str, tuple[int, int]]:
    """For each NFS mount that the process sees: how many calls have been answered, and how many sent."""
    traffic, mount = {}, ""
    for words in map(str.split, (try_read(f"/proc/{pid}/mountstats") or "").splitlines()):
        if words[:1] == ["device"]:
            mount = words[4]
        elif words[:1] == ["xprt:"] and len(words) > 8:
            sent, answered = words[4:6] if words[1] == "udp" else words[7:9]
            traffic[mount] = int(answered), int(sent)
    return traffic
