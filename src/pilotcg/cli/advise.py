"""pilotcg advise"""

from __future__ import annotations

import json

import attrs

from pilotcg.analysis import advice
from pilotcg.analysis.reader import entries_in
from pilotcg.analysis.replay import Forecast, Slot
from pilotcg.base.text import tell
from pilotcg.base.units import format_size, parse_size
from pilotcg.cli import plots, terminal
from pilotcg.cli.parsing import Parser, checked

_HEADERS = (">OVERBOOK", ">CPUS", ">PAYLOADS/HOUR", ">GAIN", ">EVICTIONS", ">PAUSES", ">WORK LOST")


def parser() -> Parser:
    result = Parser(
        "advise",
        "Replay recorded payloads through the manager's own code, at several factors for memory and cores and with\n"
        "auto. It assumes that payloads are always waiting, and that an evicted one starts over.",
        "pilotcg advise journal.jsonl",
        "pilotcg advise --swap 8G --plot gain.svg logs/",
    )
    add = result.add_argument
    add("journals", metavar="JOURNAL", nargs="+", help="a journal, a glidein's log, or a directory of them")
    add("--swap", metavar="SIZE", type=checked(parse_size), help="also replay pausing, with this much swap")
    add("--plot", metavar="FILE", help="draw the gain and the loss; needs matplotlib")
    add("--json", action="store_true", help="print JSON")
    return result


def _document(payloads: int, slot: Slot | None, found: advice.Advice | None) -> dict[str, object]:
    if not (slot and found):
        absent = dict.fromkeys(("slot", "recommended", "recommended_with_cpus", "auto", "auto_pause"))
        return {"schema": 1, "payloads": payloads, "forecasts": [], "cpu_forecasts": [], **absent}
    best = advice.recommend(found.forecasts + found.cpu_forecasts)
    return {
        "schema": 1,
        "payloads": payloads,
        "slot": attrs.asdict(slot),
        **attrs.asdict(found),
        "recommended": advice.recommend(found.forecasts).overbook,
        "recommended_with_cpus": {"overbook": best.overbook, "overbook_cpus": best.overbook_cpus},
    }


def _print(payloads: int, slot: Slot, found: advice.Advice) -> None:
    def factor(value: float | None) -> str:
        return "auto" if value is None else f"{value:.2f}"

    base = found.forecasts[0].cores_at_work or 1
    best = advice.recommend(found.forecasts + found.cpu_forecasts)
    print(f"{payloads} payloads, replayed in {format_size(slot.allocation)} with {slot.cpus:g} CPUs\n")
    table = terminal.table(*_HEADERS)
    rows: list[Forecast | None] = [*found.forecasts, *found.cpu_forecasts, found.auto, found.auto_pause]
    for row in filter(None, rows):
        table.add_row(
            factor(row.overbook),
            factor(row.overbook_cpus),
            f"{row.payloads_per_hour:.1f}",
            f"{row.cores_at_work / base - 1:+.0%}",
            str(row.evictions),
            str(row.pauses) if row is found.auto_pause else "-",
            f"{row.work_lost:.1%}",
            style="bold" if row is best else "",
        )
    terminal.console().print(table)
    print(
        f"\nRecommended: overbook: {best.overbook:g}, overbook_cpus: {best.overbook_cpus:g}\n"
        f"These are the lowest fixed factors with nearly all of the gain, among those that lose at most "
        f"{advice.MOST_WORK_LOST:.0%} of the work.\nThe gain is in finished core-hours while jobs are queued. "
        "Unlike a fixed factor, auto follows a workload that changes."
    )


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    figure = plots.new_figure(options.plot) if options.plot else None
    with terminal.progress() as bar:
        runs, slot = advice.sample(
            entries_in(options.journals, lambda files: bar.track(files, description="reading")),
            lambda count: tell(f"left out {count} payloads, too large for the commonest kind of pilot"),
        )
        task = bar.add_task("replaying", total=len(advice.FACTORS) + 3 * len(advice.CPU_FACTORS) + 2)
        found = None
        if slot and len(runs) >= advice.FEWEST_RUNS:
            found = advice.advise(runs, slot, options.swap, lambda: bar.advance(task))
    if options.json:
        print(json.dumps(_document(len(runs), slot, found)))
    elif slot and found:
        _print(len(runs), slot, found)
    else:
        print(
            f"There is too little data: {len(runs)} payloads ran to their own end, and a replay needs "
            f"{advice.FEWEST_RUNS}. Add the journals of more pilots."
        )
    if figure and found:
        plots.draw_advice(figure, found, options.plot)
    elif figure:
        tell(f"there is nothing to draw, so {options.plot} was not written")
    return 0
