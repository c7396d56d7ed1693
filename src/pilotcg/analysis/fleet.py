"""Sums up many pilots, from their logs and from their jobs' history."""

from __future__ import annotations

import collections
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pilotcg.analysis import comparison, tally
from pilotcg.analysis.comparison import Comparison, Yield
from pilotcg.analysis.jobs import Job
from pilotcg.analysis.reader import Found, Record
from pilotcg.analysis.summaries import UNKNOWN, FromJournal
from pilotcg.analysis.tally import Row, Tally
from pilotcg.analysis.traced import Traces
from pilotcg.wire.documents import Factors, PilotSummary
from pilotcg.wire.label import Label

GROUPINGS = ("site", "owner", "factor", "entry", "day")
_LAST_DAY = 2**33


class Mismatch(NamedTuple):
    """An owner's requests against its peaks, over the jobs that succeeded."""

    owner: str
    payloads: int
    peak_of_request: float | None
    unused_gib_hours: float  # negative if it used more than it asked for


def factor_name(factors: Factors) -> str:
    named = f"memory {factors['overbook']}, cores {factors['overbook_cpus']}"
    return "observing" if factors["observing"] else named


def is_baseline(factors: Factors) -> bool:
    return factors["observing"] or factors["overbook"] == factors["overbook_cpus"] == "1"


def _label_of(pilot: PilotSummary) -> Label:
    began, entry = pilot["started_at"], pilot.get("entry", "")
    return Label(pilot["id"], began, None, pilot["cpus"], pilot["mode"], pilot, began, pilot["site"], entry)


class Fleet:
    """`add` each record, and then `finish`. Its memory grows with the pilots and the owners, not with the jobs."""

    def __init__(self) -> None:
        self.whole, self.entries_left_out, self.still_running = Tally(), 0, 0
        self.tallies: dict[str, dict[str, Tally]] = {by: collections.defaultdict(Tally) for by in GROUPINGS}
        self.factors: dict[str, Factors] = {}  # by name
        self.traces = Traces()
        self._yields: dict[str, dict[str, list[Yield]]] = {
            by: collections.defaultdict(list) for by in GROUPINGS
        }
        self._sides: dict[str, tuple[list[Yield], list[Yield]]] = collections.defaultdict(lambda: ([], []))
        self._counted: set[str] = set()
        # By pilot, until it is counted:
        self._started: dict[str, Label] = {}
        self._journalled: dict[str, FromJournal] = {}
        self._entries: dict[str, Tally] = collections.defaultdict(Tally)
        self._owners: dict[str, set[str]] = collections.defaultdict(set)

    def add(self, record: Record) -> None:
        if isinstance(record, Job):
            self.traces.add(record)
        elif isinstance(record, Label):
            self._started[record.id] = record
        else:
            self._add_found(record)

    def _add_found(self, found: Found) -> None:
        entry, pilot = found
        if entry is None:
            assert pilot
            self._journalled.pop(pilot["id"], None)
            self._add_summary(pilot)
            return
        id = (pilot or entry["pool"])["id"]
        if not pilot and id not in self._counted:
            (self._journalled.get(id) or self._journalled.setdefault(id, FromJournal(entry))).add(entry)
        if not entry["nested"]:
            self._owners[id].add(owner := entry.get("owner") or UNKNOWN)
            self.tallies["owner"][owner].add_entry(entry)
            self._entries[id].add_entry(entry)

    def _add_summary(self, pilot: PilotSummary) -> None:
        sums = tally.of_pilot(pilot, self._entries.pop(pilot["id"], Tally()))
        self._count(_label_of(pilot), pilot["seconds"], sums, self._owners.pop(pilot["id"], ()))
        self.entries_left_out += pilot["left_out"]

    def finish(self) -> None:
        """Counts the pilots without a packed journal, each from the best that is known of it."""
        for id, sums in self._journalled.items():
            summary = sums.summary()
            if label := self._started.get(id):
                summary["site"], summary["entry"] = label.site, label.entry
            self._add_summary(summary)
        if self.traces.pilots:  # history has every owner's jobs, and logs only those that came home
            self.tallies["owner"] = self.traces.owners
        for id, traced in self.traces.pilots.items():
            if id in self._counted:
                self._count_owners(traced.label, traced.owners)
            elif traced.is_running:
                self.still_running += 1
            else:
                found = traced.tally()
                found.pilots_lost |= id in self._started
                self._count(traced.label, traced.seconds, found, traced.owners)
        for label, seconds in list(self._lost()):
            guess, modes = seconds * label.cpus, collections.Counter([label.mode])
            self._count(label, seconds, Tally(1, 1, guess, guessed_core_seconds=guess, modes=modes), ())

    def _lost(self) -> Iterator[tuple[Label, float]]:
        """A lost pilot is taken to have lived as long as is usual at its site, and to have finished nothing."""
        lives = {
            site: [each.ended - each.began for each in found] for site, found in self._yields["site"].items()
        }
        usual = {site: statistics.median(found) for site, found in lives.items()}
        anywhere = statistics.median(usual.values()) if usual else None
        for id, label in self._started.items():
            if id not in self._counted and id not in self.traces.pilots:
                yield label, usual.get(label.site or UNKNOWN) or anywhere or label.lifetime or 0

    def _count(self, label: Label, seconds: float, sums: Tally, owners: Iterable[str]) -> None:
        names = {
            "site": label.site or UNKNOWN,
            "entry": label.entry or UNKNOWN,
            "factor": factor_name(label.factors),
            "day": time.strftime("%Y-%m-%d", time.gmtime(min(max(0, label.started_at), _LAST_DAY))),
        }
        self._counted.add(label.id)
        self.factors[names["factor"]] = label.factors
        self.whole.add(sums)
        self._count_owners(label, owners)
        result = Yield(sums.finished, sums.core_seconds, label.started_at, label.started_at + seconds)
        for by, name in names.items():
            self.tallies[by][name].add(sums)
            if sums.core_seconds >= 1:
                self._yields[by][name].append(result)
        if sums.core_seconds >= 1:
            self._sides[names["site"]][is_baseline(label.factors)].append(result)

    def _count_owners(self, label: Label, owners: Iterable[str]) -> None:
        for sums in (self.tallies["owner"][owner] for owner in owners):
            sums.pilots += 1
            sums.modes[label.mode] += 1

    def rows(self, by: str) -> list[Row]:
        rows = (tally.row(name, sums) for name, sums in self.tallies[by].items())
        return sorted(rows, key=lambda each: (0 if by == "day" else -each.core_hours, each.name))

    def margin(self, by: str, name: str) -> float | None:
        """Half the width of the 95% interval of that row's work per core-hour."""
        return comparison.margin(self._yields[by].get(name, ()))

    def comparison(self) -> Comparison:
        return comparison.compare(self._sides.values())

    def mismatches(self, most: int) -> list[Mismatch]:
        """The owners that book the most memory without using it, or take the most beyond their requests."""
        found = [
            Mismatch(
                owner,
                sums.succeeded,
                tally.ratio(sums.memory_used, sums.memory_booked),
                round((sums.memory_booked - sums.memory_used) / 1024 / 3600, 3),
            )
            for owner, sums in self.tallies["owner"].items()
            if sums.memory_booked
        ]
        return sorted(found, key=lambda each: -abs(each.unused_gib_hours))[:most]
