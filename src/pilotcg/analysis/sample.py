"""Picks the runs to replay from journals and job history, and notes what it left out or had to assume."""

from __future__ import annotations

import array
import collections
import math
import random
import statistics
from collections.abc import Callable
from typing import NamedTuple

import attrs

from pilotcg.analysis.collector import LivePilot
from pilotcg.analysis.jobs import Job
from pilotcg.analysis.reader import Found, Record
from pilotcg.analysis.replayed_pilot import Slot
from pilotcg.analysis.runs import Run
from pilotcg.analysis.summaries import UNKNOWN
from pilotcg.base.text import label
from pilotcg.wire.documents import Entry
from pilotcg.wire.report import has_succeeded

MOST_RUNS = 6000
MOST_HEADROOM = 2.0  # a job that needs more should ask for more
A_DAY = 24 * 3600.0
LEFT_OUT = {
    "failed": "failed by themselves",
    "interrupted": "did not run to their own end",
    "not_in_a_slot": "did not run in one slot of one worker node",
    "gpu": "need a GPU, and GPUs are not overbooked",
    "unreadable": "have a record that cannot be read",
    "no_request": "have no memory request that is a number",
    "no_peak": "have no peak memory",
    "no_duration": "have no duration for their last run",
    "too_large": "are too large for this pilot",
    "too_long": "last longer than this pilot lives",
}
MISSING_FIELDS = ("no_request", "no_peak", "no_duration", "no_cpu_time", "no_cpus", "no_ending", "unreadable")
ASSUMED = {
    "shape": "reach 95% of their peak in the first tenth of their life, since history has only peaks",
    "stale_peak": "use their whole request, since they ended too soon for their peak to be sampled",
    "no_cpu_time": "keep their cores busy, since they have no CPU time",
    "no_cpus": "ask for one core, since they have no number of cores",
    "no_ending": "succeeded, since they have no exit status",
}


def as_run(entry: Entry) -> Run | str:
    """A run to replay, or the reason for leaving it out. An evicted payload is left out, since its rerun stands for it."""
    report, request = entry["report"], entry["report"]["memory"]["request"] or 0
    outcome, peak = report["outcome"], report["memory"]["peak"] or 0
    seconds = (
        (report["wall_seconds"] or 0) - (report["paused_seconds"] or 0) - (report["cpu_wait_seconds"] or 0)
    )
    is_over = report["would_have"] == "memory_limit"
    if entry["nested"]:
        return "not_in_a_slot"
    if report["terminated"] or outcome not in ("exited", "signaled", "memory_limit"):
        return "interrupted"
    if not (has_succeeded(report) or is_over or outcome == "memory_limit"):
        return "interrupted" if report["cause"] else "failed"
    if seconds <= 0 or request <= 0:
        return "no_request" if request <= 0 else "no_duration"
    points = sorted(dict(entry["profile"]).items()) or [(0.0, peak)]
    if is_over:  # a profile may have lost its highest point
        highest = max(range(len(points)), key=lambda index: points[index][1])
        points[highest] = points[highest][0], max(points[highest][1], peak, request + 1)
    return Run(
        request=request,
        priority=entry["priority"],
        seconds=seconds,
        cpu_seconds=max(0, report["cpu_seconds"] or 0),
        times=array.array("d", (age for age, _ in points)),
        uses=array.array("d", (max(0, used) for _, used in points)),
        succeeded=has_succeeded(report),
        cpus=entry["cpus"] if entry["cpus"] > 0 else 1.0,
        is_killed=outcome == "memory_limit",
        owner=label(entry["owner"]),
        kind_name=label(report["kind"]),
    )


def _has_series(job: Job) -> bool:
    return bool(job.profile) and not job.is_peak_stale


