"""Brings what any release stored into today's form. No other module knows of older ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from pilotcg.wire import shapes, sums
from pilotcg.wire.documents import Ended, Entry, PilotSummary, ReadableEntry


class _AsStored(dict[str, Any]):
    """A field that its writer did not have reads as None, and is not printed."""

    def __missing__(self, _: str) -> None:
        return None


def _with_plateaus(profile: Sequence[tuple[float, int]]) -> list[tuple[float, int]]:
    """A long time before a steep fall was a plateau, not a slope."""
    points: list[tuple[float, int]] = []
    for age, used in sorted(dict(profile).items()):
        if points and used < points[-1][1] / 2 and age > points[-1][0] + 1:
            points.append((age - 0.5, points[-1][1]))
        points.append((age, used))
    return points


def entry(stored: dict[str, Any]) -> Entry:
    """Raises Invalid if it is no journal entry."""
    shapes.parse(ReadableEntry, stored)
    report, pool = _AsStored(stored["report"]), _AsStored(stored["pool"])
    report["memory"] = _AsStored(report["memory"])
    if not pool["factors"]:  # 0.1.0, whose profiles have only the changes
        pool["factors"] = {"observing": False, "overbook": f"{pool['overbook']:g}", "overbook_cpus": "1"}
        stored["profile"] = _with_plateaus(stored["profile"])
    return cast(Entry, _AsStored(stored, report=report, pool=pool))


def summary(stored: dict[str, Any], entries: Sequence[Entry]) -> PilotSummary:
    """Raises Invalid if it is no pilot's summary."""
    if "timed_seconds" in stored:
        return shapes.parse(PilotSummary, stored)
    known: Ended = sums.nothing()
    for each in entries:
        sums.add_report(known, each["report"], is_nested=each["nested"])
    added = {
        name: cast(Any, known)[name]
        for name in ("cpu_seconds_lost_at_limit", "timed_seconds", "cpu_wait_seconds")
    }
    pilot = shapes.parse(PilotSummary, {"entry": "", **added, **stored})
    # 0.2.0 counted failed jobs as work, and until 0.3.0 nested payloads had outcomes of their own.
    not_work = known["cpu_seconds"] - known["cpu_seconds_finished"]
    pilot["cpu_seconds_finished"] = min(
        pilot["cpu_seconds_finished"], max(0, pilot["cpu_seconds"] - not_work)
    )
    for outcome in (each["report"]["outcome"] for each in entries if each["nested"]):
        pilot["outcomes"][outcome] = pilot["outcomes"].get(outcome, 0) - 1
    pilot["outcomes"] = {outcome: count for outcome, count in pilot["outcomes"].items() if count > 0}
    return pilot
