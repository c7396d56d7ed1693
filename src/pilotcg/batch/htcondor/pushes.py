"""When the collector must hear from the startd before its next periodic update, minutes away.

The startd reports each start and end by itself. It does not report a pilot that opens or closes for
another reason: use has changed, a factor was learnt, or a job is no longer barred.
HTCondor heeds such a push from 24.0.21, 24.12.21, 25.0.11 and 25.11 on, and earlier versions ignore it.
"""

from __future__ import annotations

from typing import NamedTuple

from pilotcg.batch.htcondor.openings import bookable_cpus, is_admitting, memory_for_slots
from pilotcg.wire.documents import Status

BURST = 3
SETTLING_SECONDS = 1.5  # a pilot is closed for a moment in each shortage
_SECONDS_PER_PUSH = 10.0
_NOTABLE_SHARE = 0.05


class _Offer(NamedTuple):
    """What decides a match, apart from what the startd's claims have booked."""

    gates: tuple[object, ...] = ()
    bookable: int = 0
    barred: frozenset[str] = frozenset()


class Pushes:
    def __init__(self) -> None:
        self._heard: _Offer | None = None
        self._stale_since: float | None = None
        self._credit, self._counted_at = float(BURST), 0.0

    def is_due(self, status: Status | None, now: float) -> bool:
        """Whether the collector should get the free slots' ads now. After True, the caller must send them."""
        offer, notable = _Offer(), 0.0
        if status:
            pool = status["pool"]
            kinds = {
                (each["class"], each["kind"], each["least_cpus"])
                for each in pool["openings"]
                if each["memory"]
            }
            gates = (pool["usable"], is_admitting(pool), bookable_cpus(pool), kinds)
            offer = _Offer(gates, memory_for_slots(status), frozenset(status["barred_jobs"]))
            notable = _NOTABLE_SHARE * pool["allocation"]
        earned = (now - self._counted_at) / _SECONDS_PER_PUSH
        self._credit, self._counted_at = min(BURST, self._credit + earned), now

        if heard := self._heard:
            # A job is barred just as it ends, and then the startd updates the collector by itself.
            self._heard = heard._replace(barred=heard.barred | offer.barred)
            is_as_large = abs(heard.bookable - offer.bookable) <= notable
            # A change that has passed is pushed too, since an update of the startd's own may have caught it.
            if self._stale_since is None:
                if heard.gates == offer.gates and is_as_large and heard.barred <= offer.barred:
                    return False
                self._stale_since = now
            if self._credit < 1 or now < self._stale_since + SETTLING_SECONDS:
                return False
        self._credit, self._heard, self._stale_since = self._credit - 1, offer, None
        return True
