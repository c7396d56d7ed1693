"""All that the scheduler is told: what a payload asks for, and what was measured at one moment."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from pilotcg.decide import tuning
from pilotcg.decide.budget import Budget


class Ask(NamedTuple):
    request: int
    cpus: float
    kind: str
    priority: int = 0
    needs_guarantee: bool = False  # it says so, or it was evicted before
    expected_use: int = 0  # it waits until this much fits beside what the pool uses
    name: str = ""  # by which it is known if it comes back


class Use(NamedTuple):
    """A running payload."""

    age: float = 0.0  # less the time for which it waited for a core, or was paused
    peak: float = 0.0
    growth: float = 0.0  # of its peak, in bytes a second
    busy: float = 0.0  # the cores that it has lately wanted
    speed: float = 1.0  # lately, where 1 is as fast as with all of those
    waited: float = 0.0

    @property
    def is_climbing(self) -> bool:
        """The ratio here is 1 for a payload that has grown evenly since its start, and 0 for one that has settled."""
        return self.growth * self.age > 0.4 * self.peak


@attrs.frozen(eq=False, slots=False)
class Snapshot:
    budget: Budget
    cpus: float
    used: int = 0
    age: float = 0.0
    lifetime: float | None = None
    measure: Callable[[], Mapping[str, Use]] = dict  # by id. Fixed factors never ask for it.
    has_cpu_classes: bool = False  # extra payloads can be kept to the cores that the others leave idle
    can_time_waits: bool = True
    has_paused: bool = False
    retires_at: float | None = None  # the age from which the pilot takes no more payloads, and drains

    @functools.cached_property
    def uses(self) -> Mapping[str, Use]:
        return self.measure()

    @property
    def life(self) -> float:
        return self.lifetime or tuning.USUAL_LIFETIME

    @property
    def time_left(self) -> float:
        return (self.lifetime or math.inf) - self.age
