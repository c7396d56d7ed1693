"""Takes the snapshot that the scheduler decides on, and times how long payloads wait for a core."""

from __future__ import annotations

from pilotcg.decide import kinds
from pilotcg.decide.snapshot import Snapshot, Use
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload, Rates

_CPU_MEMORY = 0.25  # of a payload's age
_STALE_AFTER = 1.02  # times the age at which its rates were worked out
_MOST_THREADS = 2048


def pilots_age(books: Books) -> float:
    return books.totals["seconds"] + books.now() - books.metered_at + books.host.clock.lag


def snapshot(books: Books) -> Snapshot:
    backend, running = books.backend, [books.payloads[id] for id in books.scheduler.asks]
    coming_back = sum(payload.measured.usage.swapped for payload in running)
    return Snapshot(
        budget=books.budget,
        cpus=books.plan["cpus"],
        used=backend.pool_used() + coming_back,
        age=pilots_age(books),
        lifetime=books.lifetime,
        measure=lambda: {payload.id: _use_of(payload, books.now()) for payload in running},
        has_cpu_classes=backend.has_cpu_weights() and not books.written_policy.observe,
        can_time_waits=not any(
            p.notes.timed_at and not p.notes.ran and (p.measured.usage.cpu_seconds or 0) > 0.1
            for p in running
        ),
        has_paused=bool(books.paused()),
    )


def _use_of(payload: Payload, now: float) -> Use:
    age, waited = payload.life.running_seconds(now), payload.measured.cpu_wait or 0
    if age > payload.notes.rates.age * _STALE_AFTER + 0.05:
        _update_rates(payload, age)
    rates, speed = payload.notes.rates, 1 - _share_spent_waiting(payload)
    peak = max(payload.size, payload.measured.peak or 0)
    return Use(max(0, age - waited), peak, rates.growth, rates.cpu_rate / speed, speed, waited)


def _update_rates(payload: Payload, age: float) -> None:
    """They are means over the last part of its age."""
    before, cpu = payload.notes.rates, payload.measured.usage.cpu_seconds or 0
    if (seconds := age - before.age) > 0:
        weight = min(1.0, seconds / (age * _CPU_MEMORY))
        rate = before.cpu_rate + weight * ((cpu - before.cpu_seconds) / seconds - before.cpu_rate)
        payload.notes.rates = Rates(age, cpu, rate, kinds.growth_at(payload.measured.profile, age))


def _share_spent_waiting(payload: Payload) -> float:
    """One that gets all the cores that it asked for is not waiting, however many threads it has."""
    notes, cpus = payload.notes, payload.demand.cpus
    waiting_cores = notes.rates.cpu_rate * notes.waited / notes.ran if notes.ran else 0
    return max(0, min(0.99, waiting_cores / cpus, 1 - notes.rates.cpu_rate / cpus))


def time_threads(books: Books, payload: Payload, tids: list[int]) -> None:
    """At each inspection: how long its threads have waited for a core, for each second that they ran."""
    if not (books.policy.is_learning or books.policy.overbook_cpus):
        return
    notes, now, ran_since, waited_since = payload.notes, books.now(), 0.0, 0.0
    for tid, (ran, waited) in books.backend.thread_times(tids).items():
        ran_before, waited_before = notes.thread_times.pop(tid, (0, 0))
        ran_since, waited_since = (
            ran_since + max(0, ran - ran_before),
            waited_since + max(0, waited - waited_before),
        )
        notes.thread_times[tid] = ran, waited
    for ended in list(notes.thread_times)[: -max(_MOST_THREADS, 2 * len(tids))]:
        del notes.thread_times[ended]
    seconds, cpus = now - (notes.timed_at or payload.life.started), payload.demand.cpus
    # What its threads waited under an earlier manager has been counted.
    measured = payload.measured
    if (ran_since or waited_since) and (notes.timed_at or measured.cpu_wait is None):
        # The kernel counts a wait only once it is over, so one may be longer than the time since the last look.
        at_most = payload.life.running_seconds(now) - (measured.usage.cpu_seconds or 0) / cpus
        measured.cpu_wait = max(0, min((measured.cpu_wait or 0) + waited_since / cpus, at_most))
    fading = max(0.0, 1 - seconds / max((now - payload.life.started) * _CPU_MEMORY, 2))
    notes.timed_at, notes.ran, notes.waited = (
        now,
        notes.ran * fading + ran_since,
        notes.waited * fading + waited_since,
    )
