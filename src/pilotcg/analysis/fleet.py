"""Sums up many pilots, from their logs, their ads in the collector, and their jobs' history."""

from __future__ import annotations

import collections
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from pilotcg.analysis import comparison, tally
from pilotcg.analysis.collector import LivePilot
from pilotcg.analysis.comparison import Comparison, Yield
from pilotcg.analysis.jobs import Job
from pilotcg.analysis.reader import Found, Record
from pilotcg.analysis.summaries import UNKNOWN, FromJournal
from pilotcg.analysis.tally import Jobs, Row, Tally
from pilotcg.analysis.traced import Traces
from pilotcg.wire.documents import Factors, PilotSummary
from pilotcg.wire.label import Label, factor_name

GROUPINGS = ("site", "owner", "factor", "entry", "day", "width")
_OF_JOBS = frozenset({"owner", "width"})
_LAST_DAY = 2**33
Names = tuple[str, ...]  # a group's, one for each part of its grouping


class Mismatch(NamedTuple):
    """An owner's requests against its peaks, over the jobs that succeeded."""

    owner: str
    payloads: int
    peak_of_request: float | None
    unused_gib_hours: float  # negative if it used more than it asked for


def is_baseline(factors: Factors) -> bool:
    return factors["observing"] or factors["overbook"] == factors["overbook_cpus"] == "1"


def is_of_jobs(by: str) -> bool:
    return not _OF_JOBS.isdisjoint(by.split(","))


def _label_of(pilot: PilotSummary) -> Label:
    began, place = pilot["started_at"], (pilot["site"], pilot["entry"])
    return Label(pilot["id"], began, None, pilot["cpus"], pilot["mode"], pilot, began, *place)