def run_of_job(job: Job) -> Run | str:
    if job.ending == "unreadable":
        return "unreadable"
    if not job.fits_a_pilot:
        return "not_in_a_slot"
    if job.has_gpus:
        return "gpu"
    is_over = (job.peak or 0) > (job.limit or math.inf)
    if job.ending in ("waiting", "running") or (job.ending == "removed" and not is_over):
        return "interrupted"
    if job.ending == "failed" and not is_over:
        return "failed"
    if not job.limit:
        return "no_request"
    if not job.seconds:
        return "no_duration"
    if job.peak is None or not (job.peak or job.is_peak_stale):
        return "no_peak"
    cpus = job.cpus or 1
    peak = max(job.peak, job.request or 0) if job.is_peak_stale else job.peak
    seconds = max(job.seconds / 100, job.seconds - (job.cpu_wait_seconds or 0))
    shape = ((0, 0), (job.seconds / 10, 0.95 * peak), (job.seconds, peak))
    profile = job.profile if _has_series(job) else shape
    return Run(
        request=math.ceil(job.limit),
        priority=0,
        seconds=seconds,
        cpu_seconds=seconds * cpus if job.cpu_seconds is None else job.cpu_seconds,
        times=[age * seconds / job.seconds for age, _ in profile],
        uses=[used for _, used in profile],
        succeeded=job.ending in ("succeeded", None),
        cpus=cpus,
        is_killed=job.ending == "memory_limit",
        owner=label(job.owner),
        kind_name=label(job.kind_name),
    )


@attrs.define
class Overruns:
    """Jobs that use more than they request."""

    payloads: int = 0
    cpu_seconds: float = 0.0
    # Of those that succeeded, since nobody knows what the others would have needed:
    headroom: float | None = None  # that saves them all
    modest_headroom: float = 1.0  # that saves those which need no more than MOST_HEADROOM

    def add(self, run: Run) -> None:
        self.payloads += 1
        self.cpu_seconds += run.cpu_seconds
        if run.succeeded:
            needed = (math.floor(max(run.uses) / run.request * 20) + 1) / 20
            self.headroom = max(self.headroom or 1, needed)
            self.modest_headroom = max(self.modest_headroom, needed if needed <= MOST_HEADROOM else 1)


class Size(NamedTuple):
    """The size of a pilot, as far as it is known."""

    allocation: int | None = None
    cpus: float | None = None
    lifetime: float | None = None

    def why_not(self, run: Run) -> str | None:
        if run.request > (self.allocation or math.inf) or run.cpus > math.ceil(self.cpus or run.cpus):
            return "too_large"
        return "too_long" if run.seconds > (self.lifetime or math.inf) else None


