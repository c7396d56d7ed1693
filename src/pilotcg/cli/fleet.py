"""pilotcg fleet"""

from __future__ import annotations

import json
import os

from pilotcg.analysis import comparison, fleet, tally
from pilotcg.analysis.reader import Reader
from pilotcg.base.text import printable, tell
from pilotcg.cli import plots, terminal
from pilotcg.cli.parsing import Parser
from pilotcg.errors import PilotcgError
from pilotcg.wire import label

_MOST_OWNERS = 10
_WIDE = 110
_ONLY_IF_WIDE = ("BOOKED", "IDLE", "MODES")


def parser() -> Parser:
    result = Parser(
        "fleet",
        "Sum up pilots, from their logs or from HTCondor's job history, and compare the overbooked ones with\n"
        "the others.",
        "pilotcg fleet --by factor --plot fleet.svg logs/",
        "(condor_q -allusers -long; condor_history -long) | pilotcg fleet --by entry -",
    )
    add = result.add_argument
    add("logs", metavar="FILE", nargs="*", help="a log, a journal, job history, a directory, or - for a pipe")
    add("--by", choices=fleet.GROUPINGS, default="site", help="what each row is (default: site)")
    add("--plot", metavar="FILE", help="draw the work done and the memory used; needs matplotlib")
    add("--json", action="store_true", help="print JSON")
    return result


def _share(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:.{digits}%}"


def _counted(counts: dict[str, int]) -> str:
    return printable(", ".join(f"{count} {name}" for name, count in counts.items()) or "none")


def verdict(found: comparison.Comparison) -> str:
    pilots = f"{found.overbooked_pilots} overbooked and {found.baseline_pilots} baseline pilots"
    if found.gain is None or found.low is None or found.high is None:
        return (
            f"There is too little data to say whether overbooking pays. A comparison has only {pilots}. It takes "
            f"{comparison.FEWEST_PILOTS} of each that finished work, "
            f"at sites with at least {comparison.FEWEST_AT_A_SITE} of each "
            "in the same period."
        )
    answer = "It costs work." if found.high < 0 else "That is too little data to tell."
    answer = "It pays." if found.low > 0 else answer
    return (
        f"Overbooking changed the work per allocated core-hour by {found.gain:+.1%} "
        f"(95% interval {found.low:+.1%} to {found.high:+.1%}; {pilots}, compared site by site). {answer}"
    )


def _cells(row: tally.Row) -> dict[str, str]:
    return {
        "PILOTS": str(row.pilots),
        "DIED": str(row.pilots_lost),
        "JOBS": str(row.payloads),
        "CORE-H": f"{row.core_hours:.{0 if row.core_hours >= 100 else 2}f}",
        "WORK": "-" if row.work_per_core_hour is None else f"{row.work_per_core_hour:.2f}",
        "BOOKED": _share(row.cores_booked),
        "IDLE": _share(row.idle),
        "MEMORY": _share(row.memory_used_of_booked),
        "LOST": _share(row.work_lost, 1),
        "EVICT": str(row.outcomes.get("evicted", 0)),
        "LIMIT": str(row.outcomes.get("memory_limit", 0)),
        "REFUSED": str(row.refusals),
        "MODES": _counted(row.modes),
    }


def _print_overruns(found: fleet.Fleet) -> None:
    owners = sorted(found.tallies["owner"].items(), key=lambda item: -item[1].over_request)
    counts = {f"of {owner}": sums.over_request for owner, sums in owners[:_MOST_OWNERS] if sums.over_request}
    if total := sum(sums.over_request for _, sums in owners):
        print(
            f"Enforcement would have killed {total} observed jobs for passing their request: {_counted(counts)}."
        )
        print("`pilotcg advise` gives the headroom that would save them.\n")


