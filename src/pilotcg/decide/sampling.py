"""How soon to look at a payload again, and what to remember of it."""

from __future__ import annotations

import attrs

from pilotcg.base.units import GIB

FASTEST = 0.01
FASTEST_GROWTH_PER_SECOND = 2 * GIB
IDLE_AFTER_SECONDS = 5.0
PROFILE_POINTS = 32


@attrs.frozen
class Pace:
    """What a backend may go by, when it says how soon a payload needs another look."""

    payloads: int
    age: float
    idle_for: float
    headroom: int  # to its next warning or its limit
    stall_after: float
    may_be_stuck: bool
    ran_since_inspection: bool


def with_cgroups(pace: Pace) -> tuple[float, float]:
    """The kernel enforces and wakes the manager, so these looks only feed history and stall checks."""
    is_idle = pace.idle_for > IDLE_AFTER_SECONDS and not pace.may_be_stuck
    crowd = pace.payloads / (2 if is_idle else 8)
    look = min(max(crowd, min(1.0, max(0.25, pace.age / 8))), max(0.25, pace.stall_after / 4))
    return look, _between_inspections(pace, when_idle=min(pace.stall_after * 0.9, 2.0 * pace.payloads))


def when_polling(pace: Pace, pools_headroom: int) -> tuple[float, float]:
    """Look again before the fastest growth could take the payload to its next warning or its limit.

    An idle payload can wait much longer, because the backend sends a wake-up as soon as it runs again.
    """
    headroom, slowest = min(pace.headroom, pools_headroom), min(max(0.25, pace.payloads / 100), 5.0)
    look = min(slowest, max(FASTEST, headroom / FASTEST_GROWTH_PER_SECOND, pace.idle_for / 10))
    if pace.idle_for > IDLE_AFTER_SECONDS and not pace.may_be_stuck:
        look = max(look, min(pace.stall_after / 4, pace.idle_for, max(4.0, pace.payloads / 2)))
    return look, _between_inspections(pace, when_idle=min(pace.stall_after / 4, max(1.0, pace.payloads / 4)))


def between_wake_checks(payloads: int) -> float:
    """How often polling asks whether idle payloads have run. In a crowd that is still sooner than it looks at busy ones."""
    return min(max(0.25, payloads / 200), 1.5)


def _between_inspections(pace: Pace, when_idle: float) -> float:
    """A thread must run to get stuck. A cgroup counts every microsecond of that, but /proc only whole ticks."""
    return min(1.0, pace.stall_after / 4) / 2 if pace.ran_since_inspection or pace.may_be_stuck else when_idle


def extend_profile(profile: list[tuple[float, int]], age: float, used: int) -> None:
    """Keep a bounded curve of use over time, dropping the point that changes its shape least."""
    profile.append((round(age, 2), used))
    if len(profile) <= PROFILE_POINTS:
        return

    def area(index: int) -> float:
        (t0, u0), (t1, u1), (t2, u2) = profile[index - 1 : index + 2]
        return abs((t1 - t0) * (u2 - u0) - (t2 - t0) * (u1 - u0))

    del profile[min(range(1, len(profile) - 1), key=area)]
