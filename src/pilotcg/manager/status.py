"""The document behind `status --json`, from which every other view is drawn."""

from __future__ import annotations

import os

import attrs

from pilotcg import __version__
from pilotcg.decide import budget, returns, victims
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import State
from pilotcg.manager.arbiter import no_usable_room
from pilotcg.manager.core import Core
from pilotcg.manager.payload import Payload
from pilotcg.wire.documents import PayloadStatus, PoolStatus, ShownState, Status


def _shown_state(payload: Payload) -> ShownState:
    if payload.life.state is State.PAUSED:
        return "paused"
    if payload.findings.is_stalled:
        return "stalled"
    was_warned = payload.life.state in (State.WARNED, State.RELEASED, State.DOOMED)
    return "warned" if was_warned else "running"


def _describe_payload(payload: Payload, now: float, with_pressure: bool, is_overfull: bool) -> PayloadStatus:
    demand, findings, measured = payload.demand, payload.findings, payload.measured
    return {
        "id": payload.id,
        "name": demand.name,
        "cgroup": payload.enclosure.path,
        "pid": payload.origin.main.pid,
        "supervisor_pid": payload.origin.supervisor.pid,
        "parent": payload.origin.parent_id,
        "state": _shown_state(payload),
        "stall": {"kind": findings.stall_kind, "detail": findings.stall_detail}
        if findings.is_stalled and findings.stall_kind
        else None,
        "priority": demand.priority,
        "cpu_weight": demand.weight,
        "cpu_seconds": measured.usage.cpu_seconds,
        "wall_seconds": round(now - payload.life.started, 3),
        "pressure": payload.enclosure.pressure() if with_pressure else None,
        "warnings": payload.life.warnings,
        "memory": {
            "request": demand.request,
            "limit": payload.limits.shown,
            "used": payload.used,
            "cache": measured.usage.cache,
            "peak": measured.peak,
        },
        "trend": list(measured.trend),
        "job_id": demand.job_id,
        "slot": demand.slot_name,
        # HTCondor 25 would not restart a job after its checkpoint on a claim that has ended.
        "ends_claim": is_overfull and demand.is_claimed and demand.checkpoint_status is None,
    }


def _describe_pool(core: Core) -> PoolStatus:
    context, offer, booked = core.context, core.booking.offer(), core.payloads.booked
    drawn, most = core.booking.budget(offer), context.policy.most_overbook
    is_open = not (core.admission.waiting or core.booking.why_not_now(Demand(name="", request=0, cpus=0.01)))
    room = budget.room(context.policy, drawn, booked) if is_open else 0
    if context.policy.observe:  # it adds no overbooking, and turns nobody away
        drawn, room = attrs.evolve(drawn, bookable=drawn.allocation, is_usable=True), drawn.allocation
        offer, most = offer._replace(memory=1.0, cpus=None, reason="only observing"), 1.0
    return {
        "cgroup": context.backend.pool_path,
        "allocation": drawn.allocation,
        "limit": drawn.limit,
        "backstop": drawn.backstop,
        "reserve": drawn.reserve,
        "bookable": drawn.bookable,
        "booked": booked,
        "unbooked": drawn.bookable_now - booked,
        "used": context.backend.pool_used(),
        "room": room,
        "admitting": context.policy.observe or not core.booking.why_closed(),
        "waiting": core.admission.waiting,
        "leftovers": core.arbiter.leftovers.size,
        "usable": drawn.is_usable,
        "overbook": round(offer.memory, 3),
        "overbook_reason": offer.reason,
        "most_bookable": int(drawn.share * most),
        "cpus": context.plan["cpus"],
        "overbook_cpus": offer.cpus and round(offer.cpus, 3),
        "booked_cpus": core.payloads.booked_cpus,
    }


def describe(core: Core, *, with_pressure: bool = False) -> Status:
    context, now = core.context, core.context.now()
    running = [
        payload.candidate for payload in core.payloads.running() if payload not in core.payloads.paused
    ]
    drawn, is_overfull = core.payloads.budget, not context.policy.observe and core.booking.is_overfull()
    problems = [
        context.journal.problem,
        core.arbiter.leftovers.problem,
        None if drawn.is_usable else no_usable_room(drawn),
    ]
    next_victims = victims.choose(running, victims.relief(drawn.limit))
    return {
        "schema": 1,
        "version": __version__,
        "pilot_id": context.plan["id"],
        "mode": context.plan["mode"],
        "observing": context.policy.observe,
        "manager_pid": os.getpid(),
        "watchdog_pid": os.getppid(),
        "pool": _describe_pool(core),
        "payloads": [
            _describe_payload(p, now, with_pressure, is_overfull)
            for p in context.timers.with_pulse(core.payloads.values())
            if not p.findings.is_journalled
        ],
        "next_victim": next_victims[0].id if next_victims else None,
        "totals": context.totals,
        "limitations": context.backend.limitations() + context.notices,
        "problems": [problem for problem in problems if problem],
        "events": list(context.events),
        "barred_jobs": [job.job_id for job in context.sent_back],
        "barred_claims": [job.claim for job in context.sent_back if job.claim],
        "barred_requests": sorted(
            {job.request for job in context.sent_back if returns.is_hopeless(job, drawn)}
        ),
        "holds": context.holds,
        "policy": context.plan["settings"],
    }
