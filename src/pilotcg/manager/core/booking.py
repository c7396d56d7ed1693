"""What may be booked now. With `auto`, this measures what `decide.overbooking` needs to know."""

from __future__ import annotations

import math

import attrs

from pilotcg.decide import budget, experience, overbooking
from pilotcg.decide.demand import Demand
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import LEARNT_KEY, Books
from pilotcg.manager.core.payload import Payload, Rates
from pilotcg.policy.keys import AUTO
from pilotcg.wire.documents import Report
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, has_succeeded

_CPU_MEMORY = 0.25  # of a payload's age
_STALE_AFTER = 1.02  # times the age at which its rates were worked out
_MOST_THREADS = 2048
_KEYS_FOR_CORES = {"pool.overbook_cpus", "pool.overbook_cpus_max"}


def _key(demand: Demand) -> str:
    """Outside a batch system, only its name and its request tell that a payload is back."""
    return demand.job_id or f"{demand.name} {demand.request}"


def take_in(books: Books, demand: Demand) -> Demand:
    """Each eviction makes one later payload count as returning, however many have the same name."""
    if _key(demand) not in books.evicted:
        return demand
    books.evicted.remove(_key(demand))
    _save(books)
    return attrs.evolve(demand, is_returning=True)


def note_ended(books: Books, payload: Payload, report: Report) -> None:
    if not books.policy.is_learning or payload.parent:
        return
    _take_stock(payload, books.now())
    tenant = _tenant(payload, books.now())
    if report["outcome"] in LOST_TO_A_SHORTAGE:
        books.learnt.note_eviction(tenant)
        books.evicted.append(_key(payload.demand))
    elif has_succeeded(report):
        waited = tenant.age * _share_spent_waiting(payload)
        cpu_rate = (report["cpu_seconds"] or 0) / max(tenant.age - waited, 0.001)
        books.learnt.note_success(
            tenant._replace(cpu_rate=cpu_rate), payload.measured.profile, _situation(books)
        )
    _save(books)


def _save(books: Books) -> None:
    books.emit(e.Save(LEARNT_KEY, {**attrs.asdict(books.learnt), "evicted": list(books.evicted)}))


def _take_stock(payload: Payload, now: float) -> None:
    """Bring its rates up to date. They are means over the last part of its age."""
    notes, age, cpu = (
        payload.notes,
        payload.life.running_seconds(now),
        payload.measured.usage.cpu_seconds or 0,
    )
    if (seconds := age - notes.rates.age) > 0:
        weight = min(1.0, seconds / (age * _CPU_MEMORY))
        cpu_rate = notes.rates.cpu_rate + weight * (
            (cpu - notes.rates.cpu_seconds) / seconds - notes.rates.cpu_rate
        )
        notes.rates = Rates(age, cpu, cpu_rate, experience.growth_at(payload.measured.profile, age))


def _tenant(payload: Payload, now: float) -> experience.Tenant:
    demand, age = payload.demand, payload.life.running_seconds(now)
    if age > payload.notes.rates.age * _STALE_AFTER + 0.05:
        _take_stock(payload, now)
    rates, peak = payload.notes.rates, max(payload.size, payload.measured.peak or 0)
    return experience.Tenant(
        demand.request,
        payload.size,
        peak,
        rates.growth,
        age,
        demand.cpus,
        rates.cpu_rate,
        demand.is_returning,
    )


def time_threads(books: Books, payload: Payload, tids: list[int]) -> None:
    """At each inspection: how long its threads have waited for a core, for each second that they ran."""
    if books.policy.overbook_cpus != AUTO:
        return
    notes, now = payload.notes, books.now()
    fading = max(0.0, 1 - (now - notes.timed_at) / max((now - payload.life.started) * _CPU_MEMORY, 2))
    notes.timed_at, notes.ran, notes.waited = now, notes.ran * fading, notes.waited * fading
    for tid, (ran, waited) in books.backend.thread_times(tids).items():
        ran_before, waited_before = notes.thread_times.pop(tid, (0, 0))
        notes.ran, notes.waited = (
            notes.ran + max(0, ran - ran_before),
            notes.waited + max(0, waited - waited_before),
        )
        notes.thread_times[tid] = ran, waited
    for ended in list(notes.thread_times)[: -max(_MOST_THREADS, 2 * len(tids))]:
        del notes.thread_times[ended]


