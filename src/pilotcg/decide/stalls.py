"""Tells a stuck payload from one that sleeps, works, or is held by pilotcg."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from pilotcg.decide.thrashing import Strain, is_thrashing
from pilotcg.wire.documents import StallKind

# D states that say nothing about storage: the memory brake, a freezer, a parent waiting in vfork.
_HARMLESS_WAITS = ("over_high", "refrigerator", "freezer", "vfork", "kernel_clone", "do_fork")
_CROWDED_SHARE_OF_LIMIT = 0.75


@attrs.frozen
class Look:
    time: float
    blocked: Mapping[int, tuple[str, int]]  # thread that waits for storage: its wchan and context switches
    strain: Strain | None = None  # None where it cannot be measured
    share_of_limit: float = 0.0
    nfs: Mapping[str, tuple[int, int]] = attrs.field(factory=dict)  # mount: calls answered, and sent


@attrs.frozen
class Stall:
    kind: StallKind
    detail: str
    is_only_slow: bool = False  # it may well finish, so it is neither killed nor sent elsewhere


@attrs.frozen
class History:
    last: Look | None = None
    blocked_since: Mapping[int, float] = attrs.field(factory=dict)
    thrashing_since: float | None = None

    @property
    def is_suspect(self) -> bool:
        return bool(self.blocked_since) or self.thrashing_since is not None


def waits_for_nfs(wait: tuple[str, int]) -> bool:
    return wait[0].startswith(("rpc_", "nfs"))


def _is_same_wait(before: Look, now: Look, tid: int) -> bool:
    """A thread on a hard NFS mount wakes for each retry. That is no progress unless a server has answered."""
    old, new = before.blocked.get(tid), now.blocked[tid]
    if old == new or not (old and waits_for_nfs(old) and waits_for_nfs(new)):
        return old == new
    pairs = [(before.nfs[mount], counts) for mount, counts in now.nfs.items() if mount in before.nfs]
    silent = [(old_counts, counts) for old_counts, counts in pairs if old_counts[0] == counts[0]]
    return bool(silent) and (silent == pairs or any(old_counts != counts for old_counts, counts in silent))


def advance(history: History, look: Look) -> History:
    last = history.last
    blocked_since = {
        tid: history.blocked_since[tid] if last and _is_same_wait(last, look, tid) else look.time
        for tid, wait in look.blocked.items()
        if not any(harmless in wait[0] for harmless in _HARMLESS_WAITS)
    }
    thrashing_since = None
    if last and last.strain and look.strain and is_thrashing(last.strain, look.strain, look.time - last.time):
        thrashing_since = last.time if history.thrashing_since is None else history.thrashing_since
    return History(look, blocked_since, thrashing_since)


def diagnose(history: History, after: float) -> Stall | None:
    if (look := history.last) is None:
        return None
    for tid, since in history.blocked_since.items():
        if look.time - since >= after:
            return Stall("d_state", f"thread {tid} is stuck in the kernel, in {look.blocked[tid][0]}")
    if history.thrashing_since is not None and look.time - history.thrashing_since >= after:
        if look.share_of_limit < _CROWDED_SHARE_OF_LIMIT:
            return Stall(
                "memory_thrash", "it keeps rereading files that do not fit in its memory limit", True
            )
        return Stall("memory_thrash", "it is so near its memory limit that it keeps rereading its own pages")
    return None
