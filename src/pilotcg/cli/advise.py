"""pilotcg advise"""

from __future__ import annotations

import collections
import json
import statistics
from typing import Any

import attrs

from pilotcg.base.units import format_size
from pilotcg.cli import terminal
from pilotcg.cli.history import read_entries
from pilotcg.cli.parsing import Parser
from pilotcg.decide import replay
from pilotcg.wire.documents import Entry

_MOST_RUNS = 2000  # the latest; more would slow the replay without changing its answer


def parser() -> Parser:
    result = Parser(
        "advise",
        "Replay recorded memory use through the admission and eviction policy, at several overbooking\n"
        "factors. It assumes that payloads are always waiting, and that an evicted one starts over.",
        "pilotcg advise journal.jsonl",
        "pilotcg advise --json saved/*/journal.jsonl",
    )
    result.add_argument("journals", metavar="JOURNAL", nargs="+", help="a journal file or a state directory")
    result.add_argument("--json", action="store_true", help="print JSON")
    return result


def _as_run(entry: Entry) -> replay.Run | None:
    """An evicted payload's record is cut short; its rerun stands for it."""
    report = entry["report"]
    ran_its_course = report["outcome"] in ("exited", "signaled", "memory_limit") and not entry["nested"]
    if not (
        ran_its_course
        and report["wall_seconds"]
        and report["wall_seconds"] > 0
        and report["memory"]["request"]
        and report["memory"]["request"] > 0
    ):
        return None
    points = dict(sorted(entry["profile"])) or {0.0: report["memory"]["peak"] or 0}
    return replay.Run(
        request=report["memory"]["request"],
        priority=entry["priority"],
        seconds=report["wall_seconds"],
        cpu_seconds=max(0, report["cpu_seconds"] or 0),
        times=tuple(points),
        uses=tuple(points.values()),
        succeeded=report["outcome"] == "exited",
    )


def _commonest_slot(entries: list[Entry]) -> replay.Slot | None:
    pools = [
        entry["pool"]
        for entry in entries
        if min(entry["pool"]["allocation"], entry["pool"]["limit"], entry["pool"]["cpus"]) > 0
    ]
    if not pools:
        return None
    shape, _ = collections.Counter((pool["allocation"], pool["cpus"]) for pool in pools).most_common(1)[0]
    alike = [pool for pool in pools if (pool["allocation"], pool["cpus"]) == shape]
    limit = statistics.median_low(pool["limit"] for pool in alike)
    return replay.Slot(shape[0], limit, shape[1], alike[-1]["admit_below"])


def advise(entries: list[Entry]) -> dict[str, Any]:
    slot = _commonest_slot(entries)
    runs = [run for run in map(_as_run, entries) if run and slot and run.request <= slot.allocation][
        -_MOST_RUNS:
    ]
    advice: dict[str, Any] = {
        "schema": 1,
        "payloads": len(runs),
        "slot": None,
        "forecasts": [],
        "recommended": None,
    }
    if slot and len(runs) >= replay.FEWEST_RUNS:
        forecasts = [replay.replay(runs, slot, factor) for factor in replay.FACTORS]
        advice.update(
            slot=attrs.asdict(slot),
            forecasts=list(map(attrs.asdict, forecasts)),
            recommended=replay.recommend(forecasts).overbook,
        )
    return advice


def _print(advice: dict[str, Any]) -> None:
    if advice["recommended"] is None:
        print(
            f"There is too little data: {advice['payloads']} payloads ran to their own end, and a replay needs "
            f"{replay.FEWEST_RUNS}. Add the journals of more pilots."
        )
        return
    slot, base = advice["slot"], advice["forecasts"][0]["payloads_per_hour"] or 1
    print(
        f"{advice['payloads']} payloads, replayed in {format_size(slot['allocation'])} with {slot['cpus']:g} CPUs\n"
    )
    table = terminal.table(">OVERBOOK", ">PAYLOADS/HOUR", ">GAIN", ">EVICTIONS", ">WORK LOST")
    for row in advice["forecasts"]:
        table.add_row(
            f"{row['overbook']:.2f}",
            f"{row['payloads_per_hour']:.1f}",
            f"{row['payloads_per_hour'] / base - 1:+.0%}",
            str(row["evictions"]),
            f"{row['work_lost']:.1%}",
            style="bold" if row["overbook"] == advice["recommended"] else "",
        )
    terminal.console().print(table)
    print(
        f"\nRecommended: overbook: {advice['recommended']:g}\nIt is the lowest factor with nearly all of the gain, "
        f"among those that lose at most {replay.MOST_WORK_LOST:.0%} of the work."
    )


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    advice = advise(read_entries(options.journals))
    if options.json:
        print(json.dumps(advice))
    else:
        _print(advice)
    return 0
