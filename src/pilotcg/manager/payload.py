"""A payload, as the manager knows it."""

from __future__ import annotations

import collections
import time

import attrs

from pilotcg.backends.base import Enclosure, Usage
from pilotcg.linux.proc import Process
from pilotcg.policy import stalls
from pilotcg.policy.victims import Candidate
from pilotcg.policy.warnings import Phase
from pilotcg.protocol import Message
from pilotcg.serving.loop import Alarm
from pilotcg.serving.server import Client

TREND_POINTS = 16
_TIMELINE_ENTRIES = 24


@attrs.define(eq=False, kw_only=True)
class Record:
    """The part that survives a manager. Times are on the monotonic clock, which processes share."""

    id: str
    name: str
    request: int
    cpus: float
    priority: int
    supervisor_identity: tuple[int, int]
    main_identity: tuple[int, int]
    warn_signal: int | None = None
    wants_hook: bool = False
    job_id: str | None = None
    slot_name: str | None = None
    parent_id: str | None = None
    limit: int | None = None
    weight: int = 100
    nice: int | None = None
    started: float = attrs.field(factory=time.monotonic)
    peak: int | None = None
    most_cache: int = 0
    largest: list[Message] = attrs.field(factory=list)
    pool_ooms_seen: int = 0
    sampled_kills: int = 0  # in polling mode, where the manager stands in for the OOM killer
    nested_kills: int = 0
    warnings: int = 0
    warned_at: float | None = None
    warned_of: str | None = None
    phase_name: str = Phase.ARMED.value
    is_frozen: bool = False
    stall_kind: str | None = None
    stall_detail: str = ""
    tampered: list[str] = attrs.field(factory=list)
    intent: str | None = None
    killed_at: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    reaped_cpu: float = 0.0  # as the supervisor counted it, for when there is no cgroup to ask
    timeline: list[tuple[float, str]] = attrs.field(factory=list)


@attrs.define(eq=False, kw_only=True)
class Payload(Record):
    enclosure: Enclosure = attrs.field(init=False)
    next_look: Alarm = attrs.field(init=False)
    parent: Payload | None = None
    nested: list[Payload] = attrs.field(factory=list)
    client: Client | None = None
    undelivered: Message | None = None
    aide: Enclosure | None = None
    usage: Usage = attrs.field(factory=Usage)
    changed_at: float = attrs.field(factory=time.monotonic)
    inspected_at: float = 0.0
    trend: collections.deque[int] = attrs.field(factory=lambda: collections.deque(maxlen=TREND_POINTS))
    profile: list[tuple[float, int]] = attrs.field(factory=list)
    history: stalls.History = attrs.field(factory=stalls.History)
    is_stalled: bool = False
    score: int | None = None
    last_sampled_kill: int | None = None
    is_being_cleared: bool = False

    def as_record(self) -> Message:
        return {field.name: getattr(self, field.name) for field in attrs.fields(Record)}

    @property
    def supervisor(self) -> Process:
        return Process(*self.supervisor_identity)

    @property
    def main(self) -> Process:
        return Process(*self.main_identity)

    @property
    def phase(self) -> Phase:
        return Phase(self.phase_name)

    @property
    def wants_warning(self) -> bool:
        return self.warn_signal is not None or self.wants_hook

    @property
    def is_ending(self) -> bool:
        return self.killed_at is not None or self.ended is not None

    @property
    def is_doomed(self) -> bool:
        """Chosen for eviction, and having its grace."""
        return self.intent is not None and not self.is_ending

    @property
    def state(self) -> str:
        if self.is_stalled:
            return "stalled"
        return "warned" if self.is_doomed or self.phase is not Phase.ARMED else "running"

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.id, self.priority, self.request, self.usage.used, self.started)

    def family(self) -> list[Payload]:
        return [self, *(member for child in self.nested for member in child.family())]

    def note(self, text: str) -> None:
        self.timeline.append((round(time.time(), 3), text[:240]))
        if len(self.timeline) > _TIMELINE_ENTRIES:
            del self.timeline[_TIMELINE_ENTRIES // 2]

    def notify(self, event: Message) -> None:
        """Tell its supervisor, now or when that has reconnected."""
        if self.client and self.client.is_open:
            self.client.send(event)
        else:
            self.undelivered = event

    def measure(self) -> Usage:
        usage = self.enclosure.measure()
        if usage != self.usage:
            self.usage, self.changed_at = usage, time.monotonic()
            self.peak = max(self.peak or 0, usage.used) or None
            self.most_cache = max(self.most_cache, usage.cache)
        return usage
