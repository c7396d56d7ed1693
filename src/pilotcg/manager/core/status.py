"""The document behind `status --json`, from which every other view is drawn."""

from __future__ import annotations

from pilotcg import __version__
from pilotcg.decide import budget, returns, victims
from pilotcg.decide.life import State
from pilotcg.decide.offer import FIXED, Offer
from pilotcg.decide.snapshot import Snapshot
from pilotcg.manager.core import arbiter, booking, measuring
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire.documents import PayloadStatus, PoolStatus, Settings, ShownState, Status


def _shown_state(payload: Payload) -> ShownState:
    if payload.life.state is State.PAUSED:
        return "paused"
    if payload.facts.is_stalled:
        return "stalled"
    was_warned = payload.life.state in (State.WARNED, State.RELEASED, State.DOOMED)
    return "warned" if was_warned else "running"


def _describe_payload(payload: Payload, now: float, with_pressure: bool, is_overfull: bool) -> PayloadStatus:
    demand, measured, kind = payload.demand, payload.measured, payload.facts.stall_kind
    detail = payload.facts.stall_detail
    # HTCondor 25 would not restart a job after its checkpoint on a claim that has ended.
    may_end_claim = demand.is_claimed and demand.checkpoint_status is None
    return {
        "id": payload.id,
        "name": demand.name,
        "cgroup": payload.group.path,
        "pid": payload.origin.main.pid,
        "supervisor_pid": payload.origin.supervisor.pid,
        "parent": payload.origin.parent_id,
        "state": _shown_state(payload),
        "stall": {"kind": kind, "detail": detail} if payload.facts.is_stalled and kind else None,
        "priority": demand.priority,
        "kind": demand.kind_name,
        "class": demand.payload_class,
        "cpu_weight": payload.limits.weight or demand.weight,
        "cpu_seconds": measured.usage.cpu_seconds,
        "wall_seconds": round(now - payload.life.started, 3),
        "pressure": payload.group.pressure() if with_pressure else None,
        "warnings": payload.life.warnings,
        "memory": {
            "request": demand.request,
            "limit": payload.limits.shown,
            "used": payload.used,
            "cache": measured.usage.cache,
            "peak": measured.peak,
        },
        "trend": list(measured.trend),
        "terminated": payload.facts.was_terminated,
        "job_id": demand.job_id,
        "slot": demand.slot_name,
        # The next job on an extra payload's claim might be of a kind that does not fit.
        "ends_claim": may_end_claim and (is_overfull or demand.is_extra),
    }


def _describe_pool(state: ManagerState, pilot: Snapshot, offer: Offer) -> PoolStatus:
    drawn, policy, booked, cpus = state.budget, state.scheduler.policy, state.booked, state.plan["cpus"]
    is_admitting = not (state.is_stopping or state.scheduler.why_closed(pilot))
    unbooked, has_cores = int(offer.bookable.memory - booked.memory), booked.cpus < offer.bookable.cpus
    largest = min(budget.largest_request(policy, drawn), drawn.attainable if drawn.leftovers else unbooked)
    factor = offer.bookable.memory / max(1, drawn.usable_share)
    factor = max(1.0, factor) if policy.learns_memory else policy.sure_overbook
    cores_reason = offer.reason if policy.learns_cpus else FIXED
    is_timed = policy.overbook_cpus is not None and pilot.can_time_waits
    return {
        "cgroup": state.backend.pool_path,
        "allocation": drawn.allocation,
        "limit": drawn.limit,
        "backstop": drawn.backstop,
        "reserve": drawn.reserve,
        "bookable": round(drawn.share * factor) if policy.learns_memory else int(drawn.share * factor),
        "booked": int(booked.memory),
        "unbooked": unbooked,
        "used": state.backend.pool_used(),
        "room": max(0, min(unbooked, largest)) if is_admitting and has_cores and not state.queue else 0,
        "admitting": is_admitting,
        "waiting": len(state.queue),
        "leftovers": state.left_behind.size,
        "usable": drawn.is_usable,
        "overbook": round(factor, 3),
        "overbook_reason": offer.reason if policy.learns_memory or state.has_fixed_slots else FIXED,
        "most_bookable": int(drawn.share * state.policy.most_overbook),
        "cpus": cpus,
        "overbook_cpus": round(offer.bookable.cpus / cpus, 3) if policy.overbook_cpus else None,
        "overbook_cpus_reason": cores_reason if policy.overbook_cpus else None,
        "booked_cpus": booked.cpus,
        "slowdown": round(state.scheduler.slowdown(pilot), 3) if is_timed else None,
        "openings": offer.openings,
        "lifetime": state.lifetime,
    }


def _without_kinds(settings: Settings) -> Settings:
    """A prior's kinds would outweigh the rest of the status."""
    if not isinstance(prior := settings.get("pool.prior"), dict):
        return settings
    return {**settings, "pool.prior": {name: value for name, value in prior.items() if name != "kinds"}}


def describe(state: ManagerState, *, with_pressure: bool = False) -> Status:
    running = [payload.candidate for payload in state.running() if payload.life.state is not State.PAUSED]
    drawn, offer = state.budget, booking.present_offer(state, pilot := measuring.snapshot(state))
    most, booked = state.scheduler.most(pilot), state.booked
    is_overfull = pilot.has_paused or booked.memory > most.memory or booked.cpus > max(1, most.cpus + 0.01)
    no_room = None if drawn.is_usable else arbiter.no_usable_room(drawn)
    stopping = "the pilot is stopping, and admits nothing" if state.is_stopping else None
    next_victims = victims.choose(running, victims.eviction_margin(drawn.limit))
    shown = [payload for payload in state.payloads.values() if not payload.facts.is_journalled]
    return {
        "schema": 1,
        "version": __version__,
        "pilot_id": state.plan["id"],
        "mode": state.plan["mode"],
        "observing": state.policy.observe,
        "factors": state.policy.factors,
        "manager_pid": state.host.manager_pid,
        "watchdog_pid": state.host.watchdog_pid,
        "pool": _describe_pool(state, pilot, offer),
        "payloads": [_describe_payload(each, state.now(), with_pressure, is_overfull) for each in shown],
        "next_victim": next_victims[0].id if next_victims else None,
        "totals": state.totals,
        "limitations": state.backend.limitations() + state.notices,
        "problems": list(filter(None, (state.disk_problem, state.left_behind.problem, no_room, stopping))),
        "events": list(state.events),
        "barred_jobs": [job.job_id for job in state.sent_back],
        "barred_claims": [job.claim for job in state.sent_back if job.claim],
        "barred_requests": returns.barred_requests(state.sent_back, state.now()),
        "holds": list(state.holds.values()),
        "policy": _without_kinds(state.plan["settings"]),
    }
