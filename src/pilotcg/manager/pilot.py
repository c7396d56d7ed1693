"""The state that the manager's parts share."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable

import attrs

from pilotcg.backends.base import Backend, Enclosure, Spec
from pilotcg.config import Policy
from pilotcg.journal import Journal
from pilotcg.manager.ledger import Ledger
from pilotcg.manager.payload import Payload
from pilotcg.plan import Plan
from pilotcg.policy import budget
from pilotcg.protocol import Message
from pilotcg.serving.loop import Loop, log
from pilotcg.text import printable

_TOTALS_KEY = "totals"


@attrs.define
class Totals:
    """Counts over the pilot's whole life, which survive a manager."""

    started_at: float = attrs.field(factory=time.time)
    managers: int = 0
    outcomes: dict[str, int] = attrs.field(factory=dict)
    warnings: int = 0
    cpu_seconds: float = 0.0
    cpu_seconds_lost: float = 0.0
    most_used: int = 0
    most_booked: int = 0
    is_stopping: bool = False
    sent_back: list[Message] = attrs.field(factory=list)


class Pilot:
    def __init__(self, loop: Loop, plan: Plan, policy: Policy, backend: Backend, ledger: Ledger) -> None:
        self.loop, self.plan, self.policy, self.backend, self.ledger = loop, plan, policy, backend, ledger
        self.journal = Journal(plan.home)
        self.totals = Totals(**ledger.inherited.pop(_TOTALS_KEY, {}))
        self.payloads: dict[str, Payload] = {}
        self.booked = 0
        self.waiting = 0
        self.remains: list[Enclosure] = []  # of ended payloads whose processes cannot die
        self.holds: list[Message] = []
        self.events: collections.deque[Message] = collections.deque(maxlen=32)
        self.notices: list[str] = []
        self.on_change: list[Callable[[], object]] = []
        self.budget = self.draw_up_budget(backend.survey())

    def draw_up_budget(self, around: budget.Surroundings) -> budget.Budget:
        plan, supervisors = self.plan, len(self.payloads) + self.waiting
        return budget.draw_up(
            self.policy, plan.allocation, plan.claim, around, supervisors, private=plan.is_private
        )

    def top_level(self) -> list[Payload]:
        return [payload for payload in self.payloads.values() if payload.parent is None]

    def limit_of(self, payload: Payload) -> int:
        """What it can have at most: its own limit, or else the pool's."""
        return payload.limit or self.budget.limit or 1

    def enrol(self, payload: Payload) -> None:
        payload.parent = self.payloads.get(payload.parent_id or "")
        above = payload.parent.enclosure if payload.parent else None
        spec = Spec(payload.id, payload.limit, payload.weight, payload.main, payload.supervisor, above)
        payload.enclosure = self.backend.enclosure(spec)
        self.payloads[payload.id] = payload
        if payload.parent:
            payload.parent.nested.append(payload)
        else:
            self.booked += payload.request
            self.totals.most_booked = max(self.totals.most_booked, self.booked)

    def discharge(self, payload: Payload) -> None:
        del self.payloads[payload.id]
        if payload.parent:
            payload.parent.nested.remove(payload)
        else:
            self.booked -= payload.request
        self.ledger.erase(payload.id)
        self.changed()

    def dispose_of(self, enclosure: Enclosure) -> None:
        if not enclosure.remove():
            enclosure.kill()
            self.remains.append(enclosure)

    def save(self, payload: Payload) -> None:
        if payload.id in self.payloads:
            self.ledger.save(payload.id, payload.as_record(), trim="timeline")

    def save_totals(self) -> None:
        self.ledger.save(_TOTALS_KEY, attrs.asdict(self.totals), trim="sent_back")

    def changed(self) -> None:
        for callback in self.on_change:
            callback()

    def announce(self, text: str, payload: Payload | None = None) -> None:
        """An event that operators see in `status`, in the log, and in the payload's timeline."""
        self.events.append({"time": time.time(), "name": payload.name if payload else None, "text": text})
        log.info("%s", printable(f"{payload.name}: {text}" if payload else text))
        if payload:
            payload.note(text)
            self.save(payload)
        self.changed()

    def notice(self, text: str) -> None:
        """A lasting limitation, said once."""
        if text not in self.notices:
            self.notices.append(text)
            self.announce(text)
