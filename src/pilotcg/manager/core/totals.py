"""The sums over a pilot's whole life, by which pilots are compared. `wire.sums` adds the ended payloads."""

from __future__ import annotations

from typing import Any, cast

from pilotcg.base.units import MIB
from pilotcg.wire.documents import Totals


def carry_on(saved: dict[str, Any], time_of_day: float) -> Totals:
    """The totals of a new manager, which may be the first."""
    first = {**dict.fromkeys(Totals.__annotations__, 0), "started_at": time_of_day, "outcomes": {}}
    totals: Any = {name: saved.get(name, value) for name, value in first.items()}
    totals["managers"] += 1
    return cast(Totals, totals)


def add_time(totals: Totals, seconds: float, booked: int, booked_cpus: float, used: int) -> None:
    totals["seconds"] += seconds
    totals["idle_seconds"] += 0 if booked else seconds
    totals["booked_core_seconds"] += seconds * booked_cpus
    totals["booked_mib_seconds"] += seconds * booked / MIB
    totals["used_mib_seconds"] += seconds * used / MIB


def note_peaks(totals: Totals, *, booked: int = 0, used: int = 0) -> None:
    totals["most_booked"] = max(totals["most_booked"], booked)
    totals["most_used"] = max(totals["most_used"], used)
