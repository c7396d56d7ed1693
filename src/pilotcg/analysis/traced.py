"""Traces pilots through the history of their jobs, which carry the labels of the pilots that they ran in."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from pilotcg.analysis.jobs import Job
from pilotcg.analysis.summaries import UNKNOWN
from pilotcg.analysis.tally import Tally
from pilotcg.wire.label import Label

# History does not say why a run was interrupted, so each counts as an eviction.
_OUTCOMES = {"waiting": "evicted", "memory_limit": "memory_limit", "removed": "signaled"}


class _Attempt(NamedTuple):
    label: Label
    seconds: float
    cpu_seconds: float
    ending: str


def _attempts(job: Job) -> Iterator[_Attempt]:
    """History has only sums for the earlier runs, so they share those by the time from each start to the next."""
    labels = job.labels
    earlier = labels[:-1] if job.is_last_run_labelled else labels
    gaps = [max(1, after.written_at - each.written_at) for each, after in zip(labels, labels[1:])]
    gaps += [max(1, job.earlier_seconds)] * (len(earlier) - len(gaps))
    for label, gap in zip(earlier, gaps):
        share = gap / sum(gaps)
        yield _Attempt(
            label, min(gap, share * job.earlier_seconds), share * job.earlier_cpu_seconds, "waiting"
        )
    if job.is_last_run_labelled:
        yield _Attempt(labels[-1], job.seconds or 0, job.cpu_seconds or 0, job.ending or "succeeded")


@attrs.define
class TracedPilot:
    label: Label
    jobs: Tally = attrs.field(factory=Tally)
    owners: set[str] = attrs.field(factory=set)
    last_heard_of: float = 0.0
    alive_at: float = 0.0  # when a job last started in it, or ended by itself
    interrupted_at: float = 0.0
    is_running: bool = False

    @property
    def seconds(self) -> float:
        return max(0, self.last_heard_of - self.label.started_at)

    @property
    def is_lost(self) -> bool:
        """A pilot is lost if the last that is known of it is an interrupted job, before its lifetime was over."""
        is_early = self.label.lifetime is None or self.seconds < self.label.lifetime
        return self.interrupted_at >= self.alive_at and is_early

    def tally(self) -> Tally:
        modes, core_seconds = collections.Counter([self.label.mode]), self.seconds * self.label.cpus
        return attrs.evolve(
            self.jobs, pilots=1, pilots_lost=self.is_lost + 0, core_seconds=core_seconds, modes=modes
        )


class Traces:
    def __init__(self) -> None:
        self.pilots: dict[str, TracedPilot] = {}
        self.owners: dict[str, Tally] = collections.defaultdict(Tally)
        self.unlabelled_jobs = 0

    def add(self, job: Job) -> None:
        self.unlabelled_jobs += not job.labels
        for attempt in _attempts(job) if job.labels else ():
            label, ending = attempt.label, attempt.ending
            pilot = self.pilots.get(label.id) or self.pilots.setdefault(label.id, TracedPilot(label))
            if ending == "running":
                pilot.is_running = True
                continue
            ended_at = label.written_at + attempt.seconds
            pilot.last_heard_of = max(pilot.last_heard_of, ended_at)
            pilot.alive_at = max(
                pilot.alive_at, label.written_at if ending in ("waiting", "removed") else ended_at
            )
            pilot.interrupted_at = max(pilot.interrupted_at, ended_at * (ending == "waiting"))
            pilot.owners.add(owner := job.owner or UNKNOWN)
            for tally in (pilot.jobs, self.owners[owner]):
                _count(tally, job, attempt)


def _count(tally: Tally, job: Job, attempt: _Attempt) -> None:
    has_succeeded, outcome = attempt.ending == "succeeded", _OUTCOMES.get(attempt.ending, "exited")
    tally.add_run(outcome, attempt.seconds * (job.cpus or 1), attempt.cpu_seconds, is_work=has_succeeded)
    if has_succeeded and not job.is_peak_stale:
        tally.add_success(attempt.seconds, job.request, job.peak)
        tally.over_request += attempt.label.factors["observing"] and (job.peak or 0) > (job.request or 2**60)
