"""A payload, as the manager knows it. Only `changes` changes one."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from pilotcg.backends.base import GroupReader, Usage
from pilotcg.decide import sampling, stalls
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life
from pilotcg.decide.limits import Limits
from pilotcg.decide.victims import Candidate
from pilotcg.linux.proc import Process
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Outcome, ProcessUse, Signalled, StallKind

TREND_POINTS = 16
_MOST_UNDELIVERED = 16


@attrs.frozen
class Origin:
    """The processes that a launch came with."""

    main: Process
    supervisor: Process
    parent_id: str | None = None
    is_login: bool = False  # it joined its parent from outside, and may outlive it
    has_other_children: bool = False  # its supervisor may adopt orphans that are not the payload's

    @property
    def is_in_place(self) -> bool:
        """Whether it has no supervisor, because the process that asked became the payload."""
        return self.main == self.supervisor

    @property
    def id(self) -> str:
        return f"{self.main.pid}-{self.main.start}"


@attrs.frozen(kw_only=True)
class ReportFacts:
    """What has been noticed about it, for its report."""

    pool_ooms_seen: int = 0  # the pool's count of OOMs that are known not to have hit it
    limit_kills: int = 0  # of single processes, by a backend that stands in for the OOM killer
    killed_pid: int | None = None  # the last of those, which takes a moment to die
    nested_kills: int = 0
    clock_lag: float = 0.0  # the time that the manager's clock had left out when the payload started
    is_stalled: bool = False
    stall_kind: StallKind | None = None  # of its last stall
    stall_detail: str = ""
    is_only_slow: bool = False  # that stall is no reason to end it
    tampered: Sequence[str] = ()
    signalled: Sequence[Signalled] = ()
    leftover_processes: int = 0
    was_terminated: bool = False
    is_out_of_reach: bool = False  # it passed its limit as another user, whom the manager may not signal
    listeners: Sequence[int] = ()  # the pids that have called `payload.on_warning`
    is_journalled: bool = False  # its job has ended, and it stays only to hold a login's limit and booking
    would_have: Outcome | None = None
    reaped_cpu: float = 0.0  # as its supervisor counted, which misses no short-lived process


@attrs.define(eq=False, kw_only=True)
class Measurements:
    """Its memory and CPU over time. The fields that `__init__` takes survive a manager."""

    peak: int | None = None
    most_reclaimable: int = 0
    most_with_mapped: int = 0  # its highest use together with the files that it had mapped
    cpu_wait: float | None = None  # how much longer it has taken for want of a core
    reread: int = 0  # bytes of files that it read again because of its own limit
    files_size: int = 0  # of the files that it used meanwhile
    largest: list[ProcessUse] = attrs.field(factory=list)
    profile: list[tuple[float, int]] = attrs.field(factory=list)
    usage: Usage = attrs.field(init=False, factory=Usage)
    changed_at: float = attrs.field(init=False, default=0.0)
    trend: deque[int] = attrs.field(init=False, factory=lambda: deque(maxlen=TREND_POINTS))
    _marks: list[tuple[float, int]] = attrs.field(init=False, factory=list)  # its use, about a second apart

    @property
    def growth(self) -> int:
        """What it has gained in the last second or two."""
        return max(0, self.usage.used - self._marks[0][1]) if self._marks else 0

    def take(self, usage: Usage, now: float) -> None:
        if not self._marks or now >= self._marks[-1][0] + 1:
            recent = [mark for mark in self._marks[-1:] if now < mark[0] + 3]
            self._marks = [*(recent or [(now, self.usage.used or usage.used)]), (now, usage.used)]
        if usage != self.usage:
            self.changed_at = now
            self.peak = max(self.peak or 0, usage.used) or None
            self.most_with_mapped = max(self.most_with_mapped, usage.used + usage.mapped)
            self.most_reclaimable = max(self.most_reclaimable, usage.reclaimable)
        self.usage = usage

    def extend_profile(self, age: float) -> None:
        """Add a point to its curve of use. A flat stretch keeps both of its ends."""
        size = self.usage.size
        if len(self.profile) > 1 and self.profile[-1][1] == self.profile[-2][1] == size:
            self.profile.pop()
        if size or not self.profile:  # nothing at all is seen only once it has ended
            sampling.extend_profile(self.profile, age, size)


@attrs.define(eq=False, kw_only=True)
class Record:
    """All that a successor needs to take a payload over."""

    origin: Origin
    demand: Demand
    life: Life
    facts: ReportFacts = attrs.field(factory=ReportFacts)
    measured: Measurements = attrs.field(factory=Measurements)
    timeline: list[tuple[float, str]] = attrs.field(factory=list)


class CpuUse(NamedTuple):
    """Sums over the last part of its life. They fade together, so that their ratios describe one and the same time."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0  # of all its processes, also those too short-lived to be seen
    ran: float = 0.0  # the threads that were seen
    waited: float = 0.0  # the same threads, for a core

    def plus(self, more: CpuUse, fading: float) -> CpuUse:
        return CpuUse(*(old * fading + new for old, new in zip(self, more)))


@attrs.define(eq=False)
class TransientState:
    """Work in progress on a payload, which a successor starts afresh."""

    inspected_at: float = 0.0
    history: stalls.History = attrs.field(factory=stalls.History)
    threads_to_go: list[int] = attrs.field(factory=list)
    growth: float = 0.0  # of its peak, as of `age_at_growth`
    age_at_growth: float = 0.0
    age_when_timed: float = 0.0  # the next three are as of then
    thread_times: dict[int, tuple[float, float]] = attrs.field(factory=dict)
    cpu_seconds: float = 0.0
    lately: CpuUse = attrs.field(factory=CpuUse)
    pending_signals: set[tuple[int, int]] = attrs.field(factory=set)  # pids and numbers, in a pause
    # How much of each it was seen to use, while it reread them.
    files: dict[str, int] = attrs.field(factory=dict)
    side_task: tuple[GroupReader, Limits] | None = None
    is_clearing_out: bool = False
    gone_since: float | None = None  # for one in place, whose exit status is yet to come
    salvaged: list[str] | None = None  # None while its supervisor wants only a draft of the report


@attrs.define(eq=False, kw_only=True)
class Payload(Record):
    id: str
    parent: Payload | None
    nested: list[Payload] = attrs.field(factory=list)
    limits: Limits  # as last derived
    group: GroupReader
    supervisor: Caller | None = None
    undelivered: deque[m.Event] = attrs.field(factory=lambda: deque(maxlen=_MOST_UNDELIVERED))
    transient: TransientState = attrs.field(factory=TransientState)

    @property
    def used(self) -> int:
        return self.measured.usage.used

    @property
    def size(self) -> int:
        """Its use, with what a pause moved to swap."""
        return self.measured.usage.size

    @property
    def candidate(self) -> Candidate:
        demand, started, usage = self.demand, self.life.started, self.measured.usage
        growth = min(self.measured.growth, max(0, self.limits.usable - self.used))
        lasting = usage.used + usage.unowned if self.facts.is_out_of_reach else usage.lasting
        figures = demand.priority, demand.request, usage.used, started, lasting, growth, usage.unowned
        return Candidate(self.id, *figures, is_extra=self.lineage()[-1].demand.is_extra)

    @property
    def logins(self) -> list[Payload]:
        return [child for child in self.nested if child.origin.is_login and not child.life.is_ending]

    def family(self) -> list[Payload]:
        return [self, *(member for child in self.nested for member in child.family())]

    def lineage(self) -> list[Payload]:
        """This payload, and the payloads that it runs inside, the outermost last."""
        return [self, *(self.parent.lineage() if self.parent else ())]
