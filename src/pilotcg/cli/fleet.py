"""pilotcg fleet"""

from __future__ import annotations

import json
import os

from pilotcg.analysis import fleet
from pilotcg.analysis.reader import Reader
from pilotcg.base.text import printable, tell
from pilotcg.cli import plots, terminal
from pilotcg.cli.parsing import Parser
from pilotcg.errors import PilotcgError

_MOST_OWNERS = 10
_FIGURES = ("PILOTS", "JOBS", "CORE-H", "WORK", "BOOKED", "IDLE", "MEMORY", "LOST", "EVICT", "LIMIT")


def parser() -> Parser:
    result = Parser(
        "fleet",
        "Sum up the journals that pilots packed into their logs, and compare overbooked pilots with the others.",
        "pilotcg fleet /var/log/gwms-factory/client/",
        "pilotcg fleet --by factor --plot fleet.svg logs/",
    )
    add = result.add_argument
    add("logs", metavar="FILE", nargs="+", help="a glidein's log, a journal, or a directory of them")
    add("--by", choices=("site", "owner", "factor"), default="site", help="what each row is (default: site)")
    add("--plot", metavar="FILE", help="draw the work done and the memory used; needs matplotlib")
    add("--json", action="store_true", help="print JSON")
    return result


def _share(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:.{digits}%}"


def _counted(counts: dict[str, int]) -> str:
    return printable(", ".join(f"{count} {name}" for name, count in counts.items()) or "none")


def verdict(found: fleet.Comparison) -> str:
    pilots = f"{found.overbooked_pilots} overbooked and {found.baseline_pilots} baseline pilots"
    if found.gain is None or found.low is None or found.high is None:
        return (
            f"There is too little data to say whether overbooking pays: {pilots} can be compared. It takes "
            f"{fleet.FEWEST_PILOTS} of each that finished work, at sites with at least {fleet.FEWEST_AT_A_SITE} of each "
            "in the same period."
        )
    answer = "It costs work." if found.high < 0 else "That is too little data to tell."
    answer = "It pays." if found.low > 0 else answer
    return (
        f"Overbooking changed the work per allocated core-hour by {found.gain:+.1%} "
        f"(95% interval {found.low:+.1%} to {found.high:+.1%}; {pilots}, compared site by site). {answer}"
    )


def _print(found: fleet.Fleet, by: str) -> None:
    console, whole = terminal.console(), fleet.row("all", found.whole)
    table = terminal.table(by.upper(), *(f">{name}" for name in _FIGURES), "MODES")
    # In a narrow terminal, text wraps and figures stay whole.
    for column in (table.columns[0], table.columns[-1]):
        column.no_wrap, column.overflow = False, "fold"
        column.min_width = len("observing")
    for row in found.rows(by) + [whole] * (by != "owner"):
        table.add_row(
            printable(row.name),
            str(row.pilots),
            str(row.payloads),
            f"{row.core_hours:.{0 if row.core_hours >= 100 else 2}f}",
            "-" if row.work_per_core_hour is None else f"{row.work_per_core_hour:.2f}",
            *map(_share, (row.cores_booked, row.idle, row.memory_used_of_booked)),
            _share(row.work_lost, 1),
            *(str(row.outcomes.get(outcome, 0)) for outcome in ("evicted", "memory_limit")),
            _counted(row.modes),
            style="bold" if row is whole else "",
        )
    console.print(table)
    cores, memory = ("booked", "peaks over requests") if by == "owner" else ("allocated", "used over booked")
    print(f"\nWORK: CPU hours of the jobs that exited, per {cores} core-hour. MEMORY: {memory}.")
    print(f"Outcomes: {_counted(whole.outcomes)}\n")
    if mismatches := found.mismatches(_MOST_OWNERS):
        owners = terminal.table("FURTHEST FROM THEIR REQUESTS", ">JOBS", ">PEAK/REQUEST", ">UNUSED GiB-HOURS")
        for each in mismatches:
            share, unused = _share(each.peak_of_request), f"{each.unused_gib_hours:.2f}"
            owners.add_row(terminal.line(each.owner), str(each.payloads), share, unused)
        console.print(owners, "")
    print(verdict(found.comparison()))


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    figure = plots.new_figure(options.plot) if options.plot else None
    for path in options.logs:
        if not os.path.exists(path):
            raise PilotcgError(f"there is no {path}. Name a glidein's standard error, or a directory of them")
    reader, found = Reader(options.logs, with_series=False), fleet.Fleet()
    with terminal.progress() as bar:
        found.add_all(reader.read(bar.track(reader.files, description="reading")))
    tell(*reader.complaints())
    if not found.whole.pilots:
        advice = "Name a journal.jsonl, or logs that `pilotcg stop --print-journal` wrote to"
        raise PilotcgError(f"found no journal. {advice}")
    if left_out := found.entries_left_out:
        tell(f"{left_out} payloads have no entry in their log, so the owners' figures lack them")
    if options.json:
        document = {
            "schema": 1,
            "by": options.by,
            "total": fleet.row("all", found.whole)._asdict(),
            "groups": [row._asdict() for row in found.rows(options.by)],
            "comparison": found.comparison()._asdict(),
            "mismatches": [each._asdict() for each in found.mismatches(_MOST_OWNERS)],
            "logs_left_out": +reader.flaws,
            "entries_left_out": found.entries_left_out + reader.torn_lines,
        }
        print(json.dumps(document))
    else:
        _print(found, options.by)
    if figure:
        plots.draw_fleet(figure, found.rows(options.by), options.plot)
    return 0
