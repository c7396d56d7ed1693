"""The promises of docs/design.md, as checks on a simulated pilot. They go by what its kernel really did."""

import collections

from pilotcg.decide import victims
from pilotcg.decide.life import State
from support import MIB

_LEAVING = (State.DOOMED, State.PAUSED, State.KILLED)


def _enforces(pilot):
    return not pilot.state.policy.observe


def check_moment(pilot):
    kernel, state = pilot.backend, pilot.state
    if kernel.has_brakes and _enforces(pilot):
        assert kernel.pilots_use + kernel.pool_used() <= kernel.ceiling, (
            "the slot was filled: the pilot is lost"
        )
    if not _enforces(pilot):
        held = [
            each for each in kernel.present.values() if each.limits and (each.is_frozen or each.limits.own)
        ]
        assert not held and kernel.brake > kernel.ceiling, "observing held something back"
    if pilot.driver:
        booked = [p for p in state.top_level() if not p.facts.would_have]
        assert state.scheduler.extra == {p.id for p in booked if p.demand.is_extra}, "the classes differ"
        assert state.scheduler.booked.memory == sum(p.demand.request for p in booked), (
            "the books do not balance"
        )
        for payload in state.payloads.values() if _enforces(pilot) else ():
            in_force = payload.group.limits
            assert in_force in (payload.limits, None), f"{payload.demand.name} has outdated limits"


def check_victim(pilot, id):
    """Whenever a payload's state is saved. One that was just chosen needs a real shortage, and its turn."""
    state, kernel = pilot.state, pilot.backend
    victim = state.payloads.get(id)
    if not victim or victim.parent:
        return
    life, group = victim.life, victim.group
    is_chosen = life.state is State.PAUSED or (life.state in _LEAVING and life.intent == "pool")
    was_chosen, group.is_chosen = group.is_chosen, is_chosen
    if was_chosen or not is_chosen:
        return
    assert kernel.pool_used() >= state.budget.limit, f"{victim.demand.name} was chosen without a shortage"
    for other in state.running():
        can_go = other.demand.is_extra and other.life.state not in _LEAVING and other.candidate.frees > 0
        assert victim.demand.is_extra or not can_go, (
            f"{victim.demand.name} was chosen while an extra payload ran"
        )
        is_lesser = (
            other.candidate.standing[:2] < victim.candidate.standing[:2] and other.life.state not in _LEAVING
        )
        is_as_large = other.group.used >= group.used + victims.eviction_margin(state.budget.limit)
        assert not (is_lesser and is_as_large), f"{victim.demand.name} was chosen before {other.demand.name}"


def check_report(pilot, job, report):
    outcome, cause, state = report["outcome"], report["cause"], pilot.state
    if outcome == "refused":
        is_owed_a_start = not _enforces(pilot) or (
            job.options.get("is_claimed") and state.plan["mode"] != "admin"
        )
        is_its_own_doing = state.is_stopping or not job.is_open or job.inside or "join" in job.options
        assert is_its_own_doing or not is_owed_a_start, f"{job.name} was refused"
        return
    group = job.group
    if (
        job.options.get("needs_guarantee")
        and _enforces(pilot)
        and not job.inside
        and "join" not in job.options
    ):
        assert report["class"] == "guaranteed" or len(job.requests) > 1, f"{job.name} could be evicted twice"
    if job.is_open and job.exit_code == 0:
        assert outcome == "exited", f"{job.name} succeeded, and was reported as {outcome}"
    if outcome == "exited":
        assert report["exit_code"] == job.exit_code, f"{job.name} was reported with another's exit code"
    if outcome == "memory_limit":
        least = {each.id: min(each.requests) for each in pilot.supervisors}
        has_passed_one = any(each.most_used > least[each.spec.id] for each in group.lineage())
        assert has_passed_one, f"{job.name} was blamed within its request"
    if outcome == "stalled":
        assert any(each.was_stuck for each in group.lineage()[-1].family()), f"{job.name} was never stuck"
    if group.killed_by == "kernel" and job.is_open and job.exit_code is None and not group.parent:
        assert outcome in ("memory_limit", "evicted") or group.was_stuck or cause == "pilot_stopped", (
            f"{job.name} was killed for memory, and was reported as {outcome}"
        )
    if not _enforces(pilot):
        assert outcome in ("exited", "signaled"), f"observing ended {job.name} as {outcome}"
    asked = job.options.get("warn_signal") or job.options.get("has_hook")
    is_owed_one = asked and pilot.backend.has_brakes and not (group.parent or pilot.outages)
    if is_owed_one and job.is_open and outcome in ("memory_limit", "evicted"):
        assert any(e["event"] == "warning" for e in job.events), f"{job.name} was killed without its warning"


def unsettled(pilot):
    """What must not last once nothing goes wrong any more."""
    kernel, problems = pilot.backend, []
    for job in pilot.supervisors:
        if job.is_open and not job.report and not job.is_admitted:
            problems.append(f"{job.name} still waits")
        elif job.payload and not job.payload.facts.is_journalled and (job.is_finishing or not job.is_open):
            problems.append(f"{job.name} has ended, and is still booked")
    for group in kernel.present.values():
        if not group.is_dead and (group.is_frozen or group.own != group.wanted):
            problems.append(f"{group.spec.id} is frozen or throttled")
    if kernel.pilots_use != kernel.pilot_wants and _enforces(pilot):
        problems.append("the pilot is throttled")
    if _enforces(pilot) and pilot.state.payloads and kernel.pool_used() >= pilot.state.budget.limit:
        problems.append("the pool is short of memory")
    return problems


def check_calm(pilot):
    assert not (problems := unsettled(pilot)), problems
    status = pilot.status
    pool, running = status["pool"], {job.id for job in pilot.running()}
    assert running <= {payload["id"] for payload in status["payloads"]}, "the status lacks a running payload"
    assert pool["backstop"] + pool["reserve"] <= pilot.backend.ceiling, "more is promised than the slot has"
    assert _enforces(pilot) or pool["bookable"] == 1000 * MIB, "observing advertised a gain"


def check_end(pilot):
    assert pilot.has_stopped, "the pilot did not stop"
    journal = pilot.journal() + [
        e["report"] for e in pilot.last_words.unwritten if e not in pilot.disk.entries
    ]
    by_id = {report["id"]: report for report in journal}
    assert len(by_id) == len(journal), "a payload is in the journal twice"
    for job in pilot.supervisors:
        assert job.report or not job.is_open, f"{job.name} got no report"
        if job.is_admitted:
            assert job.id in by_id, f"{job.name} is not in the journal"
            assert job.report in (by_id[job.id], None), f"the journal tells another story of {job.name}"
            check_report(pilot, job, by_id[job.id])
    counted = collections.Counter(pilot.last_words.status["totals"]["outcomes"])
    outermost = (entry["report"]["outcome"] for entry in pilot.disk.entries if not entry["nested"])
    assert counted == collections.Counter(outermost), "the totals differ from the journal"
    left = [each for each in pilot.backend.present.values() if each.limits and not each.is_dead]
    assert not (left and _enforces(pilot)), "a process is left"
