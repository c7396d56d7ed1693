"""Turns what is known of an ended payload into its report and its journal entry."""

from __future__ import annotations

from pilotcg.decide import limits, verdict
from pilotcg.decide.shortage import FOR_MEMORY
from pilotcg.manager.core.payload import Measurements, Payload, Record
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire.documents import Cause, Entry, Report
from pilotcg.wire.report import fills, leftovers_sentence

_LISTED_SURVIVORS = 100
_REREADINGS_THAT_MATTER = 3


def _shortage_above(state: ManagerState, payload: Payload) -> Cause | None:
    for parent in payload.lineage()[1:]:
        if parent.group.evidence().own_ooms:
            return "own_limit" if parent.facts.is_journalled else "parent_ended"
    return "pool" if state.backend.pool_ooms() != payload.facts.pool_ooms_seen else None


def _ending(state: ManagerState, payload: Payload) -> verdict.Ending:
    life, facts, evidence = payload.life, payload.facts, payload.group.evidence()
    if kills := facts.limit_kills + facts.nested_kills:
        evidence = verdict.Evidence(kills, own_ooms=facts.limit_kills, nested_ooms=facts.nested_kills)
    if life.exit_code == 0 and life.killed_at and life.intent in FOR_MEMORY and not evidence.oom_kills:
        evidence = verdict.Evidence(oom_kills=1)  # the kill came while it lingered, and took what was left
    return verdict.Ending(
        exit_code=life.exit_code,
        signal=life.signal,
        intent=life.intent,
        evidence=evidence,
        shortage_above=_shortage_above(state, payload) if evidence.oom_kills else None,
        warned_of=verdict.fatal_warning(life, state.policy.grace),
        filled_the_pool=payload.limits.usable < payload.demand.request
        and fills(peak_of(payload.measured) or 0, payload.limits.usable),
    )


def peak_of(measured: Measurements) -> int | None:
    """Its peak use. memory.peak includes page cache, so the most cache that was ever seen is subtracted."""
    high_water = measured.usage.peak_with_reclaimable
    if high_water is None:
        return measured.peak
    return max(measured.peak or 0, high_water - measured.most_reclaimable)


def _need_with_files(state: ManagerState, payload: Payload) -> int | None:
    """The memory that would hold its files too, if its limit does not and the pilot could."""
    measured, limit = payload.measured, limits.own_limit(state.written_policy, payload.demand)
    if measured.reread >= _REREADINGS_THAT_MATTER * max(measured.files_size, limit or 0):
        need = max((measured.peak or 0) + measured.files_size, limit or 0)
    elif limit and not payload.limits.own and (measured.peak or 0) <= limit:  # it was only observed
        need = measured.most_with_mapped if measured.most_with_mapped > limit * 1.25 else 0
    else:
        return None
    return need if limit and limit <= need <= state.budget.allocation else None


def must_be_emptied(state: ManagerState, payload: Payload) -> bool:
    """Whether the processes that outlive its main one are killed."""
    return state.policy.linger is not None or payload.life.killed_at is not None


def judge(state: ManagerState, payload: Payload) -> Report:
    """The payload's report. Call this after its last measurement."""
    demand, life, facts, usage = payload.demand, payload.life, payload.facts, payload.measured.usage
    assert life.ended_at is not None
    ending = _ending(state, payload)
    cause, limit = verdict.find_cause(ending), payload.limits.usable
    is_held = payload.group.evidence().own_ooms or payload.limits.backstop != payload.limits.own
    was_held_at_the_limit = cause == "own_limit" and is_held
    has_survivors = must_be_emptied(state, payload) and not payload.group.is_empty(nested=False)
    survivors = payload.group.pids()[:_LISTED_SURVIVORS] if has_survivors else []
    is_out_of_reach = facts.is_out_of_reach or any(map(state.backend.is_out_of_reach, survivors))
    need = None if cause == "own_limit" else _need_with_files(state, payload)
    for_files = verdict.request_for_files(need) if need else None
    suggested = verdict.suggest_request(demand.request, limit) if cause == "own_limit" else for_files
    suspended_seconds = state.host.clock.lag - facts.clock_lag
    return {
        "schema": 1,
        "id": payload.id,
        "name": demand.name,
        "mode": state.plan["mode"],
        "outcome": verdict.outcome_of(ending, cause),
        "cause": cause,
        "exit_code": life.exit_code,
        "signal": life.signal,
        "message": verdict.message_for(ending, cause, demand.request, limit, facts.stall_detail)
        + (verdict.reach_sentence(bool(survivors)) if is_out_of_reach else "")
        + verdict.files_sentence(need, payload.measured.reread)
        + leftovers_sentence(facts.leftover_processes),
        "memory": {
            "request": demand.request,
            "job_request": demand.job_request,
            "limit": payload.limits.shown,
            "peak": payload.limits.own if was_held_at_the_limit else peak_of(payload.measured),
            "left_behind": None if ending.evidence.is_lost else usage.tmpfs,
        },
        "suggested_request": suggested,
        "largest_processes": payload.measured.largest,
        "cpu_seconds": round(max(usage.cpu_seconds or 0, facts.reaped_cpu), 3),
        "wall_seconds": round(life.ended_at - life.started + suspended_seconds, 3),
        "warnings": life.warnings,
        "grace_seconds": None if life.warned_at is None else round(life.ended_at - life.warned_at, 3),
        "oom_kills": ending.evidence.oom_kills,
        "stalled": facts.stall_kind is not None,
        "stall_kind": facts.stall_kind,
        "tampered": list(facts.tampered),
        "survivors": survivors,
        "salvaged": [],
        "signalled": list(facts.signalled),
        "leftover_processes": facts.leftover_processes,
        "pauses": life.pauses,
        "paused_seconds": round(life.paused_seconds(life.ended_at), 3),
        "job_id": demand.job_id,
        "would_have": facts.would_have,
        "class": demand.payload_class,
        "kind": demand.kind_name,
        "cpu_wait_seconds": payload.measured.cpu_wait and round(payload.measured.cpu_wait, 3),
        "checkpointed": demand.checkpoint_status == (-life.signal if life.signal else life.exit_code),
        "terminated": facts.was_terminated,
    }


def journal_entry(state: ManagerState, record: Record, report: Report) -> Entry:
    budget = state.budget
    learnt = state.booked.memory / max(budget.share, 1) if state.policy.learns_memory else 0
    return {
        "schema": 1,
        "ended_at": round(state.host.time_of_day(), 3),
        "priority": record.demand.priority,
        "cpus": record.demand.cpus,
        "nested": record.origin.parent_id is not None,
        "owner": record.demand.owner,
        "report": report,
        "timeline": list(record.timeline),
        "profile": list(record.measured.profile),
        "pool": {
            "id": state.plan["id"],
            "allocation": budget.allocation,
            "limit": budget.limit,
            "overbook": round(max(state.policy.sure_overbook, learnt), 3),
            "cpus": state.plan["cpus"],
            "admit_below": state.policy.warn_at,
            "factors": state.policy.factors,
            "lifetime": state.lifetime,
        },
    }
