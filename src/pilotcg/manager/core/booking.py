"""Asks the scheduler who may start and in which class, and tells it how payloads ended."""

from __future__ import annotations

import math

import attrs

from pilotcg.decide import budget, offer
from pilotcg.decide.demand import Demand
from pilotcg.decide.kinds import Habits
from pilotcg.decide.life import State
from pilotcg.decide.snapshot import Snapshot
from pilotcg.manager.core import changes, measuring, warner
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire.documents import Report
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, has_succeeded

_STATIC_SLOTS = (
    "the startd's slots are static, so pilotcg adds none and learns no factor. Use one partitionable slot"
)


def take_in(state: ManagerState, id: str, demand: Demand) -> Demand:
    """Book a top-level payload, and return its demand with its class."""
    ask = state.scheduler.admit(id, demand.ask, measuring.snapshot(state))
    if ask.needs_guarantee:
        _save(state)
    return attrs.evolve(demand, needs_guarantee=ask.needs_guarantee, is_extra=id in state.scheduler.extra)


def note_ended(state: ManagerState, payload: Payload, report: Report) -> None:
    measured, cpu_seconds = payload.measured, report["cpu_seconds"] or 0
    if report["outcome"] in LOST_TO_A_SHORTAGE:
        state.scheduler.note_loss(payload.id, 0 if report["checkpointed"] else cpu_seconds)
    elif has_succeeded(report) and state.scheduler.has_classes:
        wall = max(payload.life.running_seconds(state.now()), 0.001)
        seconds = max(wall - (measured.cpu_wait or 0), wall / 100)
        profile = [(age * seconds / wall, use) for age, use in measured.profile]
        if (peak := report["memory"]["peak"]) is not None:
            habits = Habits.of_one(seconds, cpu_seconds, profile, peak)
            state.scheduler.note_success(payload.id, habits, measuring.pilots_age(state) - wall)
    _save(state)


def _save(state: ManagerState) -> None:
    for key, record in state.scheduler.learnt.records() if state.scheduler.has_classes else ():
        state.emit(e.Save(key, record))


def review_classes(state: ManagerState) -> None:
    """Move payloads up or down, and evict one that the scheduler has given up on."""
    if not state.scheduler.extra:
        return
    pilot = measuring.snapshot(state)
    for payload in map(state.payloads.__getitem__, sorted(state.scheduler.reclassify(pilot))):
        demand = attrs.evolve(payload.demand, is_extra=payload.id in state.scheduler.extra)
        changes.update(state, payload, demand=demand)
        changes.note(state, payload, f"now {demand.payload_class}")
    if found := state.scheduler.must_go(pilot):
        payload, cause = state.payloads[found[0]], found[1]
        if payload.life.state in (State.RUNNING, State.WARNED, State.RELEASED):
            warner.evict(state, payload, cause)


def keep_to_fixed_slots(state: ManagerState) -> None:
    """A fixed factor makes each slot larger. Nothing else can be done with slots that cannot change."""
    state.has_fixed_slots = True
    state.scheduler.policy = attrs.evolve(
        state.policy, overbook=state.policy.sure_overbook, overbook_cpus=None
    )


def present_offer(state: ManagerState, pilot: Snapshot) -> offer.Offer:
    made, policy = offer.make(state.scheduler, pilot), state.policy
    wants_more = policy.learns_memory or policy.overbook_cpus not in (None, 1)
    return made._replace(reason=_STATIC_SLOTS) if state.has_fixed_slots and wants_more else made


def why_too_wide(state: ManagerState, demand: Demand) -> str | None:
    """Overbooking cores makes room for more payloads, never for a wider one."""
    cpus = state.plan["cpus"]
    if demand.is_claimed or not state.scheduler.policy.overbook_cpus or demand.cpus <= math.ceil(cpus):
        return None
    return f"{demand.cpus:g} CPUs are more than all that this pilot has, {cpus:g}. Ask for fewer"


def _why_past_the_sites_cores(state: ManagerState, demand: Demand) -> str | None:
    """The pilots in one slot share its cores as they do its memory."""
    policy, plan, booked = state.policy, state.plan, state.scheduler.booked.cpus
    is_bounded = policy.overbook_cpus or "pool.overbook_cpus_max" in plan["settings"]
    if not (plan["slot_cpus"] and booked and is_bounded):
        return None
    share = plan["claim"] / (plan["claim"] + sum(neighbour.claim for neighbour in state.around.neighbours))
    most = min(plan["cpus"], plan["slot_cpus"] * share) * (
        policy.most_overbook_cpus or policy.overbook_cpus_max
    )
    if booked + demand.cpus <= most + 0.01:
        return None
    return f"there is no room for {demand.cpus:g} more cores: the site lets this pilot book {most:g}"


def why_not_now(state: ManagerState, demand: Demand) -> str | None:
    if state.is_stopping:
        return "the pilot is stopping"
    if not demand.is_claimed:
        reason = state.scheduler.why_not(demand.ask, measuring.snapshot(state))
    elif state.plan["mode"] == "admin":  # a site's bound must hold whatever a pilot says about its claims
        reason = budget.why_past_the_most(
            state.policy, state.budget, int(state.scheduler.booked.memory), demand.request
        )
    else:
        return None
    return reason or _why_past_the_sites_cores(state, demand)
