"""The sums over a pilot's whole life, by which pilots are compared. Only this module changes them."""

from __future__ import annotations

from typing import Any, cast

from pilotcg.base.units import MIB
from pilotcg.wire.documents import Report, Totals
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, is_work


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


def add_report(totals: Totals, report: Report, *, is_nested: bool) -> None:
    """A nested payload's CPU time is part of its parent's."""
    outcome, cpu_seconds = report["outcome"], 0 if is_nested else report["cpu_seconds"] or 0
    totals["outcomes"][outcome] = totals["outcomes"].get(outcome, 0) + 1
    totals["cpu_seconds"] += cpu_seconds
    if is_work(report):
        totals["cpu_seconds_finished"] += cpu_seconds
    elif outcome in LOST_TO_A_SHORTAGE:
        totals["cpu_seconds_lost"] += cpu_seconds


def add_warning(totals: Totals) -> None:
    totals["warnings"] += 1


def note_peaks(totals: Totals, *, booked: int = 0, used: int = 0) -> None:
    totals["most_booked"] = max(totals["most_booked"], booked)
    totals["most_used"] = max(totals["most_used"], used)
