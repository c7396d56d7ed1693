"""Warns the payloads that asked for it, and works their brakes."""

from __future__ import annotations

import time

from pilotcg.backends.base import Spec
from pilotcg.linux.proc import Process
from pilotcg.manager import reporting
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.policy import warnings
from pilotcg.policy.budget import whole_pages
from pilotcg.policy.warnings import Phase
from pilotcg.units import MIB, format_size

_HOOK_MEMORY = (32 * MIB, 256 * MIB)
_VICTIMS_ALLOWANCE = 16 * MIB


class Warner:
    def __init__(self, pilot: Pilot) -> None:
        self._pilot = pilot

    def _brake(self, payload: Payload, level: int | None) -> None:
        payload.enclosure.set_brake(level, lambda: self._on_brake(payload))

    def _on_brake(self, payload: Payload) -> None:
        if payload.phase is Phase.ARMED:
            payload.measure()
            self.review(payload)

    def set_phase(self, payload: Payload, phase: Phase) -> None:
        if payload.wants_warning:
            payload.phase_name = phase.value
            self._brake(
                payload, warnings.brake_for(phase, self._pilot.limit_of(payload), self._pilot.policy.warn_at)
            )

    def had_grace(self, payload: Payload, at_least: float | None = None) -> bool:
        """Whether its whole grace has passed, or `at_least` seconds of it."""
        grace = min(self._pilot.policy.grace, at_least or self._pilot.policy.grace)
        return payload.warned_at is None or time.monotonic() >= payload.warned_at + grace

    def _hook_seconds(self, payload: Payload) -> float:
        """A frozen payload cannot handle its signal, so a hook leaves it half of the grace."""
        return self._pilot.policy.grace / (2 if payload.warn_signal else 1)

    def review(self, payload: Payload) -> None:
        """Act on the payload's latest measurement."""
        if not payload.wants_warning or payload.is_ending:
            return
        if payload.is_frozen and self.had_grace(payload, self._hook_seconds(payload)):
            self.dismiss_aide(payload)
        if payload.is_doomed:
            return
        limit, used = self._pilot.limit_of(payload), payload.usage.used
        phase = warnings.next_phase(
            payload.phase, used, limit, self._pilot.policy.warn_at, grace_is_over=self.had_grace(payload)
        )
        if phase is payload.phase:
            return
        if phase is Phase.WARNED:
            self._warn(payload, "limit", f"using {format_size(used)} of its {format_size(limit)}")
        self.set_phase(payload, phase)
        self._pilot.save(payload)
        self._pilot.changed()

    def warn_of_eviction(self, payload: Payload) -> None:
        """Its grace is spent under its own brake: the pool's would slow every other payload too."""
        if payload.phase is not Phase.WARNED:
            self._warn(payload, "eviction", "about to be evicted")
        budget = self._pilot.budget
        allowance = min(_VICTIMS_ALLOWANCE, (budget.last_call - budget.limit) // 2)
        self._brake(payload, whole_pages(payload.usage.used + allowance) or None)

    def _warn(self, payload: Payload, reason: str, text: str) -> None:
        if payload.wants_hook:
            payload.is_frozen = True
            self._pilot.save(payload)
            payload.enclosure.freeze(True)
        pids = payload.enclosure.pids()
        payload.warnings += 1
        payload.warned_at, payload.warned_of = time.monotonic(), payload.intent or "own_limit"
        payload.notify(
            {
                "event": "warning",
                "reason": reason,
                "used": payload.usage.used,
                "limit": self._pilot.limit_of(payload),
                "grace": self._pilot.policy.grace,
                "hook_seconds": self._hook_seconds(payload),
                "pids": pids,
            }
        )
        payload.largest = reporting.largest_processes(pids) or payload.largest
        payload.next_look.within(0.05)
        self._pilot.totals.warnings += 1
        self._pilot.announce(f"warned: {text}", payload)

    def confine_aide(self, payload: Payload, process: Process) -> None:
        """A hook or a salvage runs in the pool, under a limit, so that it cannot spend the pilot's reserve."""
        if payload.aide:
            self._pilot.dispose_of(payload.aide)
        budget, (least, most) = self._pilot.budget, _HOOK_MEMORY
        limit = max(least, min(most, budget.backstop - budget.limit))
        if payload.ended is not None:  # its booking is still held, and a copy may go to tmpfs
            limit = max(limit, min(most, self._pilot.limit_of(payload)))
        above = payload.parent.enclosure if payload.parent else None
        spec = Spec(
            f"{process.pid}-{process.start}-aide", whole_pages(limit), payload.weight, process, None, above
        )
        payload.aide = self._pilot.backend.enclosure(spec)
        payload.aide.confine()
        payload.next_look.within(0.01)

    def dismiss_aide(self, payload: Payload) -> None:
        if payload.aide:
            aide, payload.aide = payload.aide, None
            aide.kill()
            self._pilot.dispose_of(aide)
        if payload.is_frozen:
            payload.enclosure.freeze(False)
            payload.is_frozen = False
            self._pilot.save(payload)
