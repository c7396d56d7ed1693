"""Traces pilots through the history of their jobs, which carry the labels of the pilots that they ran in."""

from __future__ import annotations

import array
import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from pilotcg.analysis.jobs import Job
from pilotcg.analysis.tally import Jobs, Tally
from pilotcg.wire import sums
from pilotcg.wire.label import Label

_INTERRUPTED = "interrupted"  # by something other than pilotcg, such as the site or the pilot's end
_OUTCOMES = {"succeeded": "exited", "failed": "exited", "removed": "signaled"}
_FULL_LIFE = 0.9  # glideinWMS ends a glidein up to a tenth early
_LONGEST_FIRST_WAIT = 1800  # a glidein that gets no job gives up sooner
_NOTABLE_SHARE_OF_JOBS = 0.1


class _Attempt(NamedTuple):
    label: Label
    seconds: float
    cpu_seconds: float
    ending: str


def _runs(job: Job) -> Iterator[_Attempt]:
    """History has only sums for the earlier runs, so they share those by the time from each start to the next."""
    labels = job.labels
    earlier = labels[:-1] if job.is_last_run_labelled else labels
    gaps = [max(1, after.written_at - each.written_at) for each, after in zip(labels, labels[1:])]
    gaps += [max(1, job.earlier_seconds)] * (len(earlier) - len(gaps))
    for label, gap in zip(earlier, gaps):
        share = gap / sum(gaps)
        yield _Attempt(
            label, min(gap, share * job.earlier_seconds), share * job.earlier_cpu_seconds, _INTERRUPTED
        )
    if job.is_last_run_labelled:
        ending = _INTERRUPTED if job.ending == "waiting" else job.ending or "succeeded"
        yield _Attempt(labels[-1], job.seconds or 0, job.cpu_seconds or 0, ending)


def _attempts(job: Job) -> list[_Attempt]:
    """The runs that started, each with pilotcg's outcome if it was pilotcg that ended it."""
    runs = [run._replace(ending=job.lost_runs.get(run.label.written_at, run.ending)) for run in _runs(job)]
    unexplained = [at for at, run in enumerate(runs) if run.ending == _INTERRUPTED]
    never_started = sorted(unexplained, key=lambda at: runs[at].seconds)[: job.false_starts]
    enforced = (
        at for at in unexplained if at not in never_started and not runs[at].label.factors["observing"]
    )
    for at, outcome in zip(enforced, job.counted_losses):
        runs[at] = runs[at]._replace(ending=outcome)
    return [run for at, run in enumerate(runs) if at not in never_started]


@attrs.define
class TracedPilot:
    label: Label
    jobs: Jobs = attrs.field(factory=Jobs)
    last_heard_of: float = 0.0
    alive_at: float = 0.0  # when a job last started in it, or ended while it lived
    interrupted_at: float = 0.0
    is_running: bool = False
    # Start, end, cores, and so on
    _bookings: array.array[float] = attrs.field(factory=lambda: array.array("d"))

    @property
    def seconds(self) -> float:
        return max(0, self.last_heard_of - self.label.started_at)

    @property
    def is_lost(self) -> bool:
        """A pilot is lost if the last that is known of it is an interrupted job, well before its lifetime was over."""
        is_early = self.label.lifetime is None or self.seconds < _FULL_LIFE * self.label.lifetime
        return self.interrupted_at >= self.alive_at and is_early

    def lacks_jobs_before(self, time: float) -> bool:
        return self.label.started_at + _LONGEST_FIRST_WAIT < min(self._bookings[::3], default=0) <= time

    def add(self, job: Job, attempt: _Attempt) -> None:
        label, seconds, cpu_seconds, ending = attempt
        ended_at, cpus = label.written_at + seconds, job.cpus or 1
        self.last_heard_of = max(self.last_heard_of, ended_at)
        self.alive_at = max(
            self.alive_at, label.written_at if ending in (_INTERRUPTED, "removed") else ended_at
        )
        if ending == _INTERRUPTED:
            self.interrupted_at = max(self.interrupted_at, ended_at)
        self._bookings.extend((label.written_at, ended_at, cpus))
        tally = self.jobs.of(job.owner, cpus)
        tally.add_booking(seconds * cpus)
        sums.add_run(tally.ended, _OUTCOMES.get(ending, ending), cpu_seconds, is_work=ending == "succeeded")
        if ending in ("succeeded", "failed"):
            sums.add_wait(tally.ended, seconds, job.cpu_wait_seconds)
        if ending == "succeeded" and not job.is_peak_stale:
            tally.add_success(seconds, job.request, job.peak)
            tally.over_request += label.factors["observing"] and (job.peak or 0) > (job.limit or math.inf)

    def tally(self, complete_from: float) -> Tally:
        """Before `complete_from` some jobs are missing. The others get their share of the pilot, as full as it was later."""
        found, seconds = self.jobs.whole(), self.seconds
        if self.label.started_at < complete_from:
            bookings = zip(*[iter(self._bookings)] * 3)
            later = sum(max(0, end - max(start, complete_from)) * cpus for start, end, cpus in bookings)
            fullness = later / (self.last_heard_of - complete_from) if later else self.label.cpus
            seconds = min(seconds, found.booked_core_seconds / (fullness or 1))
        return attrs.evolve(found, pilots_lost=int(self.is_lost), core_seconds=seconds * self.label.cpus)


class Traces:
    def __init__(self) -> None:
        self.pilots: dict[str, TracedPilot] = {}
        self.unlabelled_jobs = 0
        self._jobs_by_schedd = collections.Counter[str]()
        self._first_ends: dict[str, float] = {}  # by schedd

    def add(self, job: Job) -> None:
        self.unlabelled_jobs += not job.labels
        for attempt in _attempts(job) if job.labels else ():
            id = attempt.label.id
            pilot = self.pilots.get(id) or self.pilots.setdefault(id, TracedPilot(attempt.label))
            if attempt.ending == "running":
                pilot.is_running = True
            else:
                pilot.add(job, attempt)
            if attempt.ending in ("succeeded", "failed"):
                ended_at = attempt.label.written_at + attempt.seconds
                self._jobs_by_schedd[job.schedd] += 1
                self._first_ends[job.schedd] = min(ended_at, self._first_ends.get(job.schedd, ended_at))

    def complete_from(self) -> float:
        """When the history begins, if `-limit` or rotation has cut it off in the middle of pilots' lives. Otherwise 0."""
        notable = _NOTABLE_SHARE_OF_JOBS * max(self._jobs_by_schedd.values(), default=0)
        begins = max(
            (at for name, at in self._first_ends.items() if self._jobs_by_schedd[name] >= notable), default=0
        )
        return begins if any(pilot.lacks_jobs_before(begins) for pilot in self.pilots.values()) else 0
