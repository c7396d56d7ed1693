"""What may be booked now. With `auto`, this feeds the learner with what the payloads do."""

from __future__ import annotations

import attrs

from pilotcg.decide import budget, overbooking
from pilotcg.decide.demand import Demand
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import LEARNT_KEY, Books
from pilotcg.manager.core.payload import Payload
from pilotcg.wire.documents import Report
from pilotcg.wire.report import LOST_TO_A_SHORTAGE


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
    learn(books)
    seconds = payload.life.running_seconds(books.now())
    share = payload.demand.cpus / books.booked_cpus
    if report["outcome"] in LOST_TO_A_SHORTAGE:
        books.learner.note_evicted(seconds, share)
        books.evicted.append(_key(payload.demand))
    elif report["outcome"] == "exited":
        books.learner.note_finished(seconds, share)
    _save(books)


def learn(books: Books) -> None:
    """Each second, and whenever a payload ends."""
    now = books.now()
    if not books.policy.is_learning or (seconds := now - books.learnt_at) < 0.05:
        return
    weight = min(1.0, seconds / max(overbooking.YOUNG * books.learner.typical_seconds, 1.0))
    for payload in books.running():
        notes, total = payload.notes, payload.measured.usage.cpu_seconds or 0.0
        age = max(now - payload.life.started, 0.05)
        last, rate = notes.cpu or (total - total * seconds / age, total / age)
        own_weight = min(1.0, max(weight, seconds / age))  # a newcomer has no past to average with
        notes.cpu = total, rate + own_weight * ((total - last) / seconds - rate)
    waited, books.cpu_waited = books.cpu_waited, books.backend.cpu_seconds_waited()
    books.cpu_pressure += weight * ((books.cpu_waited - waited) / seconds - books.cpu_pressure)
    books.learnt_at = now
    books.learner.observe(seconds, _tenants(books))
    _save(books)


def _save(books: Books) -> None:
    books.emit(e.Save(LEARNT_KEY, {**attrs.asdict(books.learner), "evicted": list(books.evicted)}))


def _tenants(books: Books) -> list[overbooking.Tenant]:
    now = books.now()
    return [
        overbooking.Tenant(
            p.demand.request,
            p.size,
            p.life.running_seconds(now),
            p.demand.cpus,
            p.notes.cpu[1] if p.notes.cpu else 0.0,
            p.demand.is_returning,
        )
        for p in (books.running() if books.policy.is_learning else ())
    ]


def offer(books: Books) -> overbooking.Offer:
    policy, drawn = books.policy, books.budget
    if books.has_fixed_slots:
        return overbooking.for_fixed_slots(policy)
    may_pause = policy.is_learning and policy.on_shortage == "pause"
    can_pause = may_pause and books.backend.free_swap() > drawn.limit // 8
    cpus, pressure = books.plan["cpus"], books.cpu_pressure
    capacity = overbooking.Capacity(drawn.share, drawn.attainable, cpus, can_pause, pressure)
    made = books.learner.offer(policy, _tenants(books), capacity)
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
    drawn, below, is_back = bookable(books), books.policy.warn_at, _key(demand) in books.evicted
    return budget.why_not_now(drawn, below, load, demand.request, demand.cpus, is_returning=is_back)


def why_not_now(books: Books, demand: Demand) -> str | None:
    if not demand.is_claimed or books.is_stopping:
        return why_not(books, demand, books.booked, books.booked_cpus)
    if books.plan["mode"] == "admin":  # a site's bound must hold whatever a pilot says about its claims
        return budget.why_past_the_most(books.policy, books.budget, books.booked, demand.request)
    return None


def is_overfull(books: Books) -> bool:
    """Whether more is booked than could be now, so that the next payload to end should not be replaced."""
    drawn = bookable(books)
    has_too_many_cores = drawn.bookable_cpus and books.booked_cpus > max(1, drawn.bookable_cpus + 0.01)
    return bool(books.paused() or books.booked > drawn.bookable_now or has_too_many_cores)
