"""With `observe`, notes what enforcement would have done to each payload."""

from __future__ import annotations

import attrs

from pilotcg.decide import budget, limits, shortage
from pilotcg.manager.booking import Booking
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.wire.documents import Outcome


class Observer:
    def __init__(self, context: Context, payloads: Payloads, booking: Booking) -> None:
        self._context, self._payloads, self._booking = context, payloads, booking

    def note(self, payload: Payload, outcome: Outcome) -> None:
        if payload.findings.would_have is None:
            findings = attrs.evolve(payload.findings, would_have=outcome)
            self._payloads.update(
                payload, findings=findings, event=f"enforcement would have ended it as {outcome}"
            )

    def _survivors(self) -> list[Payload]:
        """Those that would still be running."""
        return [payload for payload in self._payloads.running() if payload.findings.would_have is None]

    def review_admission(self, newcomer: Payload) -> None:
        policy, drawn, request = self._context.policy, self._booking.budget(), newcomer.demand.request
        others = [payload for payload in self._survivors() if payload is not newcomer]
        load = budget.Load(sum(p.demand.request for p in others), sum(p.used for p in others))
        if budget.why_never(policy, drawn, request) or budget.why_not_now(
            drawn, policy.warn_at, load, request
        ):
            self.note(newcomer, "refused")

    def review(self, payload: Payload) -> None:
        """After each look at it."""
        if payload.findings.would_have:
            return
        limit = limits.own_limit(self._context.policy, payload.demand)
        if limit and payload.used > limit:
            usage = self._payloads.measure(payload, exact=True)
            if usage.used > limit and not usage.is_in_doubt:
                self.note(payload, "memory_limit")
        if self._context.backend.pool_used() >= self._payloads.budget.limit:
            members = [shortage.Member(survivor.candidate, survivor.life) for survivor in self._survivors()]
            used = sum(member.candidate.used for member in members)
            for step in shortage.resolve(members, used, self._payloads.budget, 0, self._context.now()):
                self.note(self._payloads[step.id], "memory_limit" if step.cause == "own_limit" else "evicted")
