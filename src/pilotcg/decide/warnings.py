"""When to warn a payload, and where its brake belongs."""

from __future__ import annotations

from pilotcg.decide.budget import whole_pages
from pilotcg.decide.life import State

# A victim or a runaway gets at least this long, if the policy's grace allows, however short memory is.
SHORTEST_GRACE = 1.0
# The brake acts on memory.current, a little of which is neither used nor reclaimable in practice.
_NEAR_ENOUGH = 0.98
_REARM_BELOW = 0.85


def threshold(limit: int, warn_at: float) -> int:
    return whole_pages(limit * warn_at)


def has_reached(used: int, level: int) -> bool:
    return used >= level * _NEAR_ENOUGH


def next_state(state: State, used: int, limit: int, warn_at: float, *, grace_is_over: bool) -> State:
    """For a payload that asked for a warning, and is neither doomed nor ending."""
    level = threshold(limit, warn_at)
    if state is State.RUNNING:
        return State.WARNED if has_reached(used, level) else state
    if is_far_below(used, limit, warn_at):
        return State.RUNNING
    return State.RELEASED if grace_is_over else state


def brake_for(state: State, limit: int, warn_at: float) -> int | None:
    level = threshold(limit, warn_at)
    return {State.RUNNING: level, State.WARNED: whole_pages((level + limit) / 2)}.get(state) or None


def next_share(used: int, limit: int, warn_at: float) -> float | None:
    """Where to warn a payload that is still near its limit, and asks for another warning. None if there is no room for one.

    The step is small, so that several warnings fit below the limit.
    """
    share = max(warn_at, (used + (limit - used) / 4) / limit / _NEAR_ENOUGH)
    return share if share < 1 else None


def is_far_below(used: int, limit: int, warn_at: float) -> bool:
    return used < threshold(limit, warn_at) * _REARM_BELOW
