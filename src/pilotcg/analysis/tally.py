"""The sums over a group of pilots or jobs, and the row of figures that they come to."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import attrs

from pilotcg.analysis.summaries import UNKNOWN
from pilotcg.base.units import MIB
from pilotcg.wire import sums
from pilotcg.wire.documents import Ended, Entry, PilotSummary
from pilotcg.wire.report import has_succeeded


def ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole > 0 else None


@attrs.define
class Tally:
    """For a group of jobs, the cores are those that they booked, and the memory used is their peaks."""

    pilots: int = 0
    pilots_lost: int = 0
    pilots_unhealthy: int = 0
    cores: float = 0.0
    core_seconds: float = 0.0
    guessed_core_seconds: float = 0.0  # of lost pilots, of whose jobs nothing is known
    watched_core_seconds: float = 0.0  # of the pilots whose idle time is known
    idle_core_seconds: float = 0.0
    booked_core_seconds: float = 0.0
    running_cpu_seconds: float = 0.0  # of the jobs that have not ended yet
    succeeded: int = 0
    over_request: int = 0  # the observed jobs that enforcement would have killed
    memory_booked: float = 0.0
    memory_used: float = 0.0
    modes: dict[str, int] = attrs.field(factory=dict)
    ended: Ended = attrs.field(factory=sums.nothing)

    @property
    def work(self) -> float:
        return self.ended["cpu_seconds_finished"] + self.running_cpu_seconds

    def add(self, other: Tally) -> None:
        """Pilots are counted by `add_pilot` alone."""
        for name in _FIGURES:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        sums.add(self.ended, other.ended)

    def add_pilot(self, mode: str) -> None:
        self.pilots += 1
        self.modes[mode] = self.modes.get(mode, 0) + 1

    def add_booking(self, core_seconds: float) -> None:
        self.core_seconds += core_seconds
        self.booked_core_seconds += core_seconds

    def add_success(self, seconds: float, request: float | None, peak: float | None) -> None:
        if peak and request:
            self.succeeded += 1
            self.memory_booked += seconds * request / MIB
            self.memory_used += seconds * peak / MIB

    def add_entry(self, entry: Entry) -> None:
        report, wall = entry["report"], entry["report"]["wall_seconds"] or 0
        self.add_booking(wall * entry["cpus"])
        sums.add_report(self.ended, report, is_nested=False)
        self.over_request += report["would_have"] == "memory_limit"
        if has_succeeded(report):
            memory = report["memory"]
            self.add_success(wall, memory["job_request"] or memory["request"], memory["peak"])


_FIGURES = [name for name in attrs.fields_dict(Tally) if name not in ("pilots", "modes", "ended")]


class Jobs(dict[tuple[str, int], Tally]):
    """One pilot's jobs, by owner and width."""

    def of(self, owner: str | None, cpus: float) -> Tally:
        return self.get(key := (owner or UNKNOWN, math.ceil(cpus))) or self.setdefault(key, Tally())

    def whole(self) -> Tally:
        found = Tally()
        for each in self.values():
            found.add(each)
        return found


def of_pilot(pilot: PilotSummary) -> Tally:
    core_seconds = pilot["seconds"] * pilot["cpus"]
    return Tally(
        core_seconds=core_seconds,
        watched_core_seconds=core_seconds,
        idle_core_seconds=pilot["idle_seconds"] * pilot["cpus"],
        booked_core_seconds=pilot["booked_core_seconds"],
        memory_booked=pilot["booked_mib_seconds"],
        memory_used=pilot["used_mib_seconds"],
        ended=pilot,
    )


class Row(NamedTuple):
    name: str
    pilots: int
    pilots_lost: int
    payloads: int
    refusals: int
    over_request: int
    core_hours: float
    work_per_core_hour: float | None
    share_of_work: float | None
    cores_booked: float | None
    idle: float | None
    memory_used_of_booked: float | None
    work_lost: float | None
    slowdown: float | None
    outcomes: dict[str, int]
    modes: dict[str, int]


def row(name: str, tally: Tally, all_work: float) -> Row:
    ended, outcomes = tally.ended, collections.Counter(tally.ended["outcomes"])
    lost = ended["cpu_seconds_lost"] + ended["cpu_seconds_lost_at_limit"]
    return Row(
        name,
        tally.pilots,
        tally.pilots_lost,
        sum(outcomes.values()),
        outcomes["refused"],
        tally.over_request,
        round(tally.core_seconds / 3600, 3),
        ratio(tally.work, tally.core_seconds),
        ratio(tally.work, all_work),
        ratio(tally.booked_core_seconds, tally.core_seconds - tally.guessed_core_seconds),
        ratio(tally.idle_core_seconds, tally.watched_core_seconds),
        ratio(tally.memory_used, tally.memory_booked),
        ratio(lost, ended["cpu_seconds"] + tally.running_cpu_seconds),
        sums.slowdown(ended),
        dict(outcomes.most_common()),
        dict(collections.Counter(tally.modes).most_common()),
    )
