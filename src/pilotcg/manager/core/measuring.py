"""Takes the snapshot that the scheduler decides on, and times how long payloads wait for a core."""

from __future__ import annotations

from pilotcg.decide import kinds
from pilotcg.decide.snapshot import Snapshot, Use
from pilotcg.manager.core.payload import Payload, Rates
from pilotcg.manager.core.state import ManagerState

_CPU_MEMORY = 0.25  # of a payload's age
_STALE_AFTER = 1.02  # times the age at which its rates were worked out
_MOST_THREADS = 2048


def pilots_age(state: ManagerState) -> float:
    return state.totals["seconds"] + state.now() - state.metered_at + state.host.clock.lag


def snapshot(state: ManagerState) -> Snapshot:
    backend, running = state.backend, [state.payloads[id] for id in state.scheduler.asks]
    coming_back = sum(payload.measured.usage.swapped for payload in running)
    return Snapshot(
        budget=state.budget,
        cpus=state.plan["cpus"],
        used=backend.pool_used() + coming_back,
        age=pilots_age(state),
        lifetime=state.lifetime,
        retires_at=state.retires_at,
        measure=lambda: {payload.id: _use_of(payload, state.now()) for payload in running},
        has_cpu_classes=backend.has_cpu_weights() and not state.written_policy.observe,
        can_time_waits=not any(
            p.transient.timed_at and not p.transient.ran and (p.measured.usage.cpu_seconds or 0) > 0.1
            for p in running
        ),
        has_paused=bool(state.paused()),
    )


def _use_of(payload: Payload, now: float) -> Use:
    age, waited = payload.life.running_seconds(now), payload.measured.cpu_wait or 0
    if age > payload.transient.rates.age * _STALE_AFTER + 0.05:
        _update_rates(payload, age)
    rates, speed = payload.transient.rates, 1 - _share_spent_waiting(payload)
    peak = max(payload.size, payload.measured.peak or 0)
    return Use(max(0, age - waited), peak, rates.growth, rates.cpu_rate / speed, speed, waited)


def _update_rates(payload: Payload, age: float) -> None:
    """They are means over the last part of its age."""
    transient = payload.transient
    before, cpu = transient.rates, payload.measured.usage.cpu_seconds or 0
    if (seconds := age - before.age) > 0:
        weight = min(1.0, seconds / (age * _CPU_MEMORY))
        rate = before.cpu_rate + weight * ((cpu - before.cpu_seconds) / seconds - before.cpu_rate)
        transient.rates = Rates(age, cpu, rate, kinds.growth_at(payload.measured.profile, age))


def _share_spent_waiting(payload: Payload) -> float:
    """One that gets all the cores that it asked for is not waiting, however many threads it has."""
    transient, cpus = payload.transient, payload.demand.cpus
    waiting_cores = transient.rates.cpu_rate * transient.waited / transient.ran if transient.ran else 0
    return max(0, min(0.99, waiting_cores / cpus, 1 - transient.rates.cpu_rate / cpus))


def time_threads(state: ManagerState, payload: Payload, tids: list[int]) -> None:
    """At each inspection: how long its threads have waited for a core, for each second that they ran."""
    if not (state.policy.is_learning or state.policy.overbook_cpus):
        return
    transient, now, ran_since, waited_since = payload.transient, state.now(), 0.0, 0.0
    for tid, (ran, waited) in state.backend.thread_times(tids).items():
        ran_before, waited_before = transient.thread_times.pop(tid, (0, 0))
        ran_since, waited_since = (
            ran_since + max(0, ran - ran_before),
            waited_since + max(0, waited - waited_before),
        )
        transient.thread_times[tid] = ran, waited
    for ended in list(transient.thread_times)[: -max(_MOST_THREADS, 2 * len(tids))]:
        del transient.thread_times[ended]
    seconds, cpus = now - (transient.timed_at or payload.life.started), payload.demand.cpus
    # What its threads waited under an earlier manager has been counted.
    measured = payload.measured
    if (ran_since or waited_since) and (transient.timed_at or measured.cpu_wait is None):
        # The kernel counts a wait only once it is over, so one may be longer than the time since the last look.
        at_most = payload.life.running_seconds(now) - (measured.usage.cpu_seconds or 0) / cpus
        measured.cpu_wait = max(0, min((measured.cpu_wait or 0) + waited_since / cpus, at_most))
    fading = max(0.0, 1 - seconds / max((now - payload.life.started) * _CPU_MEMORY, 2))
    transient.timed_at, transient.ran, transient.waited = (
        now,
        transient.ran * fading + ran_since,
        transient.waited * fading + waited_since,
    )
