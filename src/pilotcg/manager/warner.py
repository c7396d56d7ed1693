"""Warns the payloads that asked for it, and times their grace."""

from __future__ import annotations

from pilotcg.base.units import format_size
from pilotcg.decide import warnings
from pilotcg.decide.life import Life, State
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Listener, Payloads
from pilotcg.manager.side_tasks import SideTasks
from pilotcg.manager.supervisors import Supervisors
from pilotcg.wire.documents import Cause


class Warner:
    def __init__(
        self, context: Context, payloads: Payloads, supervisors: Supervisors, side_tasks: SideTasks
    ) -> None:
        self._context, self._payloads = context, payloads
        self._supervisors, self._side_tasks = supervisors, side_tasks
        self.on_warning: list[Listener] = []

    def review(self, payload: Payload) -> None:
        """Act on the payload's latest measurement."""
        if not payload.demand.wants_warning or payload.life.is_ending or self._context.policy.observe:
            return
        if payload.life.hook_until is not None and self._context.now() >= payload.life.hook_until:
            self._side_tasks.dismiss(payload)
        if (
            payload.life.state in (State.DOOMED, State.PAUSED)
            or (state := self._next_state(payload)) is payload.life.state
        ):
            return
        if state is not State.WARNED:
            self._payloads.update(payload, life=payload.life.moved(state))
        elif (
            not self._payloads.measure(payload, exact=True).is_in_doubt and self._next_state(payload) is state
        ):
            text = f"using {format_size(payload.size)} of its {format_size(payload.limits.usable)}"
            self._warn(payload, payload.life.moved(state), text)

    def _next_state(self, payload: Payload) -> State:
        policy, life = self._context.policy, payload.life
        is_over = life.has_had(policy.grace, self._context.now())
        return warnings.next_state(
            life.state, payload.size, payload.limits.usable, policy.warn_at, grace_is_over=is_over
        )

    def doom(self, payload: Payload, cause: Cause) -> None:
        """A grace that is under way serves for the eviction too."""
        life = payload.life.doomed(cause, payload.used)
        if payload.life.state is State.WARNED:
            self._payloads.update(payload, life=life)
        else:
            self._warn(payload, life, "about to be evicted")

    def _warn(self, payload: Payload, life: Life, text: str) -> None:
        context, demand = self._context, payload.demand
        # A frozen payload cannot handle its signal, so a hook leaves it half of the grace.
        hook_seconds = context.policy.grace / (2 if demand.warn_signal else 1)
        cause = life.intent or "own_limit"
        life = life.told(cause, context.now(), hook_seconds if demand.has_hook else None)
        self._payloads.update(payload, life=life, event=f"warned: {text}")
        pids = payload.enclosure.pids()
        self._supervisors.notify(
            payload,
            {
                "event": "warning",
                "reason": "limit" if cause == "own_limit" else "eviction",
                "used": payload.used,
                "limit": payload.limits.usable,
                "hook_seconds": hook_seconds,
                "pids": pids,
            },
        )
        payload.measured.note_largest(pids)
        context.totals["warnings"] += 1
        for listener in self.on_warning:
            listener(payload)
