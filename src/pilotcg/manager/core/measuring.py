"""Takes the snapshot that the scheduler decides on, and times how long payloads wait for a core."""

from __future__ import annotations

from pilotcg.decide import kinds
from pilotcg.decide.snapshot import Snapshot, Use
from pilotcg.manager.core.payload import CpuUse, Payload
from pilotcg.manager.core.state import ManagerState

_CPU_MEMORY = 0.25  # of a payload's age
_STALE_AFTER = 1.02  # times the age at which its growth was worked out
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
            p.transient.cpu_seconds > 0.1 and not p.transient.thread_times for p in running
        ),
        has_paused=bool(state.paused()),
    )


def _use_of(payload: Payload, now: float) -> Use:
    transient, measured = payload.transient, payload.measured
    age, waited = payload.life.running_seconds(now), measured.cpu_wait or 0
    if age > transient.age_at_growth * _STALE_AFTER + 0.05:
        transient.growth, transient.age_at_growth = kinds.growth_at(measured.profile, age), age
    busy, speed = _busy_and_speed(transient.lately, payload.demand.cpus)
    return Use(
        max(0, age - waited), max(payload.size, measured.peak or 0), transient.growth, busy, speed, waited
    )


def _busy_and_speed(lately: CpuUse, cpus: float) -> tuple[float, float]:
    """One that gets all the cores that it asked for is not waiting, however many threads it has."""
    if not lately.seconds:
        return 0, 1
    running = lately.cpu_seconds / lately.seconds
    waiting = running * lately.waited / lately.ran if lately.ran else 0
    speed = 1 - max(0, min(0.99, waiting / cpus, 1 - running / cpus))
    return running / speed, speed


def _times_since(
    before: dict[int, tuple[float, float]], now: dict[int, tuple[float, float]]
) -> tuple[float, float]:
    """How long these threads have run and waited since. `before` is brought up to date, with the latest last."""
    ran_since = waited_since = 0.0
    for tid, (ran, waited) in now.items():
        ran_before, waited_before = before.pop(tid, (0, 0))
        ran_since += max(0, ran - ran_before)
        waited_since += max(0, waited - waited_before)
        before[tid] = ran, waited
    for ended in list(before)[: -max(_MOST_THREADS, 2 * len(now))]:
        del before[ended]
    return ran_since, waited_since


def time_threads(state: ManagerState, payload: Payload, tids: list[int]) -> None:
    """At each inspection, which follows a measurement: how much it has run, and waited for a core."""
    if not (state.policy.is_learning or state.policy.overbook_cpus):
        return
    transient, measured, cpus = payload.transient, payload.measured, payload.demand.cpus
    ran, waited = _times_since(transient.thread_times, state.backend.thread_times(tids))
    age, cpu_seconds = payload.life.running_seconds(state.now()), measured.usage.cpu_seconds or 0
    # What its threads waited under an earlier manager has been counted.
    if (ran or waited) and (transient.age_when_timed or measured.cpu_wait is None):
        # The kernel counts a wait only once it is over, so one may be longer than the time since the last look.
        at_most = age - cpu_seconds / cpus
        measured.cpu_wait = max(0, min((measured.cpu_wait or 0) + waited / cpus, at_most))
    since = CpuUse(age - transient.age_when_timed, cpu_seconds - transient.cpu_seconds, ran, waited)
    transient.lately = transient.lately.plus(since, max(0.0, 1 - since.seconds / max(age * _CPU_MEMORY, 2)))
    transient.age_when_timed, transient.cpu_seconds = age, cpu_seconds
