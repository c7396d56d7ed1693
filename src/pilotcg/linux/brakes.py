"""Lifts the brakes that a dead or stuck manager left on. The hard limits stay."""

from __future__ import annotations

from pilotcg.linux.cgroup import Cgroup


def release_payloads(pool: Cgroup, *, own_their_brakes: bool, for_good: bool = False) -> None:
    """With `for_good`, no manager will come to close the swap that was opened for a pause."""
    pool.try_write("memory.high", "max")
    payloads = pool.children()
    for payload in payloads:
        if own_their_brakes:
            payload.try_write("memory.high", "max")
        if for_good and payload.number("memory.swap.current"):
            payload.try_write("memory.swap.max", 0)
        for cgroup in (payload, payload.child("job")):
            cgroup.try_write("cgroup.freeze", 0)
        payloads += [child for child in payload.children() if child.name != "job"]


def release_pilot(slot: Cgroup, pilots: Cgroup | None = None) -> None:
    """Only when no manager will come. Until then this brake keeps the slot alive."""
    for cgroup in filter(None, (pilots, slot.child("pilotcg-pilot"))):
        cgroup.try_write("memory.high", "max")
