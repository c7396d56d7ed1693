"""How soon to look at a payload again, and what to remember of it."""

from __future__ import annotations

import attrs

from pilotcg.base.units import GIB

FASTEST = 0.01
_FASTEST_GROWTH_PER_SECOND = 2 * GIB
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

    @property
    def is_idle(self) -> bool:
        return not (self.ran_since_inspection or self.may_be_stuck)


def kernel_interval(payloads: int, age: float, stall_after: float, *, is_idle: bool) -> float:
    """The kernel enforces and wakes the manager, so these looks only feed history and stall checks."""
    crowd = payloads / (2 if is_idle else 8)
    return min(max(crowd, min(1.0, max(0.25, age / 8))), max(0.25, stall_after / 4))


def polling_interval(payloads: int, headroom: int, idle_for: float) -> float:
    """Soon enough that full-speed growth cannot cross `headroom` unseen, unless it is not running at all."""
    slowest = min(max(0.25, payloads / 100), 5.0)
    return min(slowest, max(FASTEST, headroom / _FASTEST_GROWTH_PER_SECOND, idle_for / 10))


def inspection_interval(payloads: int, stall_after: float, *, is_idle: bool, is_kernel: bool) -> float:
    """A thread must run to get stuck. A cgroup counts every microsecond of that, but /proc only whole ticks."""
    if not is_idle:
        return min(1.0, stall_after / 4) / 2
    if is_kernel:
        return min(stall_after * 0.9, 2.0 * payloads)
    return min(stall_after / 4, max(1.0, payloads / 4))


def extend_profile(profile: list[tuple[float, int]], age: float, used: int) -> None:
    """Keep a bounded curve of use over time, dropping the point that changes its shape least."""
    profile.append((round(age, 2), used))
    if len(profile) <= PROFILE_POINTS:
        return

    def area(index: int) -> float:
        (t0, u0), (t1, u1), (t2, u2) = profile[index - 1 : index + 2]
        return abs((t1 - t0) * (u2 - u0) - (t2 - t0) * (u1 - u0))

    del profile[min(range(1, len(profile) - 1), key=area)]
