"""A pilot's summary: from its manager's totals, or failing that from its journal."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from pilotcg.base.units import MIB
from pilotcg.policy.keys import Policy
from pilotcg.wire.documents import Entry, Factors, PilotSummary, Status, Sums
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, is_work

UNKNOWN = "unknown"


def from_status(status: Status) -> PilotSummary:
    totals: Any = status["totals"]
    sums: Sums = {name: totals[name] for name in Sums.__annotations__}  # type: ignore[assignment]
    factors, pool = Policy.of(status["policy"]).factors, status["pool"]
    return _summary(status["pilot_id"], status["mode"], factors, pool["allocation"], pool["cpus"], sums)


def _summary(id: str, mode: str, factors: Factors, allocation: int, cpus: float, sums: Sums) -> PilotSummary:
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
        **sums,
    }


def _mib_seconds(profile: Sequence[tuple[float, float]], seconds: float) -> float:
    points = [*profile, (max(seconds, profile[-1][0]), profile[-1][1])] if profile else []
    areas = ((end - start) * (low + high) / 2 for (start, low), (end, high) in zip(points, points[1:]))
    return sum(areas) / MIB


class FromJournal:
    """A journal does not know of the time before its first payload, or after its last."""

    def __init__(self, first: Entry) -> None:
        self._pool, self._mode = first["pool"], first["report"]["mode"] or UNKNOWN
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._outcomes = collections.Counter[str]()
        self._busy: list[tuple[float, float]] = []  # spans with a payload, in order

    def add(self, entry: Entry) -> None:
        if entry["nested"]:
            return
        report, sums = entry["report"], self._sums
        outcome, cpu, wall = report["outcome"], report["cpu_seconds"] or 0, report["wall_seconds"] or 0
        self._outcomes[outcome] += 1
        sums["cores"] += wall * entry["cpus"]
        sums["booked"] += wall * (report["memory"]["request"] or 0) / MIB
        sums["used"] += _mib_seconds(entry["profile"], wall)
        sums["cpu"] += cpu
        sums["finished" if is_work(report) else "lost" if outcome in LOST_TO_A_SHORTAGE else "other"] += cpu
        start, end = entry["ended_at"] - wall, entry["ended_at"]
        while self._busy and self._busy[-1][1] >= start and self._busy[-1][0] <= end:
            earlier = self._busy.pop()
            start, end = min(start, earlier[0]), max(end, earlier[1])
        self._busy.append((start, end))

    def summary(self) -> PilotSummary:
        pool, sums = self._pool, self._sums
        began = min((start for start, _ in self._busy), default=0)
        seconds = max((end for _, end in self._busy), default=0) - began
        fixed: Factors = {"observing": False, "overbook": f"{pool['overbook']:g}", "overbook_cpus": "1"}
        found: Sums = {
            "started_at": began,
            "seconds": seconds,
            "idle_seconds": max(0, seconds - sum(end - start for start, end in self._busy)),
            "booked_core_seconds": sums["cores"],
            "booked_mib_seconds": sums["booked"],
            "used_mib_seconds": sums["used"],
            "cpu_seconds": sums["cpu"],
            "cpu_seconds_finished": sums["finished"],
            "cpu_seconds_lost": sums["lost"],
            "outcomes": dict(self._outcomes),
        }
        factors = pool.get("factors", fixed)
        return _summary(pool["id"], self._mode, factors, pool["allocation"], pool["cpus"], found)
