"""Puts a payload's limits out of its reach without root, by hiding every cgroup above its own."""

from __future__ import annotations

import os

from pilotcg.errors import PilotcgError, explain
from pilotcg.linux import files, libc
from pilotcg.linux.mounts import Mounts, is_within

_NEW_MOUNT, _NEW_CGROUP, _NEW_USER = 0x00020000, 0x02000000, 0x10000000
_NOSUID_NODEV_NOEXEC = 0x2 | 0x4 | 0x8


def seal() -> None:
    """Call this in the payload's process, inside its cgroup, just before exec drops the capabilities."""
    uid, gid = os.geteuid(), os.getegid()
    points = [point for _, point in Mounts().unified]
    _refuse_open_doors(points)
    try:
        libc.call("unshare", _NEW_USER | _NEW_MOUNT | _NEW_CGROUP)
        files.write("/proc/self/setgroups", "deny")
        files.write("/proc/self/uid_map", f"{uid} {uid} 1")
        files.write("/proc/self/gid_map", f"{gid} {gid} 1")
        for point in filter(os.path.isdir, dict.fromkeys(points)):
            # The kernel will not mount a filesystem right on top of itself, so a tmpfs goes between.
            for kind in (b"tmpfs", b"cgroup2"):
                libc.call("mount", kind, os.fsencode(point), kind, _NOSUID_NODEV_NOEXEC, None)
        libc.deny_root_its_powers()
    except OSError as error:
        raise PilotcgError(
            f"cannot seal the payload: user namespaces are off or restricted here ({explain(error)}). "
            "Ask the site to raise user.max_user_namespaces, or run without --seal"
        ) from None


def _refuse_open_doors(points: list[str]) -> None:
    """A working directory or descriptor in the old mount would lead straight back to the limits."""
    for link in ("cwd", *(f"fd/{fd}" for fd in os.listdir("/proc/self/fd"))):
        target = os.path.realpath(f"/proc/self/{link}")
        if any(is_within(target, point) for point in points):
            raise PilotcgError(f"cannot seal the payload while it holds {target} open. Close or leave it")
