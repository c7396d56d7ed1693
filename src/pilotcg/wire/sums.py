"""The sums over ended payloads. The manager and every reader add them up here, so that they agree."""

from __future__ import annotations

from typing import Any, cast

from pilotcg.wire.documents import Ended, Report
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, is_work

_SECONDS = [name for name in Ended.__annotations__ if name != "outcomes"]


def nothing() -> Ended:
    return cast(Ended, {**dict.fromkeys(_SECONDS, 0.0), "outcomes": {}})


def add_run(sums: Ended, outcome: str, cpu_seconds: float, *, is_work: bool) -> None:
    sums["outcomes"][outcome] = sums["outcomes"].get(outcome, 0) + 1
    sums["cpu_seconds"] += cpu_seconds
    if is_work:
        sums["cpu_seconds_finished"] += cpu_seconds
    elif outcome in LOST_TO_A_SHORTAGE:
        sums["cpu_seconds_lost"] += cpu_seconds
    elif outcome == "memory_limit":
        sums["cpu_seconds_lost_at_limit"] += cpu_seconds


def add_wait(sums: Ended, seconds: float | None, waited: float | None) -> None:
    if seconds and waited is not None:
        sums["timed_seconds"] += seconds
        sums["cpu_wait_seconds"] += min(waited, seconds)


def add_report(sums: Ended, report: Report, *, is_nested: bool) -> None:
    """A nested payload is a part of its parent."""
    if not is_nested:
        add_run(sums, report["outcome"], report["cpu_seconds"] or 0, is_work=is_work(report))
        add_wait(sums, report["wall_seconds"], report["cpu_wait_seconds"])


def add(sums: Ended, more: Ended) -> None:
    ours, theirs = cast(Any, sums), cast(Any, more)
    for name in _SECONDS:
        ours[name] += theirs[name]
    for outcome, count in more["outcomes"].items():
        sums["outcomes"][outcome] = sums["outcomes"].get(outcome, 0) + count


def slowdown(sums: Ended) -> float | None:
    """How many times as long the payloads took because they waited for cores."""
    unhindered = sums["timed_seconds"] - sums["cpu_wait_seconds"]
    return round(sums["timed_seconds"] / unhindered, 3) if unhindered > 0 else None
