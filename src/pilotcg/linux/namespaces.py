"""How far a process is shut off from this one, and joining it there."""

from __future__ import annotations

import fcntl
import os

from pilotcg.errors import PilotcgError
from pilotcg.linux import libc, proc
from pilotcg.linux.files import try_read

_KINDS = ("user", "cgroup", "ipc", "uts", "net", "pid", "mnt")
_NS_GET_USERNS = 0xB701
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CANNOT_BE_COPIED = ("Uid", "Gid", "Seccomp", "Seccomp_filters")


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


class View:
    """Raises OSError if /proc does not show it."""

    def __init__(self, pid: int) -> None:
        self.pid, self.status, own = pid, proc.status(pid), proc.status(os.getpid())
        known = filter(lambda kind: os.path.exists(f"/proc/self/ns/{kind}"), _KINDS)
        self.namespaces = [
            k for k in known if _identity(f"/proc/{pid}/ns/{k}") != _identity(f"/proc/self/ns/{k}")
        ]
        self.has_own_root = _identity(f"/proc/{pid}/root") != _identity("/")
        self.is_apart = bool(self.namespaces) or self.has_own_root
        self.has_capabilities = int(self.status.get("CapEff", "0"), 16) != 0
        # Landlock does not show, but needs NoNewPrivs.
        self.has_other_restraints = (
            any(self.status.get(field) != own.get(field) for field in _CANNOT_BE_COPIED)
            or try_read(f"/proc/{pid}/attr/current") != try_read("/proc/self/attr/current")
            or (not self.is_apart and self.status.get("NoNewPrivs") != own.get("NoNewPrivs"))
        )

    def enter(self) -> None:
        """Take on its view and its lack of privilege. This returns in a child, and the parent exits as that does."""
        if self.has_other_restraints:
            raise PilotcgError("the job runs under another user, a system call filter or a security label")
        base = f"/proc/{self.pid}"
        fds = {kind: os.open(f"{base}/ns/{kind}", os.O_RDONLY) for kind in self.namespaces}
        root, directory = (os.open(f"{base}/{name}", os.O_PATH) for name in ("root", "cwd"))
        last_capability = int(try_read("/proc/sys/kernel/cap_last_cap") or 40)
        # The other namespaces may belong to a user namespace between ours and the job's.
        user, joined = fds.pop("user", None), os.stat("/proc/self/ns/user").st_ino
        for fd in fds.values():
            owner = fcntl.ioctl(fd, _NS_GET_USERNS)
            if user is not None and os.fstat(owner).st_ino != joined:
                libc.call("setns", owner, 0)
                joined = os.fstat(owner).st_ino
            libc.call("setns", fd, 0)
        if self.has_own_root:
            os.fchdir(root)
            os.chroot(".")
        os.fchdir(directory)
        if user is not None and os.fstat(user).st_ino != joined:
            libc.call("setns", user, 0)
        self._drop_privileges(last_capability)
        if child := os.fork():  # only a child is in the pid namespace
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 255)

    def _drop_privileges(self, last_capability: int) -> None:
        allowed = int(self.status["CapBnd"], 16)
        for capability in range(last_capability + 1):
            if not allowed >> capability & 1:
                libc.call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
        if not self.has_capabilities:
            libc.deny_root_its_powers()
        if self.status.get("NoNewPrivs") == "1":
            libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
