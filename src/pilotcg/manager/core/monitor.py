"""Measures each payload now and then, and when it touches its brake."""

from __future__ import annotations

from pilotcg.decide import sampling
from pilotcg.decide.life import State
from pilotcg.manager.core import changes, warner
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState


def on_brake(state: ManagerState, payload: Payload) -> None:
    if not payload.life.is_ending:
        changes.measure(state, payload)
        state.follow_up("measured", payload)


def sample_memory(state: ManagerState, payload: Payload) -> None:
    if payload.life.is_ending:
        return
    was_within_request = payload.used <= payload.demand.request
    if payload.group.has_run():
        changes.measure(state, payload)
    payload.measured.extend_profile(payload.life.running_seconds(state.now()))
    if was_within_request != (payload.used <= payload.demand.request):
        state.emit(e.Rank())
    state.follow_up("measured", payload)


def sample_and_plan(state: ManagerState, payload: Payload) -> None:
    sample_memory(state, payload)
    plan_sample(state, payload)


def plan_sample(state: ManagerState, payload: Payload) -> None:
    now, life, transient = state.now(), payload.life, payload.transient
    changed_at = max(payload.measured.changed_at, life.started)
    next_level = payload.limits.brake or payload.limits.usable
    pace = sampling.Pace(
        payloads=len(state.payloads),
        age=now - life.started,
        idle_for=now - changed_at,
        headroom=2**62 if payload.facts.would_have else next_level - payload.used,
        stall_after=state.policy.stall_after,
        may_be_stuck=transient.history.is_suspect
        or bool(transient.threads_to_go)
        or payload.facts.is_stalled,
        ran_since_inspection=changed_at > transient.inspected_at,
    )
    interval, between_inspections = state.backend.intervals(pace)
    if payload.measured.profile and now - transient.inspected_at >= between_inspections:
        state.remind("check threads", 0, payload)
    if life.state is State.WARNED or life.hook_until is not None:
        interval = min(interval, warner.LOOK_SECONDS_IN_GRACE)
    state.remind("sample memory", interval, payload)
