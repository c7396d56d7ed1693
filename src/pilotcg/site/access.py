"""Who may ask the site service, and for which slot. Every fact here comes from the kernel."""

from __future__ import annotations

import contextlib
import fnmatch
import grp
import os
import pwd

from pilotcg.batch import slurm
from pilotcg.errors import Denied, PilotcgError
from pilotcg.linux import proc, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts
from pilotcg.policy import review
from pilotcg.policy.keys import Policy
from pilotcg.serving.server import Peer
from pilotcg.wire.documents import Settings


class Users:
    """Names are looked up once, so that a slow directory service never holds up a caller."""

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._uids: set[int] = set()
        self._gids: set[int] = set()
        self.unknown: list[str] = []
        for entry in entries:
            try:
                self._add(entry)
            except KeyError:
                self.unknown.append(entry)

    def _add(self, entry: str) -> None:
        if not entry.startswith("@"):
            self._uids.add(int(entry) if entry.isdecimal() else pwd.getpwnam(entry).pw_uid)
        elif entry[1:].isdecimal():
            self._gids.add(int(entry[1:]))
        else:
            group = grp.getgrnam(entry[1:])
            self._gids.add(group.gr_gid)
            for member in group.gr_mem:
                with contextlib.suppress(KeyError):
                    self._uids.add(pwd.getpwnam(member).pw_uid)

    def __bool__(self) -> bool:
        return bool(self._uids or self._gids)

    def include(self, uid: int, gids: set[int]) -> bool:
        return uid in self._uids or bool(gids & self._gids)


class SitePolicy:
    """The site's file: which users are served, and under which settings."""

    def __init__(self, settings: Settings) -> None:
        self.common = Policy.of(settings)
        self._choices = [(Users(Policy.of(each).site_users), each) for each in review.variants(settings)]
        self.knows_anyone = any(users for users, _ in self._choices)
        self.unknown_users = [entry for users, _ in self._choices for entry in users.unknown]

    def settings_for(self, peer: Peer) -> Settings:
        """The settings of the first group that the caller is in."""
        gids = {peer.gid, *map(int, proc.status(peer.process.pid).get("Groups", "").split())}
        for users, settings in self._choices:
            if users.include(peer.uid, gids) and peer.process.is_alive():
                return settings
        raise Denied(f"uid {peer.uid} is not in the site's policy. Ask the site to add it to site.users")


def matches(pattern: str, path: str) -> bool:
    """As in a shell, * stops at a slash."""
    patterns, names = pattern.strip("/").split("/"), path.strip("/").split("/")
    return len(patterns) == len(names) and all(map(fnmatch.fnmatchcase, names, patterns))


def slot_of(peer: Peer, policy: Policy) -> Cgroup:
    mounts = Mounts()
    own = slot.own_cgroup(mounts, peer.process.pid)
    is_namespaced = len(proc.status(peer.process.pid).get("NSpid", "").split()) > 1
    if not peer.process.is_alive():
        raise Denied("the caller has gone")
    if is_namespaced:
        raise Denied("the pilot has its own pid namespace. Run it in the host's, or use delegated mode")
    if any(cgroup.name.startswith(slot.POOL_PREFIX) for cgroup in own.lineage()):
        raise Denied("the caller is inside a payload, which may not book more. Start from the pilot")
    top = mounts.top_of(own.path) or ""
    for cgroup in own.lineage()[:-1]:
        spellings = cgroup.path, cgroup.path[len(top) :]
        if any(matches(pattern, path) for pattern in policy.site_slots for path in spellings):
            _require_fit(safe := slurm.slot_for(cgroup, own), peer.uid)
            return safe
    raise Denied(
        f"the pilot's cgroup, {own.path}, is in no listed slot. "
        "Ask the site to add the glob that `pilotcg doctor` suggests to site.slots"
    )


def _require_fit(cgroup: Cgroup, uid: int) -> None:
    if os.stat(cgroup.path).st_uid not in (0, uid):
        raise Denied(f"{cgroup.path} belongs to another user")
    for above in cgroup.lineage()[1:]:
        for status in map(os.stat, (above.path, above.file("cgroup.procs"))):
            if status.st_uid != 0 or status.st_mode & 0o022:
                raise PilotcgError(
                    f"a payload could leave {cgroup.path}, because {above.path} is not root's alone. "
                    "Ask the site to list the highest cgroup that the job's user owns in site.slots"
                )
    slot.require_memory(cgroup)


def require_roots_cgroups(in_slot: Cgroup, callers: Cgroup) -> None:
    """Root's manager starts where the caller is, and a cgroup's owner can freeze or kill what is in it."""
    below_the_slot = callers.lineage()[: -len(in_slot.lineage())]
    ours = [child for child in in_slot.children() if child.name in slot.LEAVES]
    for cgroup in below_the_slot + ours:
        if os.stat(cgroup.path).st_uid != 0:
            raise PilotcgError(
                f"the manager would run in {cgroup.path}, which is not root's. "
                "Start pilotcg before the pilot makes cgroups of its own"
            )
