"""The sums over a group of pilots or jobs, and the row of figures that they come to."""

from __future__ import annotations

import collections
from typing import NamedTuple

import attrs

from pilotcg.base.units import MIB
from pilotcg.wire.documents import Entry, PilotSummary
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, has_succeeded, is_work


def ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole > 0 else None


@attrs.define
class Tally:
    """For an owner, the cores are those that its jobs booked, and the memory used is their peaks."""

    pilots: int = 0
    pilots_lost: int = 0
    core_seconds: float = 0.0
    guessed_core_seconds: float = 0.0  # of lost pilots, of whose jobs nothing is known
    watched_core_seconds: float = 0.0  # of the pilots whose idle time is known
    idle_core_seconds: float = 0.0
    booked_core_seconds: float = 0.0
    cpu_seconds: float = 0.0
    finished: float = 0.0
    lost: float = 0.0  # to evictions, or with a pilot
    lost_at_limit: float = 0.0
    succeeded: int = 0
    over_request: int = 0  # the observed jobs that enforcement would have killed
    memory_booked: float = 0.0
    memory_used: float = 0.0
    outcomes: collections.Counter[str] = attrs.field(factory=collections.Counter)
    modes: collections.Counter[str] = attrs.field(factory=collections.Counter)

    def add(self, other: Tally) -> None:
        for field in attrs.fields(Tally):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    def add_run(self, outcome: str, core_seconds: float, cpu_seconds: float, *, is_work: bool) -> None:
        self.outcomes[outcome] += 1
        self.core_seconds += core_seconds
        self.booked_core_seconds += core_seconds
        self.cpu_seconds += cpu_seconds
        if is_work:
            self.finished += cpu_seconds
        elif outcome in LOST_TO_A_SHORTAGE:
            self.lost += cpu_seconds
        elif outcome == "memory_limit":
            self.lost_at_limit += cpu_seconds

    def add_success(self, seconds: float, request: float | None, peak: float | None) -> None:
        if peak and request:
            self.succeeded += 1
            self.memory_booked += seconds * request / MIB
            self.memory_used += seconds * peak / MIB

    def add_entry(self, entry: Entry) -> None:
        report, memory, wall = (
            entry["report"],
            entry["report"]["memory"],
            entry["report"]["wall_seconds"] or 0,
        )
        self.add_run(
            report["outcome"], wall * entry["cpus"], report["cpu_seconds"] or 0, is_work=is_work(report)
        )
        self.over_request += report.get("would_have") == "memory_limit"
        if has_succeeded(report):
            self.add_success(wall, memory.get("job_request") or memory["request"], memory["peak"])


def of_pilot(pilot: PilotSummary, entries: Tally) -> Tally:
    """Summaries that release 0.2.0 wrote count failed jobs as work, which their entries put right."""
    core_seconds = pilot["seconds"] * pilot["cpus"]
    most_finished = max(0, pilot["cpu_seconds"] - (entries.cpu_seconds - entries.finished))
    return Tally(
        pilots=1,
        core_seconds=core_seconds,
        watched_core_seconds=core_seconds,
        idle_core_seconds=pilot["idle_seconds"] * pilot["cpus"],
        booked_core_seconds=pilot["booked_core_seconds"],
        cpu_seconds=pilot["cpu_seconds"],
        finished=min(pilot["cpu_seconds_finished"], most_finished),
        lost=pilot["cpu_seconds_lost"],
        lost_at_limit=entries.lost_at_limit,
        over_request=entries.over_request,
        memory_booked=pilot["booked_mib_seconds"],
        memory_used=pilot["used_mib_seconds"],
        outcomes=collections.Counter(pilot["outcomes"]),
        modes=collections.Counter([pilot["mode"]]),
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
    cores_booked: float | None
    idle: float | None
    memory_used_of_booked: float | None
    work_lost: float | None
    outcomes: dict[str, int]
    modes: dict[str, int]


def row(name: str, tally: Tally) -> Row:
    return Row(
        name,
        tally.pilots,
        tally.pilots_lost,
        sum(tally.outcomes.values()),
        tally.outcomes["refused"],
        tally.over_request,
        round(tally.core_seconds / 3600, 3),
        ratio(tally.finished, tally.core_seconds),
        ratio(tally.booked_core_seconds, tally.core_seconds - tally.guessed_core_seconds),
        ratio(tally.idle_core_seconds, tally.watched_core_seconds),
        ratio(tally.memory_used, tally.memory_booked),
        ratio(tally.lost + tally.lost_at_limit, tally.cpu_seconds),
        dict(tally.outcomes.most_common()),
        dict(tally.modes.most_common()),
    )