class Sample:
    """Counts cover all the jobs. The runs are an even sample, so that its memory does not grow with them."""

    def __init__(self, given: Size) -> None:
        self.jobs = self.measured = 0
        self.cpu_seconds = self._disk_seconds = self._disks_core_seconds = 0.0
        self.left_out, self.assumed = collections.Counter[str](), collections.Counter[str]()
        self.overruns = Overruns()
        self.overruns_by_owner: dict[str, Overruns] = collections.defaultdict(Overruns)
        self.history_command: str | None = None  # if any history was read
        self._given, self._seen, self._polled = given, 0, 0
        self._kept: list[tuple[int, Run]] = []
        self._random: Callable[[], float] = random.Random(0).random
        self._pools: collections.Counter[tuple[int, float, int, float]] = collections.Counter()
        self._advertised = collections.Counter[tuple[int, float]]()
        self._lifetimes: dict[str, float] = {}

    @property
    def disk_per_core(self) -> float | None:
        """What the jobs request, as far as it is known."""
        return self._disk_seconds / self._disks_core_seconds if self._disks_core_seconds else None

    def add(self, record: Record) -> None:
        if isinstance(record, Job):
            self.history_command = record.command
            if self._take(run_of_job(record), record.owner):
                self.assumed["shape"] += not _has_series(record)
                core_seconds = (record.seconds or 0) * (record.cpus or 1) if record.disk else 0
                self._disk_seconds += (record.seconds or 0) * (record.disk or 0)
                self._disks_core_seconds += core_seconds
                self.assumed["stale_peak"] += record.is_peak_stale
                self.assumed["no_cpu_time"] += record.cpu_seconds is None
                self.assumed["no_cpus"] += record.cpus is None
                self.assumed["no_ending"] += record.ending is None
        elif isinstance(record, LivePilot) and record.summary["allocation"] and record.summary["cpus"]:
            self._advertised[record.summary["allocation"], record.summary["cpus"]] += 1
        elif isinstance(record, Found) and record.entry:
            pool = record.entry["pool"]
            if min(pool["allocation"], pool["limit"], pool["cpus"]) > 0:
                self._pools[pool["allocation"], pool["cpus"], pool["limit"], pool["admit_below"]] += 1
                self._polled += record.entry["report"]["mode"] == "polling"
            # Where a pilot was told no lifetime, its log says how long it lived.
            if (lifetime := pool["lifetime"] or (record.pilot["seconds"] if record.pilot else 0)) > 0:
                self._lifetimes[(record.pilot or pool)["id"]] = lifetime
            self._take(as_run(record.entry), record.entry["owner"])

    def _take(self, run: Run | str, owner: str | None) -> bool:
        self.jobs += 1
        if isinstance(run, str):
            self.left_out[run] += 1
            return False
        self.measured += 1
        self.cpu_seconds += run.cpu_seconds
        if run.is_killed or max(run.uses) > run.request:
            self.overruns.add(run)
            self.overruns_by_owner[owner or UNKNOWN].add(run)
        if reason := self._given.why_not(run):
            self.left_out[reason] += 1
            return False
        if len(self._kept) < MOST_RUNS:
            self._kept.append((self._seen, run))
        elif (place := int(self._random() * (self._seen + 1))) < MOST_RUNS:
            self._kept[place] = self._seen, run
        self._seen += 1
        return True

    def own_slot(self) -> Slot | None:
        """The commonest kind of pilot in the journals, or else in the collector."""
        if not (pools := self._pools):
            return next((Slot.of(*size, A_DAY) for size, _ in self._advertised.most_common(1)), None)
        shapes: collections.Counter[tuple[int, float]] = collections.Counter()
        for (allocation, cpus, _, _), count in pools.items():
            shapes[allocation, cpus] += count
        allocation, cpus = shapes.most_common(1)[0][0]
        alike = [key for key in pools if key[:2] == (allocation, cpus)]
        limit = statistics.median_low(key[2] for key in alike for _ in range(min(pools[key], MOST_RUNS)))
        lifetime = statistics.median(self._lifetimes.values() or [A_DAY])
        polls = 2 * self._polled > sum(pools.values())
        return Slot(allocation, limit, cpus, alike[-1][3], lifetime, has_cpu_classes=not polls)

    def slot(self) -> Slot | None:
        """The slot to replay in. What the user did not give is taken from the journals."""
        given, own = self._given, self.own_slot()
        if own and given.allocation in (None, own.allocation):
            return attrs.evolve(own, cpus=given.cpus or own.cpus, lifetime=given.lifetime or own.lifetime)
        if not (given.allocation and (cpus := given.cpus or (own.cpus if own else None))):
            return None
        return Slot.of(given.allocation, cpus, given.lifetime or (own.lifetime if own else A_DAY))

    def runs_for(self, slot: Slot) -> tuple[list[Run], collections.Counter[str]]:
        """The runs in their order, and the counts of all the jobs that are left out."""
        size, runs = Size(slot.allocation, slot.cpus, slot.lifetime), [run for _, run in sorted(self._kept)]
        unfit = collections.Counter(filter(None, map(size.why_not, runs)))
        estimated = collections.Counter(
            {why: count * self._seen // len(runs) for why, count in unfit.items()}
        )
        return [run for run in runs if not size.why_not(run)], self.left_out + estimated
