"""A pilot's summary: from its manager's totals, or failing that from its journal."""

from __future__ import annotations

import collections

from pilotcg.base.units import MIB
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.wire.documents import Factors, PilotSummary, PlainEntry, Status
from pilotcg.wire.report import LOST_TO_A_SHORTAGE

UNKNOWN = "unknown"


def factors_of(policy: Policy) -> Factors:
    def name(factor: float) -> str:
        return "1" if policy.observe else "auto" if factor == AUTO else f"{factor:g}"

    return {
        "observing": policy.observe,
        "overbook": name(policy.overbook),
        "overbook_cpus": name(policy.overbook_cpus),
    }


def from_status(status: Status) -> PilotSummary:
    totals = status["totals"]
    return {
        "schema": 1,
        "id": status["pilot_id"],
        "site": UNKNOWN,
        "host": UNKNOWN,
        "mode": status["mode"],
        **factors_of(Policy.of(status["policy"])),
        "allocation": status["pool"]["allocation"],
        "cpus": status["pool"]["cpus"],
        "left_out": 0,
        "started_at": totals["started_at"],
        "seconds": totals["seconds"],
        "idle_seconds": totals["idle_seconds"],
        "booked_core_seconds": totals["booked_core_seconds"],
        "booked_mib_seconds": totals["booked_mib_seconds"],
        "used_mib_seconds": totals["used_mib_seconds"],
        "cpu_seconds": totals["cpu_seconds"],
        "cpu_seconds_finished": totals["cpu_seconds_finished"],
        "cpu_seconds_lost": totals["cpu_seconds_lost"],
        "outcomes": {str(name): count for name, count in totals["outcomes"].items()},
    }


def _mib_seconds(profile: list[tuple[float, float]], seconds: float) -> float:
    points = [*profile, (max(seconds, profile[-1][0]), profile[-1][1])] if profile else []
    return (
        sum((end - start) * (low + high) for (start, low), (end, high) in zip(points, points[1:])) / 2 / MIB
    )


class FromJournal:
    """A journal does not know of the time before its first payload, or after its last."""

    def __init__(self, first: PlainEntry) -> None:
        self._pool, self._mode = first["pool"], first["report"]["mode"]
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._outcomes = collections.Counter[str]()
        self._busy: list[tuple[float, float]] = []  # spans with a payload, in order

    def add(self, entry: PlainEntry) -> None:
        if entry["nested"]:
            return
        report, sums = entry["report"], self._sums
        outcome, cpu, wall = report["outcome"], report["cpu_seconds"] or 0, report["wall_seconds"] or 0
        self._outcomes[outcome] += 1
        sums["cores"] += wall * entry["cpus"]
        sums["booked"] += wall * report["memory"]["request"] / MIB
        sums["used"] += _mib_seconds(entry["profile"], wall)
        sums["cpu"] += cpu
        sums["lost" if outcome in LOST_TO_A_SHORTAGE else outcome] += cpu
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
        factors = pool.get("factors", fixed)
        return {
            "schema": 1,
            "id": pool["id"],
            "site": UNKNOWN,
            "host": UNKNOWN,
            "mode": self._mode,
            "observing": factors["observing"],
            "overbook": factors["overbook"],
            "overbook_cpus": factors["overbook_cpus"],
            "allocation": pool["allocation"],
            "cpus": pool["cpus"],
            "left_out": 0,
            "started_at": began,
            "seconds": seconds,
            "idle_seconds": max(0, seconds - sum(end - start for start, end in self._busy)),
            "booked_core_seconds": sums["cores"],
            "booked_mib_seconds": sums["booked"],
            "used_mib_seconds": sums["used"],
            "cpu_seconds": sums["cpu"],
            "cpu_seconds_finished": sums["exited"],
            "cpu_seconds_lost": sums["lost"],
            "outcomes": dict(self._outcomes),
        }
