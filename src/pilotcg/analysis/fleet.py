"""Sums up many pilots, and compares the overbooked ones with the others."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from pilotcg.analysis.reader import Found
from pilotcg.analysis.summaries import UNKNOWN, FromJournal
from pilotcg.base.units import MIB
from pilotcg.wire.documents import Entry, PilotSummary
from pilotcg.wire.report import LOST_TO_A_SHORTAGE

FEWEST_PILOTS = 10  # of each kind
FEWEST_AT_A_SITE = 3
_SAME_PERIOD_SECONDS = 6 * 3600


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole > 0 else None


@attrs.define
class Tally:
    """For an owner, the cores are those that its jobs booked, and the memory used is their peaks."""

    pilots: int = 0
    core_seconds: float = 0.0
    idle_core_seconds: float = 0.0
    booked_core_seconds: float = 0.0
    cpu_seconds: float = 0.0
    finished: float = 0.0
    lost: float = 0.0
    memory_booked: float = 0.0
    memory_used: float = 0.0
    outcomes: collections.Counter[str] = attrs.field(factory=collections.Counter)
    modes: collections.Counter[str] = attrs.field(factory=collections.Counter)

    def add_pilot(self, pilot: PilotSummary) -> None:
        self.pilots += 1
        self.core_seconds += pilot["seconds"] * pilot["cpus"]
        self.idle_core_seconds += pilot["idle_seconds"] * pilot["cpus"]
        self.booked_core_seconds += pilot["booked_core_seconds"]
        self.cpu_seconds += pilot["cpu_seconds"]
        self.finished += pilot["cpu_seconds_finished"]
        self.lost += pilot["cpu_seconds_lost"]
        self.memory_booked += pilot["booked_mib_seconds"]
        self.memory_used += pilot["used_mib_seconds"]
        self.outcomes.update(pilot["outcomes"])
        self.modes[pilot["mode"]] += 1

    def add_job(self, entry: Entry) -> None:
        report = entry["report"]
        outcome, cpu, wall = report["outcome"], report["cpu_seconds"] or 0, report["wall_seconds"] or 0
        self.outcomes[outcome] += 1
        self.core_seconds += wall * entry["cpus"]
        self.booked_core_seconds = self.core_seconds
        self.cpu_seconds += cpu
        if outcome in LOST_TO_A_SHORTAGE:
            self.lost += cpu
        elif outcome == "exited":
            self.finished += cpu
            if peak := report["memory"]["peak"]:
                request = report["memory"].get("job_request") or report["memory"]["request"] or 0
                self.memory_booked += wall * request / MIB
                self.memory_used += wall * peak / MIB


class Row(NamedTuple):
    name: str
    pilots: int
    payloads: int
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
        sum(tally.outcomes.values()),
        round(tally.core_seconds / 3600, 3),
        _ratio(tally.finished, tally.core_seconds),
        _ratio(tally.booked_core_seconds, tally.core_seconds),
        _ratio(tally.idle_core_seconds, tally.core_seconds),
        _ratio(tally.memory_used, tally.memory_booked),
        _ratio(tally.lost, tally.cpu_seconds),
        dict(tally.outcomes.most_common()),
        dict(tally.modes.most_common()),
    )


class Mismatch(NamedTuple):
    """An owner's requests against its peaks, over the jobs that exited."""

    owner: str
    payloads: int
    peak_of_request: float | None
    unused_gib_hours: float  # negative if it used more than it asked for


class Yield(NamedTuple):
    work: float
    core_seconds: float
    began: float = 0.0
    ended: float = 0.0


class Comparison(NamedTuple):
    """The gain in work per allocated core-hour, with its 95% interval. None with too little data."""

    overbooked_pilots: int
    baseline_pilots: int
    gain: float | None = None
    low: float | None = None
    high: float | None = None


def _rate(pilots: Sequence[Yield]) -> tuple[float, float]:
    """Work over core time, and that ratio's variance, with each pilot as one sample."""
    whole = sum(pilot.core_seconds for pilot in pilots)
    rate = sum(pilot.work for pilot in pilots) / whole
    spread = sum((pilot.work - rate * pilot.core_seconds) ** 2 for pilot in pilots)
    return rate, spread / whole**2 * len(pilots) / (len(pilots) - 1)


def _half_width(variances: Sequence[tuple[float, int]]) -> float:
    """Of a sum's 95% interval, by Student's t with Welch's degrees of freedom."""
    if not (whole := sum(variance for variance, _ in variances)):
        return 0.0
    per_freedom = sum((variance / whole) ** 2 / (count - 1) for variance, count in variances)
    return (1.96 + 2.3 * per_freedom + 4.7 * per_freedom**2) * math.sqrt(whole)


