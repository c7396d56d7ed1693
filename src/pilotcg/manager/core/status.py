"""The document behind `status --json`, from which every other view is drawn."""

from __future__ import annotations

from pilotcg import __version__
from pilotcg.decide import budget, returns, victims
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import State
from pilotcg.decide.overbooking import Offer
from pilotcg.manager.core import arbiter, booking
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.policy.keys import AUTO
from pilotcg.wire.documents import PayloadStatus, PoolStatus, ShownState, Status


def _shown_state(payload: Payload) -> ShownState:
    if payload.life.state is State.PAUSED:
        return "paused"
    if payload.findings.is_stalled:
        return "stalled"
    was_warned = payload.life.state in (State.WARNED, State.RELEASED, State.DOOMED)
    return "warned" if was_warned else "running"


def _describe_payload(payload: Payload, now: float, with_pressure: bool, is_overfull: bool) -> PayloadStatus:
    demand, measured, kind = payload.demand, payload.measured, payload.findings.stall_kind
    detail = payload.findings.stall_detail
    return {
        "id": payload.id,
        "name": demand.name,
        "cgroup": payload.enclosure.path,
        "pid": payload.origin.main.pid,
        "supervisor_pid": payload.origin.supervisor.pid,
        "parent": payload.origin.parent_id,
        "state": _shown_state(payload),
        "stall": {"kind": kind, "detail": detail} if payload.findings.is_stalled and kind else None,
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
        "terminated": payload.findings.was_terminated,
        "job_id": demand.job_id,
        "slot": demand.slot_name,
        # HTCondor 25 would not restart a job after its checkpoint on a claim that has ended.
        "ends_claim": is_overfull and demand.is_claimed and demand.checkpoint_status is None,
    }


def _describe_pool(books: Books, offer: Offer, drawn: budget.Budget) -> PoolStatus:
    booked, slowdown = books.booked, booking.slowdown(books) if books.policy.overbook_cpus == AUTO else None
    smallest = Demand(name="", request=0, cpus=0.01)
    is_open = not (books.queue or booking.why_not_now(books, smallest))
    return {
        "cgroup": books.backend.pool_path,
        "allocation": drawn.allocation,
        "limit": drawn.limit,
        "backstop": drawn.backstop,
        "reserve": drawn.reserve,
        "bookable": drawn.bookable,
        "booked": booked,
        "unbooked": drawn.bookable_now - booked,
        "used": books.backend.pool_used(),
        "room": budget.room(books.policy, drawn, booked) if is_open else 0,
        "admitting": not booking.why_not(books, smallest, booked=0, booked_cpus=0),
        "waiting": len(books.queue),
        "leftovers": books.left_behind.size,
        "usable": drawn.is_usable,
        "overbook": round(offer.memory, 3),
        "overbook_reason": offer.reason,
        "most_bookable": int(drawn.share * books.policy.most_overbook),
        "cpus": books.plan["cpus"],
        "overbook_cpus": offer.cpus and round(offer.cpus, 3),
        "overbook_cpus_reason": offer.cpus_reason if offer.cpus else None,
        "booked_cpus": books.booked_cpus,
        "slowdown": slowdown and round(slowdown, 3),
        "lifetime": books.lifetime,
    }


def describe(books: Books, *, with_pressure: bool = False) -> Status:
    running = [payload.candidate for payload in books.running() if payload.life.state is not State.PAUSED]
    drawn = budget.with_offer(books.budget, offer := booking.offer(books), books.plan["cpus"])
    is_overfull = booking.is_overfull(books, drawn)
    no_room = None if drawn.is_usable else arbiter.no_usable_room(drawn)
    stopping = "the pilot is stopping, and admits nothing" if books.is_stopping else None
    next_victims = victims.choose(running, victims.relief(drawn.limit))
    shown = [payload for payload in books.payloads.values() if not payload.findings.is_journalled]
    return {
        "schema": 1,
        "version": __version__,
        "pilot_id": books.plan["id"],
        "mode": books.plan["mode"],
        "observing": books.policy.observe,
        "manager_pid": books.host.manager_pid,
        "watchdog_pid": books.host.watchdog_pid,
        "pool": _describe_pool(books, offer, drawn),
        "payloads": [_describe_payload(each, books.now(), with_pressure, is_overfull) for each in shown],
        "next_victim": next_victims[0].id if next_victims else None,
        "totals": books.totals,
        "limitations": books.backend.limitations() + books.notices,
        "problems": list(filter(None, (books.disk_problem, books.left_behind.problem, no_room, stopping))),
        "events": list(books.events),
        "barred_jobs": [job.job_id for job in books.sent_back],
        "barred_claims": [job.claim for job in books.sent_back if job.claim],
        "barred_requests": returns.barred_requests(books.sent_back, books.now()),
        "holds": list(books.holds.values()),
        "policy": books.plan["settings"],
    }