def _print(found: fleet.Fleet, by: str) -> None:
    console, whole = terminal.console(), tally.row("all", found.whole)
    _print_overruns(found)
    shown = [name for name in _cells(whole) if console.width >= _WIDE or name not in _ONLY_IF_WIDE]
    table = terminal.table(by.upper(), *(name if name == "MODES" else f">{name}" for name in shown))
    for column in (each for each in table.columns if each.justify == "left"):  # figures stay whole
        column.no_wrap, column.overflow, column.min_width = False, "fold", len("observing")
    for row in found.rows(by) + [whole] * (by != "owner"):
        table.add_row(printable(row.name), *map(_cells(row).get, shown), style="bold" if row is whole else "")
    console.print(table)
    cores, memory = ("booked", "peaks over requests") if by == "owner" else ("allocated", "used over booked")
    print(f"\nWORK: CPU hours of the jobs that succeeded, per {cores} core-hour. MEMORY: {memory}.")
    print(
        "DIED: pilots that were lost. LOST: the CPU time of jobs that were evicted or killed at their limit."
    )
    print(f"Outcomes: {_counted(whole.outcomes)}\n")
    if mismatches := found.mismatches(_MOST_OWNERS):
        owners = terminal.table("FURTHEST FROM THEIR REQUESTS", ">JOBS", ">PEAK/REQUEST", ">UNUSED GiB-HOURS")
        for each in mismatches:
            share, unused = _share(each.peak_of_request), f"{each.unused_gib_hours:.2f}"
            owners.add_row(terminal.line(each.owner), str(each.payloads), share, unused)
        console.print(owners, "")
    print(verdict(found.comparison()))


def _read(paths: list[str]) -> tuple[Reader, fleet.Fleet]:
    for path in paths:
        if path != "-" and not os.path.exists(path):
            raise PilotcgError(f"there is no {path}. Name a glidein's standard error, or a directory of them")
    reader, found = Reader(paths, with_series=False), fleet.Fleet()
    with terminal.reading(reader):
        for record in reader.read_with_history():
            found.add(record)
    found.finish()
    tell(*reader.complaints())
    unlabelled = found.traces.unlabelled_jobs
    if found.still_running:
        tell(f"left out {found.still_running} pilots that still run jobs")
    if unlabelled and not (found.whole.pilots or found.still_running):
        raise PilotcgError(
            "no job in this history names its pilot. On each HTCondor schedd, add "
            f"{label.ATTRIBUTE} to SYSTEM_JOB_MACHINE_ATTRS, and set SYSTEM_JOB_MACHINE_ATTRS_HISTORY_LENGTH = 10"
        )
    if not (found.whole.pilots or found.still_running):
        advice = "Name a journal.jsonl, or logs that `pilotcg stop --print-journal` wrote to"
        raise PilotcgError(f"found no journal. {advice}")
    if unlabelled:
        tell(f"left out {unlabelled} jobs that did not run in a pilot with pilotcg")
    if left_out := found.entries_left_out:
        tell(f"{left_out} payloads have no entry in their log, so the owners' figures lack them")
    return reader, found


def main(arguments: list[str]) -> int:
    options = parser().parse_intermixed_args(arguments)
    figure = plots.new_figure(options.plot) if options.plot else None
    reader, found = _read(terminal.files_or_pipe(options.logs, "fleet"))
    if options.json:
        whole = tally.row("all", found.whole)
        document = {
            "schema": 1,
            "by": options.by,
            "total": whole._asdict(),
            "groups": [row._asdict() for row in found.rows(options.by)],
            "pilots_lost": whole.pilots_lost,
            "refusals": whole.refusals,
            "comparison": found.comparison()._asdict(),
            "mismatches": [each._asdict() for each in found.mismatches(_MOST_OWNERS)],
            "logs_left_out": +reader.flaws,
            "entries_left_out": found.entries_left_out + reader.torn_lines,
        }
        print(json.dumps(document))
    else:
        _print(found, options.by)
    if figure:
        plots.draw_fleet(figure, found, options.by, options.plot)
    return 0
