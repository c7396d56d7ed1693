"""When to warn a payload, and where its brake belongs."""

from __future__ import annotations

import enum

from pilotcg.policy.budget import whole_pages

# A victim or a runaway gets at least this long, if the policy's grace allows, however short memory is.
SHORTEST_GRACE = 1.0
# The brake acts on memory.current, a little of which is neither used nor reclaimable in practice.
_NEAR_ENOUGH = 0.98
_REARM_BELOW = 0.85


class Phase(enum.Enum):
    ARMED = "armed"  # the brake waits at the threshold
    WARNED = "warned"  # the brake is halfway to the limit, until the grace ends
    SPENT = "spent"  # no brake, until the payload is well below the threshold


def threshold(limit: int, warn_at: float) -> int:
    return whole_pages(limit * warn_at)


def next_phase(phase: Phase, used: int, limit: int, warn_at: float, *, grace_is_over: bool) -> Phase:
    level = threshold(limit, warn_at)
    if phase is Phase.ARMED:
        return Phase.WARNED if used >= level * _NEAR_ENOUGH else phase
    if used < level * _REARM_BELOW:
        return Phase.ARMED
    return Phase.SPENT if grace_is_over else phase


def brake_for(phase: Phase, limit: int, warn_at: float) -> int | None:
    level = threshold(limit, warn_at)
    return {Phase.ARMED: level, Phase.WARNED: whole_pages((level + limit) / 2), Phase.SPENT: None}[phase]
