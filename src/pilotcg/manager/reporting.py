"""Turns what is known of an ended payload into its report and its journal entry."""

from __future__ import annotations

import time

from pilotcg.linux import proc
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.policy import verdict
from pilotcg.protocol import Message
from pilotcg.report import new_report

_LISTED_SURVIVORS = 100


def largest_processes(pids: list[int]) -> list[Message]:
    sizes = sorted(((proc.resident(pid)[0], pid) for pid in pids[:256]), reverse=True)[:3]
    return [{"pid": pid, "name": s.name[:16], "used": used} for used, pid in sizes if (s := proc.stat(pid))]


def _shortage_above(pilot: Pilot, payload: Payload) -> str | None:
    parent = payload.parent
    while parent:
        if parent.enclosure.evidence().own_ooms:
            return "own_limit"
        parent = parent.parent
    return "pool" if pilot.backend.pool_ooms() != payload.pool_ooms_seen else None


def _fatal_warning(pilot: Pilot, payload: Payload) -> str | None:
    """A payload that quits when told of its eviction was evicted. One that quits near its limit chose to."""
    if payload.warned_at is None or (payload.ended or 0) > payload.warned_at + pilot.policy.grace + 1:
        return None
    deadly = (payload.signal, (payload.exit_code or 0) - 128)
    died_of_the_signal = payload.warn_signal is not None and payload.warn_signal in deadly
    return payload.warned_of if payload.warned_of != "own_limit" or died_of_the_signal else None


def _ending(pilot: Pilot, payload: Payload) -> verdict.Ending:
    evidence = payload.enclosure.evidence()
    if kills := payload.sampled_kills + payload.nested_kills:
        evidence = verdict.Evidence(kills, own_ooms=payload.sampled_kills, nested_ooms=payload.nested_kills)
    return verdict.Ending(
        exit_code=payload.exit_code,
        signal=payload.signal,
        intent=payload.intent,
        evidence=evidence,
        shortage_above=_shortage_above(pilot, payload) if evidence.oom_kills else None,
        warned_of=_fatal_warning(pilot, payload),
    )


def _peak(payload: Payload) -> int | None:
    """memory.peak counts page cache, which is not use, so the most cache ever seen is taken off it."""
    high_water = payload.usage.peak_with_cache
    if high_water is None:
        return payload.peak
    return max(payload.peak or 0, high_water - payload.most_cache)


def judge(pilot: Pilot, payload: Payload) -> Message:
    assert payload.ended is not None
    usage = payload.measure()
    ending = _ending(pilot, payload)
    cause = verdict.find_cause(ending)
    limit = pilot.limit_of(payload)
    message = verdict.message_for(ending, cause, payload.request, limit, payload.stall_detail)
    report = new_report(
        payload.name, pilot.plan.mode, payload.request, verdict.outcome_of(ending, cause), message
    )
    hit_the_limit = pilot.backend.is_kernel and cause == "own_limit" and ending.evidence.own_ooms
    peak = limit if hit_the_limit else _peak(payload)
    report["memory"].update(limit=payload.limit, peak=peak, left_behind=usage.tmpfs)
    cpu_seconds = (
        usage.cpu_seconds if pilot.backend.is_kernel else max(usage.cpu_seconds or 0, payload.reaped_cpu)
    )
    report.update(
        id=payload.id,
        cause=cause,
        exit_code=payload.exit_code,
        signal=payload.signal,
        suggested_request=verdict.suggest_request(payload.request, limit) if cause == "own_limit" else None,
        largest_processes=payload.largest,
        cpu_seconds=None if cpu_seconds is None else round(cpu_seconds, 3),
        wall_seconds=round(payload.ended - payload.started, 3),
        warnings=payload.warnings,
        grace_seconds=None if payload.warned_at is None else round(payload.ended - payload.warned_at, 3),
        oom_kills=ending.evidence.oom_kills,
        stalled=payload.stall_kind is not None,
        stall_kind=payload.stall_kind,
        tampered=payload.tampered,
        survivors=[] if payload.enclosure.is_empty() else payload.enclosure.pids()[:_LISTED_SURVIVORS],
    )
    if ending.evidence.is_lost:
        report["memory"]["left_behind"] = None
    return report


def journal_entry(pilot: Pilot, payload: Payload, report: Message) -> Message:
    return {
        "schema": 1,
        "ended_at": round(time.time(), 3),
        "priority": payload.priority,
        "cpus": payload.cpus,
        "nested": payload.parent_id is not None,
        "report": report,
        "timeline": payload.timeline,
        "profile": payload.profile,
        "pool": {
            "id": pilot.plan.id,
            "allocation": pilot.budget.allocation,
            "limit": pilot.budget.limit,
            "overbook": pilot.policy.overbook,
            "cpus": pilot.plan.cpus,
            "admit_below": pilot.policy.warn_at,
        },
    }
