"""Freezes a payload for its hook or for a pause, and moves single processes safely."""

from __future__ import annotations

from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within

_MOUNTS = "mounts"


def move(process: proc.Process, origin: str, target: Cgroup) -> bool:
    """cgroup.procs takes a bare pid, so the process's identity is checked on both sides of the move."""
    if not process.is_alive():
        return False
    target.write("cgroup.procs", process.pid)
    if process.is_alive():
        return True
    Cgroup(origin).try_write("cgroup.procs", process.pid)  # whoever has the pid now is no payload
    return False


class Freezer:
    """A hook needs the payload's own FUSE mounts, such as its container's image.

    So while a hook runs, their servers wait in a cgroup that is not frozen, under the payload's limits.
    """

    def __init__(self, cgroup: Cgroup, mounts: Mounts) -> None:
        self._cgroup, self._mounts, self._refuge = cgroup, mounts, cgroup.child(_MOUNTS)
        self._state: tuple[bool, bool] | None = None
        self._origins: dict[int, str] = {}

    def set(self, is_frozen: bool, *, spares_mounts: bool) -> None:
        if self._state == (state := (is_frozen, is_frozen and spares_mounts)):
            return
        if state[1]:
            self._shelter_servers()
        is_in_parts = state[1] and self._refuge.exists()
        self._cgroup.try_write("cgroup.freeze", int(is_frozen and not is_in_parts))
        if self._refuge.exists():
            for child in self._cgroup.children():
                child.try_write("cgroup.freeze", int(is_in_parts and child.name != _MOUNTS))
            if not is_in_parts:
                self._return_servers()
        self._state = state

    def _shelter_servers(self) -> None:
        for pid in filter(proc.serves_fuse, self._cgroup.pids()):
            process, origin = proc.Process.find(pid), self._mounts.cgroup_of(pid) or ""
            if process and is_within(origin, self._cgroup.path):
                self._refuge.create()
                self._origins.setdefault(pid, origin)
                self._try_move(process, origin, self._refuge)

    def _return_servers(self) -> None:
        """A manager that has taken over does not know where they came from."""
        for process in filter(None, map(proc.Process.find, self._refuge.own_pids())):
            origin = self._origins.pop(process.pid, self._cgroup.file("job"))
            self._try_move(process, self._refuge.path, Cgroup(origin))
        self._refuge.remove()

    @staticmethod
    def _try_move(process: proc.Process, origin: str, target: Cgroup) -> None:
        try:
            move(process, origin, target)
        except OSError:
            pass  # it has ended, or its cgroup has gone; it is under the payload's limits either way
