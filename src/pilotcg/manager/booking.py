"""What may be booked now. With `auto`, this feeds the learner with what the payloads do."""

from __future__ import annotations

import collections

import attrs

from pilotcg.decide import budget, overbooking
from pilotcg.decide.demand import Demand
from pilotcg.manager import records
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.policy.keys import AUTO
from pilotcg.wire.documents import Report
from pilotcg.wire.report import LOST_TO_A_SHORTAGE

_LEDGER_KEY = "learnt"
_REMEMBERED_EVICTIONS = 32


class Booking:
    def __init__(self, context: Context, payloads: Payloads) -> None:
        self._context, self._payloads = context, payloads
        self.is_learning = AUTO in (context.policy.overbook, context.policy.overbook_cpus)
        saved = context.ledger.inherited.pop(_LEDGER_KEY, {})
        self._learner = records.rebuild(overbooking.Learner, saved)
        self._evicted = collections.deque[str](saved.get("evicted", ()), maxlen=_REMEMBERED_EVICTIONS)
        # By payload: its CPU time when last seen, and its rate.
        self._cpu: dict[str, tuple[float, float]] = {}
        self._observed_at, self._cpu_waited = context.now(), context.backend.cpu_seconds_waited()
        self._cpu_pressure = 0.0

    @staticmethod
    def _key(demand: Demand) -> str:
        """Outside a batch system, only its name and its request tell that a payload is back."""
        return demand.job_id or f"{demand.name} {demand.request}"

    def recognise(self, demand: Demand) -> Demand:
        return attrs.evolve(demand, is_returning=True) if self._key(demand) in self._evicted else demand

    def note_admitted(self, demand: Demand) -> None:
        if self._key(demand) in self._evicted:
            self._evicted.remove(self._key(demand))

    def note_ended(self, payload: Payload, report: Report) -> None:
        if not self.is_learning or payload.parent:
            return
        self.observe()
        seconds = payload.life.running_seconds(self._context.now())
        share = payload.demand.cpus / max(self._payloads.booked_cpus, payload.demand.cpus)
        if report["outcome"] in LOST_TO_A_SHORTAGE:
            self._learner.note_evicted(seconds, share)
            self._evicted.append(self._key(payload.demand))
        elif report["outcome"] == "exited":
            self._learner.note_finished(seconds, share)
        self._save()

    def observe(self) -> None:
        """Each second, and whenever a payload ends."""
        now = self._context.now()
        if not self.is_learning or (seconds := now - self._observed_at) < 0.05:
            return
        weight = min(1.0, seconds / max(overbooking.YOUNG * self._learner.typical_seconds, 1.0))
        before, self._cpu = self._cpu, {}
        for payload in self._payloads.running():
            total = payload.measured.usage.cpu_seconds or 0.0
            age = max(now - payload.life.started, 0.05)
            last, rate = before.get(payload.id, (total - total * seconds / age, total / age))
            # A newcomer has no past to average with.
            own_weight = min(1.0, max(weight, seconds / age))
            self._cpu[payload.id] = (total, rate + own_weight * ((total - last) / seconds - rate))
        waited, self._cpu_waited = self._cpu_waited, self._context.backend.cpu_seconds_waited()
        self._cpu_pressure += weight * ((self._cpu_waited - waited) / seconds - self._cpu_pressure)
        self._observed_at = now
        self._learner.observe(seconds, self._tenants())
        self._save()

    def _save(self) -> None:
        self._context.ledger.save(
            _LEDGER_KEY, {**attrs.asdict(self._learner), "evicted": self._evicted}, trim="evicted"
        )

    def _tenants(self) -> list[overbooking.Tenant]:
        now = self._context.now()
        return [
            overbooking.Tenant(
                p.demand.request,
                p.size,
                p.life.running_seconds(now),
                p.demand.cpus,
                self._cpu.get(p.id, (0, 0.0))[1],
                p.demand.is_returning,
            )
            for p in (self._payloads.running() if self.is_learning else ())
        ]

    def offer(self) -> overbooking.Offer:
        context, drawn = self._context, self._payloads.budget
        can_pause = (
            self.is_learning
            and context.policy.on_shortage == "pause"
            and context.backend.free_swap() > drawn.limit // 8
        )
        capacity = overbooking.Capacity(
            drawn.share, drawn.attainable, context.plan["cpus"], can_pause, self._cpu_pressure
        )
        if context.has_fixed_slots:
            return overbooking.for_fixed_slots(context.policy)
        offer = self._learner.offer(context.policy, self._tenants(), capacity)
        # A pilot that says nothing about cores decides for itself how many payloads share them.
        return offer if "pool.overbook_cpus" in context.plan["settings"] else offer._replace(cpus=None)

    def budget(self, offer: overbooking.Offer | None = None) -> budget.Budget:
        return budget.with_offer(
            attrs.evolve(self._payloads.budget, cpus=self._context.plan["cpus"]), offer or self.offer()
        )

    def _why_not(self, demand: Demand, booked: int, booked_cpus: float) -> str | None:
        context, payloads = self._context, self._payloads
        if context.is_stopping:
            return "the pilot is stopping"
        if payloads.paused:
            return "there is no room: a paused payload must go on first"
        coming_back = (
            sum(p.size - p.used for p in payloads.top_level()) if context.policy.on_shortage == "pause" else 0
        )
        return budget.why_not_now(
            self.budget(),
            context.policy.warn_at,
            budget.Load(booked, context.backend.pool_used() + coming_back, booked_cpus),
            demand.request,
            demand.cpus,
            is_returning=demand.is_returning,
        )

    def why_not_now(self, demand: Demand) -> str | None:
        if demand.is_claimed and not self._context.is_stopping:
            # A site's bound must hold whatever a pilot says about its claims.
            if self._context.plan["mode"] != "admin":
                return None
            return budget.why_past_the_most(
                self._context.policy, self._payloads.budget, self._payloads.booked, demand.request
            )
        return self._why_not(demand, self._payloads.booked, self._payloads.booked_cpus)

    def is_overfull(self) -> bool:
        """Whether more is booked than could be now, so that the next payload to end should not be replaced."""
        payloads, drawn = self._payloads, self.budget()
        has_too_many_cores = drawn.bookable_cpus and payloads.booked_cpus > max(1, drawn.bookable_cpus + 0.01)
        return bool(payloads.paused or payloads.booked > drawn.bookable_now or has_too_many_cores)

    def why_closed(self) -> str | None:
        """What would keep out even the smallest payload, whatever is booked."""
        return self._why_not(Demand(name="", request=0, cpus=0), 0, 0)
