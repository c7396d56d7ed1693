"""A pilot's summary: from its manager's totals, or failing that from its journal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from pilotcg.base.units import MIB
from pilotcg.policy.keys import Policy
from pilotcg.wire import sums
from pilotcg.wire.documents import Entry, Factors, PilotSummary, Status, Sums

UNKNOWN = "unknown"


def from_status(status: Status) -> PilotSummary:
    totals = cast(Sums, {name: n for name, n in status["totals"].items() if name in Sums.__annotations__})
    factors, pool = Policy.of(status["policy"]).factors, status["pool"]
    return summary_of(status["pilot_id"], status["mode"], factors, pool["allocation"], pool["cpus"], totals)


def summary_of(
    id: str, mode: str, factors: Factors, allocation: int, cpus: float, totals: Sums
) -> PilotSummary:
    return {
        "schema": 1,
        "id": id,
        "site": UNKNOWN,
        "entry": "",
        "host": UNKNOWN,
        "mode": mode,
        **factors,
        "allocation": allocation,
        "cpus": cpus,
        "left_out": 0,
        **totals,
    }


def _mib_seconds(profile: Sequence[tuple[float, float]], seconds: float) -> float:
    points = [*profile, (max(seconds, profile[-1][0]), profile[-1][1])] if profile else []
    areas = ((end - start) * (low + high) / 2 for (start, low), (end, high) in zip(points, points[1:]))
    return sum(areas) / MIB


class FromJournal:
    """A journal does not know of the time before its first payload, or after its last."""

    def __init__(self, first: Entry) -> None:
        self._pool, self._mode = first["pool"], first["report"]["mode"] or UNKNOWN
        self._sums = cast(Sums, {**dict.fromkeys(Sums.__annotations__, 0), **sums.nothing()})
        self._busy: list[tuple[float, float]] = []  # spans with a payload, in order

    def add(self, entry: Entry) -> None:
        if entry["nested"]:
            return
        report, wall = entry["report"], entry["report"]["wall_seconds"] or 0
        sums.add_report(self._sums, report, is_nested=False)
        self._sums["booked_core_seconds"] += wall * entry["cpus"]
        self._sums["booked_mib_seconds"] += wall * (report["memory"]["request"] or 0) / MIB
        self._sums["used_mib_seconds"] += _mib_seconds(entry["profile"], wall)
        start, end = entry["ended_at"] - wall, entry["ended_at"]
        while self._busy and self._busy[-1][1] >= start and self._busy[-1][0] <= end:
            earlier = self._busy.pop()
            start, end = min(start, earlier[0]), max(end, earlier[1])
        self._busy.append((start, end))

    def summary(self) -> PilotSummary:
        pool, found = self._pool, self._sums
        found["started_at"] = min((start for start, _ in self._busy), default=0)
        found["seconds"] = max((end for _, end in self._busy), default=0) - found["started_at"]
        found["idle_seconds"] = max(0, found["seconds"] - sum(end - start for start, end in self._busy))
        return summary_of(pool["id"], self._mode, pool["factors"], pool["allocation"], pool["cpus"], found)
