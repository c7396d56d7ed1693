"""The one owner of the payloads. Every change passes through here, is saved, and brings the limits in line."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping

import attrs

from pilotcg.backends.base import Enclosure, Spec, Usage
from pilotcg.decide import limits
from pilotcg.decide.budget import Budget
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life, State
from pilotcg.manager import records
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Findings, Payload, Record
from pilotcg.wire.documents import Cause

Listener = Callable[[Payload], object]
_TIMELINE_ENTRIES = 24


class Payloads(Mapping[str, Payload]):
    """By id, in the order of admission."""

    def __init__(self, context: Context, budget: Budget) -> None:
        self._context = context
        self._by_id: dict[str, Payload] = {}
        self._remains: list[Enclosure] = []  # of ended payloads whose processes cannot die
        self.budget = budget
        self.booked = 0
        self.booked_cpus = 0.0
        self.paused: set[Payload] = set()
        # The brake that this rests on must be the manager's own.
        self._kill_first = context.plan["kill_first"] and context.plan["owns_payload_brakes"]
        self.on_arrival: list[Listener] = []
        self.on_departure: list[Listener] = []
        self.on_brake: list[Listener] = []
        self.on_write: list[Listener] = []

    def __getitem__(self, id: str) -> Payload:
        return self._by_id[id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    def top_level(self) -> list[Payload]:
        return [payload for payload in self._by_id.values() if payload.parent is None]

    def tenants(self) -> list[Payload]:
        """Those that a shortage may hit: the top level, where logins take the place of a job that has ended."""
        return [each for p in self.top_level() for each in (p.nested if p.findings.is_journalled else [p])]

    def running(self) -> list[Payload]:
        """At the top level, and not on their way out."""
        return [payload for payload in self.top_level() if not payload.life.is_ending]

    def add(self, record: Record) -> Payload:
        """Book a new payload, or one that an earlier manager left. Its enclosure is not touched yet."""
        origin, parent = record.origin, self._by_id.get(record.origin.parent_id or "")
        payload = Payload(
            **attrs.asdict(record, recurse=False),
            id=origin.id,
            parent=parent,
            limits=self._derive(record, parent),
        )
        payload.enclosure = self._context.backend.enclosure(
            Spec(
                payload.id,
                origin.main,
                origin.supervisor,
                parent.enclosure if parent else None,
                on_brake=lambda: self._tell(self.on_brake, payload),
                on_write=lambda: self._tell(self.on_write, payload),
                before_kill=lambda pid: self._record_limit_kill(payload, pid),
            )
        )
        self._by_id[payload.id] = payload
        if parent:
            parent.nested.append(payload)
        self._book(payload, payload.demand.request, payload.demand.cpus)
        self.save(payload)
        self._tell(self.on_arrival, payload)
        return payload

    def remove(self, payload: Payload) -> None:
        self.dispose_of(payload.enclosure)
        del self._by_id[payload.id]
        if payload.parent:
            payload.parent.nested.remove(payload)
        self._book(payload, -payload.demand.request, -payload.demand.cpus)
        self.paused.discard(payload)
        self._context.ledger.erase(payload.id)
        self._tell(self.on_departure, payload)
        self._context.changed()

    def update(
        self,
        payload: Payload,
        *,
        demand: Demand | None = None,
        life: Life | None = None,
        findings: Findings | None = None,
        event: str | None = None,
    ) -> None:
        """The change is saved before it takes effect, so that a successor knows why a payload died."""
        was = payload.life.state
        if demand:
            self._book(payload, demand.request - payload.demand.request)
        payload.demand = demand or payload.demand
        payload.life = life or payload.life
        payload.findings = findings or payload.findings
        if event:
            note(payload, event)
            self._context.announce(event, payload.demand.name)
        self.save(payload)
        try:
            if payload.life.state is State.KILLED and was is not State.KILLED:
                payload.enclosure.kill()  # before its brake comes off
        finally:
            self._apply_limits(payload)
        if demand or payload.life.state is not was:
            self._context.changed()

    def kill(self, payload: Payload, cause: Cause) -> None:
        """A payload's limit is not the fault of those inside it, unless they are all that is left."""
        theirs = "parent_ended" if cause == "own_limit" and not payload.findings.is_journalled else cause
        for member in reversed(payload.family()):
            if not member.life.is_ending:
                self.update(
                    member,
                    life=member.life.killed(
                        cause if member is payload else theirs,
                        self._context.now(),
                    ),
                )

    def set_budget(self, budget: Budget) -> None:
        lowest, self.budget = min(budget.attainable, self.budget.attainable), budget
        for payload in self._context.timers.with_pulse(self.top_level()):
            if (
                payload.limits.usable >= lowest or payload.life.state is State.DOOMED
            ):  # no others depend on it
                self._apply_limits(payload)

    def measure(self, payload: Payload, *, exact: bool = False) -> Usage:
        payload.measured.take(payload.enclosure.measure(exact=exact), self._context.now())
        return payload.measured.usage

    def save(self, payload: Payload) -> None:
        if payload.id in self._by_id:
            (self.paused.add if payload.life.state is State.PAUSED else self.paused.discard)(payload)
            self._context.ledger.save(payload.id, records.encode(payload), trim=records.TRIMMED)

    def dispose_of(self, enclosure: Enclosure) -> None:
        if not enclosure.remove():
            if not self._context.policy.observe:
                enclosure.kill()
            self._remains.append(enclosure)

    def clear_remains(self) -> None:
        remains, self._remains = self._remains, []
        for enclosure in remains:
            self.dispose_of(enclosure)

    def _derive(self, record: Record, parent: Payload | None) -> limits.Limits:
        above = parent.limits if parent else None
        return limits.derive(
            record.demand, self._context.policy, self.budget, record.life, above, kill_first=self._kill_first
        )

    def _apply_limits(self, payload: Payload) -> None:
        for member in payload.family() if payload.id in self._by_id else ():
            member.limits = self._derive(member, member.parent)
            member.enclosure.apply(member.limits)

    def _book(self, payload: Payload, more: int, more_cpus: float = 0) -> None:
        if payload.parent is None:
            self.booked_cpus = round(self.booked_cpus + more_cpus, 6)
            self.booked += more
            totals = self._context.totals
            totals["most_booked"] = max(totals["most_booked"], self.booked)

    def _record_limit_kill(self, payload: Payload, pid: int | None) -> None:
        payload.measured.note_largest(payload.enclosure.pids())
        self.measure(payload)
        if parent := payload.parent:
            self.update(
                parent, findings=attrs.evolve(parent.findings, nested_kills=parent.findings.nested_kills + 1)
            )
        if pid is None:
            self.kill(payload, "own_limit")
        else:
            findings = attrs.evolve(payload.findings, limit_kills=payload.findings.limit_kills + 1)
            self.update(payload, findings=findings, event=f"process {pid} was killed for the payload's limit")

    @staticmethod
    def _tell(listeners: list[Listener], payload: Payload) -> None:
        for listener in listeners:
            listener(payload)


def note(record: Record, text: str) -> None:
    """Add a line to its timeline."""
    record.timeline.append((round(time.time(), 3), text[:240]))
    if len(record.timeline) > _TIMELINE_ENTRIES:
        del record.timeline[_TIMELINE_ENTRIES // 2]