def _beside(pilots: Sequence[Yield], others: Sequence[Yield]) -> list[Yield]:
    """Those that ran in the others' period."""
    first = min((other.began for other in others), default=math.inf) - _SAME_PERIOD_SECONDS
    last = max((other.ended for other in others), default=-math.inf) + _SAME_PERIOD_SECONDS
    return [pilot for pilot in pilots if pilot.ended >= first and pilot.began <= last]


def compare(sites: Iterable[tuple[Sequence[Yield], Sequence[Yield]]]) -> Comparison:
    """Each site against its own baseline of the same days, so that a faster site or week is no gain."""
    together = ((_beside(ours, baseline), _beside(baseline, ours)) for ours, baseline in sites)
    shared = [site for site in together if min(map(len, site)) >= FEWEST_AT_A_SITE]
    counts = [sum(len(site[side]) for site in shared) for side in (0, 1)]
    work = [0.0, 0.0]
    variances: list[tuple[int, float, int]] = []  # each with its side and its number of pilots
    for site in shared:
        weight = sum(pilot.core_seconds for pilots in site for pilot in pilots)
        for side, (rate, variance) in enumerate(map(_rate, site)):
            work[side] += weight * rate
            variances.append((side, weight**2 * variance, len(site[side])))
    if min(counts) < FEWEST_PILOTS or min(work) < 1:
        return Comparison(counts[0], counts[1])
    margin = math.exp(min(_half_width([(v / work[side] ** 2, pilots) for side, v, pilots in variances]), 10))
    ratio = work[0] / work[1]
    gain, low, high = (round(each - 1, 4) for each in (ratio, ratio / margin, ratio * margin))
    return Comparison(counts[0], counts[1], gain, low, high)


def factor_name(pilot: PilotSummary) -> str:
    factors = f"memory {pilot['overbook']}, cores {pilot['overbook_cpus']}"
    return "observing" if pilot["observing"] else factors


class Fleet:
    """Its memory grows with the pilots and the owners, not with the payloads."""

    def __init__(self) -> None:
        self.whole, self.entries_left_out = Tally(), 0
        self.tallies: dict[str, dict[str, Tally]] = {
            by: collections.defaultdict(Tally) for by in ("site", "factor", "owner")
        }
        self._yields: dict[str, tuple[list[Yield], list[Yield]]] = collections.defaultdict(lambda: ([], []))

    def add_all(self, found: Iterable[Found]) -> None:
        owners: dict[str, set[str]] = collections.defaultdict(set)  # by pilot, until that is added
        packed_ids: set[str] = set()
        journalled: dict[str, FromJournal] = {}  # the pilots of which there are only plain journals
        for entry, pilot in found:
            if entry is None:
                assert pilot
                self._add_pilot(pilot, owners.pop(pilot["id"], set()))
                packed_ids.add(pilot["id"])
                continue
            id = (pilot or entry["pool"])["id"]
            if not pilot and id not in packed_ids:
                (journalled.get(id) or journalled.setdefault(id, FromJournal(entry))).add(entry)
            if not entry["nested"]:
                owners[id].add(owner := entry.get("owner") or UNKNOWN)
                self.tallies["owner"][owner].add_job(entry)
        for id, sums in journalled.items():
            self._add_pilot(sums.summary(), owners[id])

    def _add_pilot(self, pilot: PilotSummary, owners: set[str]) -> None:
        site, factor = self.tallies["site"][pilot["site"]], self.tallies["factor"][factor_name(pilot)]
        for tally in (self.whole, site, factor):
            tally.add_pilot(pilot)
        if (core_seconds := pilot["seconds"] * pilot["cpus"]) >= 1:
            began = pilot["started_at"]
            is_baseline = pilot["observing"] or pilot["overbook"] == pilot["overbook_cpus"] == "1"
            self._yields[pilot["site"]][is_baseline].append(
                Yield(pilot["cpu_seconds_finished"], core_seconds, began, began + pilot["seconds"])
            )
        self.entries_left_out += pilot["left_out"]
        for tally in (self.tallies["owner"][owner] for owner in owners):
            tally.pilots += 1
            tally.modes[pilot["mode"]] += 1

    def rows(self, by: str) -> list[Row]:
        rows = (row(name, tally) for name, tally in self.tallies[by].items())
        return sorted(rows, key=lambda each: (-each.core_hours, each.name))

    def comparison(self) -> Comparison:
        return compare(self._yields.values())

    def mismatches(self, most: int) -> list[Mismatch]:
        """Those that tie up the most memory in vain, or take the most beyond their requests."""
        found = [
            Mismatch(
                owner,
                tally.outcomes["exited"],
                _ratio(tally.memory_used, tally.memory_booked),
                round((tally.memory_booked - tally.memory_used) / 1024 / 3600, 3),
            )
            for owner, tally in self.tallies["owner"].items()
            if tally.memory_booked
        ]
        return sorted(found, key=lambda each: -abs(each.unused_gib_hours))[:most]
