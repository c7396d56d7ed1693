"""When the collector must hear from the startd before its next periodic update, minutes away.

The startd reports each start and end by itself. It does not report a pilot that opens or closes for
another reason: use has changed, a factor was learnt, or a job is no longer barred.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from pilotcg.wire.documents import Status

BURST = 3
SETTLING_SECONDS = 1.5  # a pilot is closed for a moment in each shortage
_SECONDS_PER_PUSH = 10.0
_SECONDS_PER_AD = 0.5
_NOTABLE_SHARE = 0.05


def heeds_cron(version: str) -> bool:
    """Whether this HTCondor sends the slots that a cron job's `update:true` applies to."""
    found = tuple(map(int, re.findall(r"\d+", version)[:3]))
    fixes = ((24, 0, 21), (24, 12, 21), (25, 0, 11))
    return found >= (25, 11) or any(found[:2] == fix[:2] and found >= fix for fix in fixes)


class _Offer(NamedTuple):
    """What decides a match, apart from what is booked."""

    gates: tuple[object, ...] = ()
    bookable: int = 0
    barred: frozenset[str] = frozenset()


class Pushes:
    def __init__(self, *, sends_every_slot: bool) -> None:
        self._sends_every_slot = sends_every_slot
        self._heard: _Offer | None = None
        self._stale_since: float | None = None
        self._credit, self._counted_at = float(BURST), 0.0

    def is_due(self, status: Status | None, now: float) -> bool:
        """True obliges the caller to push."""
        offer, notable, ads = _Offer(), 0.0, 1
        if status:
            pool = status["pool"]
            cores = int(pool["cpus"] * (pool["overbook_cpus"] or 0) + 0.01)
            gates = (pool["usable"], pool.get("admitting"), cores)
            offer = _Offer(gates, pool["bookable"] - pool["leftovers"], frozenset(status["barred_jobs"]))
            notable = _NOTABLE_SHARE * pool["allocation"]
            ads += len(status["payloads"]) * self._sends_every_slot
        earned = (now - self._counted_at) / max(_SECONDS_PER_PUSH, ads * _SECONDS_PER_AD)
        self._credit, self._counted_at = min(BURST, self._credit + earned), now

        if heard := self._heard:
            # A bar begins as its job ends, so the startd reports it.
            self._heard = heard._replace(barred=heard.barred | offer.barred)
            if (
                heard.gates == offer.gates
                and abs(heard.bookable - offer.bookable) <= notable
                and heard.barred <= offer.barred
            ):
                self._stale_since = None
                return False
            self._stale_since = now if self._stale_since is None else self._stale_since
            if self._credit < 1 or now < self._stale_since + SETTLING_SECONDS:
                return False
        self._credit, self._heard, self._stale_since = self._credit - 1, offer, None
        return True
