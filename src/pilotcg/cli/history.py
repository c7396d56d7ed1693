"""pilotcg history"""

from __future__ import annotations

import collections
import json
import os
import statistics

from rich.console import Console
from rich.text import Text

from pilotcg.base.text import printable, tell
from pilotcg.base.units import format_duration, format_size
from pilotcg.cli import terminal
from pilotcg.cli.parsing import Parser
from pilotcg.cli.terminal import STYLES, clock, line, short_size
from pilotcg.errors import PilotcgError
from pilotcg.wire import client, journal, statedir
from pilotcg.wire.documents import Entry
from pilotcg.wire.report import LOST_TO_A_SHORTAGE


def parser() -> Parser:
    result = Parser(
        "history",
        "Show the ended payloads and a summary, or with NAME what happened to that one. Needs no manager.",
        "pilotcg history",
        "pilotcg history reco",
        "pilotcg history --journal copied/journal.jsonl --json",
    )
    result.add_argument("name", metavar="NAME", nargs="?", help="a payload's name or id")
    result.add_argument("--json", action="store_true", help="print one report on each line")
    result.add_argument("--journal", metavar="FILE", action="append", help="read this file; may be repeated")
    result.add_state_dir()
    return result


def read_entries(paths: list[str]) -> list[Entry]:
    files = [file for path in paths for file in journal.files_at(path)]
    if not files:
        raise PilotcgError(
            f"there is no journal in {', '.join(paths)}. Name a state directory or a journal.jsonl"
        )
    reader = journal.Reader(list(dict.fromkeys(map(os.path.realpath, files))))
    entries = list(reader)
    if reader.skipped and not entries and reader.skipped > 1:
        raise PilotcgError(f"{', '.join(files)} is not a pilotcg journal. Name a journal.jsonl")
    if reader.skipped:
        tell(f"skipped {reader.skipped} torn or unreadable journal lines")
    return entries


def _print_table(entries: list[Entry], console: Console) -> None:
    table = terminal.table("ENDED", "NAME", "OUTCOME", ">STATUS", ">REQUEST", ">PEAK", ">CPU", ">WALL")
    table.columns[1].max_width = max(8, console.width - 66)
    for entry in entries:
        report = entry["report"]
        status = f"sig {report['signal']}" if report.get("signal") else report.get("exit_code")
        times = (
            "-" if each is None else format_duration(each)
            for each in (report["cpu_seconds"], report["wall_seconds"])
        )
        table.add_row(
            clock(entry["ended_at"], "%m-%d %H:%M:%S"),
            line(report["name"]),
            line(report["outcome"], STYLES.get(report["outcome"], "")),
            line("-" if status is None else str(status)),
            short_size(report["memory"]["request"]),
            short_size(report["memory"]["peak"]),
            *times,
        )
    console.print(table)


def summary(entries: list[Entry]) -> list[str]:
    outcomes = collections.Counter(entry["report"]["outcome"] for entry in entries)
    lines = [
        f"{len(entries)} payloads: " + ", ".join(f"{count} {name}" for name, count in outcomes.most_common())
    ]
    reports = [entry["report"] for entry in entries if not entry["nested"]]
    finished = [
        (r["memory"]["request"], r["memory"]["peak"])
        for r in reports
        if r["outcome"] == "exited" and r["memory"]["peak"] and r["memory"]["request"]
    ]
    if finished:
        shares = [peak / request for request, peak in finished]
        lines.append(
            f"those that exited requested {format_size(sum(request for request, _ in finished))} and peaked at "
            f"{format_size(sum(peak for _, peak in finished))}: median {statistics.median(shares):.0%} "
            f"of the request, at most {max(shares):.0%}"
        )
    total = sum(report["cpu_seconds"] or 0 for report in reports)
    lost = sum(report["cpu_seconds"] or 0 for report in reports if report["outcome"] in LOST_TO_A_SHORTAGE)
    lines.append(
        f"CPU time lost to evictions: {format_duration(lost)} of {format_duration(total)} ({lost / (total or 1):.1%})"
    )
    if spared := [report for report in reports if report.get("would_have")]:
        counts = collections.Counter(report["would_have"] for report in spared)
        kinds = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        cost = sum(report["cpu_seconds"] or 0 for report in spared if report["would_have"] != "refused")
        lines.append(
            f"enforcement would have ended {len(spared)} of them ({kinds}), "
            f"at a cost of at most {format_duration(cost)} of CPU time ({cost / (total or 1):.1%})"
        )
    return lines


def _print_timeline(entry: Entry, console: Console) -> None:
    report, memory = entry["report"], entry["report"]["memory"]
    outcome = (printable(report["outcome"]), STYLES.get(report["outcome"], ""))
    console.print(
        Text.assemble((printable(report["name"]), "bold"), f" ({printable(report['id'] or '')}): ", outcome)
    )
    for moment, text in entry["timeline"]:
        console.print(f"  {clock(moment, '%Y-%m-%d %H:%M:%S')}  {printable(text)}", soft_wrap=True)
    if memory["peak"] is not None:
        console.print(
            f"  peak {format_size(memory['peak'])}, CPU time {format_duration(report['cpu_seconds'])}"
        )


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    paths = options.journal
    if not paths:
        state_dir = statedir.required(options.state_dir)
        has_journal = os.path.isdir(state_dir) and journal.files_at(state_dir)
        paths = [state_dir if has_journal else client.locate(state_dir)]
    entries = read_entries(paths)
    if options.name is not None:
        entries = [
            entry for entry in entries if options.name in (entry["report"]["name"], entry["report"]["id"])
        ]
        if not entries:
            raise PilotcgError(f"no ended payload is named {options.name!r}. `pilotcg history` lists them")
    console = terminal.console()
    if options.json:
        for entry in entries:
            print(json.dumps(entry["report"]))
    elif options.name is not None:
        for entry in entries:
            _print_timeline(entry, console)
    elif entries:
        _print_table(entries, console)
        print("", *map(printable, summary(entries)), sep="\n")
    else:
        print("no payload has ended yet")
    return 0