class Fleet:
    """`add` each record, and then `finish`. A grouping is some of GROUPINGS, with commas between them."""

    def __init__(self, *groupings: str) -> None:
        self.whole, self.entries_left_out, self.still_running = Tally(), 0, 0
        self.tallies = {
            by: collections.defaultdict[Names, Tally](Tally) for by in ("factor", "owner", *groupings)
        }
        self.factors: dict[str, Factors] = {}  # by name
        self.traces = Traces()
        self.live: dict[str, LivePilot] = {}
        self._results: list[tuple[dict[str, str], Yield]] = []  # each pilot's, with its names
        self._counted: set[str] = set()
        # By pilot, until it is counted:
        self._started: dict[str, Label] = {}
        self._journalled: dict[str, FromJournal] = {}
        self._jobs: dict[str, Jobs] = collections.defaultdict(Jobs)

    def add(self, record: Record) -> None:
        if isinstance(record, Job):
            self.traces.add(record)
        elif isinstance(record, Label):
            self._started[record.id] = record
        elif isinstance(record, LivePilot):  # each of its slots has an ad, and some are older than others
            known = self.live.get(id := record.summary["id"], record)
            self.live[id] = max(record, known, key=lambda each: each.summary["seconds"])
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
            self._jobs[id].of(entry["owner"], entry["cpus"]).add_entry(entry)

    def _add_summary(self, pilot: PilotSummary) -> None:
        sums, jobs = tally.of_pilot(pilot), self._jobs.pop(pilot["id"], Jobs())
        sums.over_request = sum(each.over_request for each in jobs.values())
        self._count(_label_of(pilot), pilot["seconds"], sums, jobs)
        self.entries_left_out += pilot["left_out"]

    def finish(self) -> None:
        """Counts the pilots without a packed journal, each from the best that is known of it."""
        for id, journalled in self._journalled.items():
            summary = journalled.summary()
            if label := self._started.get(id):
                summary["site"], summary["entry"] = label.site, label.entry
            self._add_summary(summary)
        for id, (summary, running_cpu_seconds, is_healthy) in self.live.items():
            if id not in self._counted:
                sums, traced = tally.of_pilot(summary), self.traces.pilots.get(id)
                sums.running_cpu_seconds, sums.pilots_unhealthy = running_cpu_seconds, int(not is_healthy)
                self._count(_label_of(summary), summary["seconds"], sums, traced.jobs if traced else Jobs())
        complete_from = self.traces.complete_from()
        for id, traced in self.traces.pilots.items():
            if id not in self._counted and traced.is_running:
                self.still_running += 1
            elif id not in self._counted:
                sums = traced.tally(complete_from)
                sums.pilots_lost |= id in self._started
                self._count(traced.label, traced.seconds, sums, traced.jobs)
        for label, seconds in list(self._lost()):
            guess = seconds * label.cpus
            self._count(
                label, seconds, Tally(pilots_lost=1, core_seconds=guess, guessed_core_seconds=guess), Jobs()
            )

    def _lost(self) -> Iterator[tuple[Label, float]]:
        """A lost pilot is taken to have lived as long as is usual at its site, and to have finished nothing."""
        usual = {
            site: statistics.median(each.ended - each.began for each in found)
            for (site,), found in self._yields("site").items()
        }
        anywhere = statistics.median(usual.values()) if usual else None
        for id, label in self._started.items():
            if id not in self._counted and id not in self.traces.pilots:
                yield label, usual.get(label.site or UNKNOWN) or anywhere or label.lifetime or 0

    def _count(self, label: Label, seconds: float, sums: Tally, jobs: Jobs) -> None:
        names = {
            "site": label.site or UNKNOWN,
            "entry": label.entry or UNKNOWN,
            "factor": factor_name(label.factors),
            "day": time.strftime("%Y-%m-%d", time.gmtime(min(max(0, label.started_at), _LAST_DAY))),
        }
        self._counted.add(label.id)
        self.factors[names["factor"]], sums.cores = label.factors, label.cpus
        self.whole.add(sums)
        self.whole.add_pilot(label.mode)
        of_jobs = [({**names, "owner": owner, "width": str(width)}, n) for (owner, width), n in jobs.items()]
        for by, groups in self.tallies.items():
            parts, touched = by.split(","), set()
            for its_names, its_sums in of_jobs if is_of_jobs(by) else [(names, sums)]:
                touched.add(key := tuple(its_names[part] for part in parts))
                groups[key].add(its_sums)
            for key in touched:
                groups[key].add_pilot(label.mode)
        if sums.core_seconds >= 1:
            began = label.started_at
            self._results.append((names, Yield(sums.work, sums.core_seconds, began, began + seconds)))

    def _yields(self, by: str) -> dict[Names, list[Yield]]:
        groups = collections.defaultdict(list)
        for names, result in () if is_of_jobs(by) else self._results:
            groups[tuple(names[part] for part in by.split(","))].append(result)
        return groups

    @property
    def period(self) -> tuple[float, float]:
        results = [result for _, result in self._results] or [Yield(0, 0)]
        began, ended = min(each.began for each in results), max(each.ended for each in results)
        return min(began, _LAST_DAY), min(ended, _LAST_DAY)

    @property
    def total(self) -> Row:
        return tally.row("all", self.whole, self.whole.work)

    def rows(self, by: str) -> dict[Names, Row]:
        """The largest first. A group of jobs has its share of the work among the jobs in the same kind of pilot."""
        parts, all_work = by.split(","), collections.defaultdict[Names, float](float)
        of_pilots = [at for at, part in enumerate(parts) if part not in _OF_JOBS and is_of_jobs(by)]
        groups = [(key, sums, tuple(key[at] for at in of_pilots)) for key, sums in self.tallies[by].items()]
        for _, sums, among in groups:
            all_work[among] += sums.work
        # Rows with the same first name stay together.
        sizes = collections.defaultdict[str, float](float)
        for key, sums, _ in groups:
            sizes[key[0]] += 0 if parts[0] == "day" else sums.core_seconds
        groups.sort(key=lambda group: (-sizes[group[0][0]], group[0]))
        return {key: tally.row(" / ".join(key), sums, all_work[among]) for key, sums, among in groups}

    def margins(self, by: str) -> dict[Names, float | None]:
        """Half the width of the 95% interval of each group's work per core-hour."""
        return {key: comparison.margin(results) for key, results in self._yields(by).items()}

    def comparison(self, only_factor: str | None = None) -> Comparison:
        sites: dict[str, tuple[list[Yield], list[Yield]]] = collections.defaultdict(lambda: ([], []))
        for (site, factor), results in self._yields("site,factor").items():
            if (is_base := is_baseline(self.factors[factor])) or only_factor in (None, factor):
                sites[site][is_base].extend(results)
        return comparison.compare(sites.values())

    def mismatches(self, most: int) -> list[Mismatch]:
        """The owners that book the most memory without using it, or take the most beyond their requests."""
        found = [
            Mismatch(
                owner,
                sums.succeeded,
                tally.ratio(sums.memory_used, sums.memory_booked),
                round((sums.memory_booked - sums.memory_used) / 1024 / 3600, 3),
            )
            for (owner,), sums in self.tallies["owner"].items()
            if sums.memory_booked
        ]
        return sorted(found, key=lambda each: -abs(each.unused_gib_hours))[:most]
