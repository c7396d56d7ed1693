"""Sums what the pilot had booked and in use over time, so that pilots can be compared."""

from __future__ import annotations

from pilotcg.base.units import MIB
from pilotcg.manager.context import Context
from pilotcg.manager.payloads import Payloads


class Meter:
    def __init__(self, context: Context, payloads: Payloads) -> None:
        self._context, self._payloads = context, payloads
        self._read_at = context.now()

    def read(self) -> None:
        context, payloads, totals = self._context, self._payloads, self._context.totals
        now = context.now()
        seconds, self._read_at = now - self._read_at, now
        totals["seconds"] += seconds
        if payloads:
            totals["booked_core_seconds"] += seconds * payloads.booked_cpus
            totals["booked_mib_seconds"] += seconds * payloads.booked / MIB
            totals["used_mib_seconds"] += (
                seconds * sum(payload.used for payload in payloads.top_level()) / MIB
            )
        else:
            totals["idle_seconds"] += seconds
        context.save()