def _share_spent_waiting(payload: Payload) -> float:
    notes = payload.notes
    waiting_cores = notes.rates.cpu_rate * notes.waited / notes.ran if notes.ran else 0
    return min(0.9, waiting_cores / payload.demand.cpus)


def slowdown(books: Books) -> float | None:
    """How many times as long payloads take, weighted by their CPU use.

    None if some are busy, and no waiting could be measured.
    """
    running = books.running()
    timed = [(p.notes.rates.cpu_rate, _share_spent_waiting(p)) for p in running if p.notes.ran]
    if busy := sum(rate for rate, _ in timed):
        return 1 / (1 - sum(rate * share for rate, share in timed) / busy)
    return None if any(p.notes.timed_at and p.notes.rates.cpu_rate > 0.01 for p in running) else 1.0


def _situation(books: Books) -> experience.Situation:
    drawn, lifetime = books.budget, books.lifetime
    age = books.totals["seconds"] + books.now() - books.metered_at
    return experience.Situation(
        allocation=drawn.share,
        limit=drawn.attainable,
        cpus=books.plan["cpus"],
        age=age,
        lifetime=lifetime,
        time_left=(lifetime or math.inf) - age - books.host.clock.lag,
        can_pause=books.policy.on_shortage == "pause" and books.backend.free_swap() > drawn.limit // 8,
        slowdown=slowdown(books),
    )


def offer(books: Books) -> overbooking.Offer:
    policy, now = books.policy, books.now()
    if books.has_fixed_slots:
        return overbooking.for_fixed_slots(policy)
    made = overbooking.fixed(policy)
    if policy.is_learning:
        tenants = [_tenant(payload, now) for payload in books.running()]
        made = overbooking.offer(policy, books.learnt, tenants, _situation(books))
    # A pilot that says nothing about cores decides for itself how many payloads share them.
    return made if "pool.overbook_cpus" in books.plan["settings"] else made._replace(cpus=None)


def bookable(books: Books) -> budget.Budget:
    """The budget, with the present factors."""
    return budget.with_offer(books.budget, offer(books), books.plan["cpus"])


def why_not(books: Books, demand: Demand, booked: int, booked_cpus: float) -> str | None:
    if books.is_stopping:
        return "the pilot is stopping"
    if books.paused():
        return "there is no room: a paused payload must go on first"
    coming_back = sum(payload.measured.usage.swapped for payload in books.top_level())
    load = budget.Load(booked, books.backend.pool_used() + coming_back, booked_cpus)
    if (
        booked
        and demand.expected_use
        and load.used + demand.expected_use >= books.budget.limit * books.policy.warn_at
    ):
        return "there is no room: it would only be evicted again"
    drawn, below, is_back = bookable(books), books.policy.warn_at, _key(demand) in books.evicted
    return budget.why_not_now(drawn, below, load, demand.request, demand.cpus, is_returning=is_back)


def _why_past_the_sites_cores(books: Books, demand: Demand) -> str | None:
    """The pilots in one slot share its cores as they do its memory."""
    settings, policy, plan = books.plan["settings"], books.policy, books.plan
    if not (plan["slot_cpus"] and books.booked_cpus and settings.keys() & _KEYS_FOR_CORES):
        return None
    factor = policy.most_overbook_cpus if "pool.overbook_cpus" in settings else policy.overbook_cpus_max
    share = plan["claim"] / (plan["claim"] + sum(neighbour.claim for neighbour in books.around.neighbours))
    most = min(plan["cpus"], plan["slot_cpus"] * share) * factor
    if books.booked_cpus + demand.cpus <= most + 0.01:
        return None
    return f"there is no room for {demand.cpus:g} more cores: the site lets this pilot book {most:g}"


def why_not_now(books: Books, demand: Demand) -> str | None:
    if not demand.is_claimed or books.is_stopping:
        reason = why_not(books, demand, books.booked, books.booked_cpus)
    elif books.plan["mode"] == "admin":  # a site's bound must hold whatever a pilot says about its claims
        reason = budget.why_past_the_most(books.policy, books.budget, books.booked, demand.request)
    else:
        return None
    return reason or _why_past_the_sites_cores(books, demand)


def is_overfull(books: Books, drawn: budget.Budget) -> bool:
    """Whether more is booked than could be now, so that the next payload to end should not be replaced."""
    has_too_many_cores = drawn.bookable_cpus and books.booked_cpus > max(1, drawn.bookable_cpus + 0.01)
    return bool(books.paused() or books.booked > drawn.bookable_now or has_too_many_cores)
