"""The document behind `status --json`, from which every other view is drawn."""

from __future__ import annotations

import os
import time

import attrs

from pilotcg import __version__
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.policy import budget, victims
from pilotcg.protocol import Message

_SHORTEST_BAR_SECONDS = 10.0
_LONGEST_BAR_SECONDS = 600.0


def _is_barred(job: Message, pool_is_idle: bool) -> bool:
    """A job that was sent back stays away until there is reason to think that it would fare better."""
    age = time.monotonic() - job["since"]
    if job["outcome"] == "stalled" or age < _SHORTEST_BAR_SECONDS:
        return True
    if job["outcome"] == "refused":
        return bool(age < _LONGEST_BAR_SECONDS and not job.get("room_was_made"))
    return bool(age < _LONGEST_BAR_SECONDS and not (pool_is_idle or job.get("room_was_made")))


def _describe_payload(payload: Payload, with_pressure: bool) -> Message:
    return {
        "id": payload.id,
        "name": payload.name,
        "cgroup": payload.enclosure.path,
        "pid": payload.main.pid,
        "supervisor_pid": payload.supervisor.pid,
        "parent": payload.parent_id,
        "state": payload.state,
        "stall": {"kind": payload.stall_kind, "detail": payload.stall_detail} if payload.is_stalled else None,
        "priority": payload.priority,
        "cpu_weight": payload.weight,
        "cpu_seconds": payload.usage.cpu_seconds,
        "wall_seconds": round(time.monotonic() - payload.started, 3),
        "pressure": payload.enclosure.pressure() if with_pressure else None,
        "warnings": payload.warnings,
        "memory": {
            "request": payload.request,
            "limit": payload.limit,
            "used": payload.usage.used,
            "cache": payload.usage.cache,
            "peak": payload.peak,
        },
        "trend": list(payload.trend),
        "job_id": payload.job_id,
        "slot": payload.slot_name,
    }


def describe(pilot: Pilot, *, with_pressure: bool = False) -> Message:
    limits, used = pilot.budget, pilot.backend.pool_used()
    running = [payload.candidate for payload in pilot.top_level() if not payload.is_ending]
    next_victims = victims.choose(running, victims.relief(limits.limit))
    is_full = budget.why_not_now(limits, pilot.policy.warn_at, 0, used, 0)
    is_open = not (is_full or pilot.waiting or pilot.totals.is_stopping)
    room = min(limits.bookable - pilot.booked, budget.largest_request(pilot.policy, limits))
    totals = attrs.asdict(
        pilot.totals, filter=lambda field, _: field.name not in ("sent_back", "is_stopping")
    )
    return {
        "schema": 1,
        "version": __version__,
        "pilot_id": pilot.plan.id,
        "mode": pilot.plan.mode,
        "manager_pid": os.getpid(),
        "watchdog_pid": os.getppid(),
        "pool": {
            "cgroup": pilot.backend.pool_path,
            "allocation": limits.allocation,
            "limit": limits.limit,
            "backstop": limits.backstop,
            "reserve": limits.reserve,
            "bookable": limits.bookable,
            "booked": pilot.booked,
            "used": used,
            "room": max(0, room) if is_open else 0,
            "waiting": pilot.waiting,
        },
        "payloads": [
            _describe_payload(payload, with_pressure)
            for payload in pilot.loop.with_pulse(pilot.payloads.values())
        ],
        "next_victim": next_victims[0].id if next_victims else None,
        "totals": totals,
        "limitations": pilot.backend.limitations() + pilot.notices,
        "problems": [pilot.journal.problem] if pilot.journal.problem else [],
        "events": list(pilot.events),
        "barred_jobs": [job["job_id"] for job in pilot.totals.sent_back if _is_barred(job, not running)],
        "holds": pilot.holds,
        "policy": pilot.plan.settings,
    }
