"""pilotcg history"""

from __future__ import annotations

import array
import collections
import json
import os
import statistics
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from pilotcg.analysis.reader import Reader, entries_in
from pilotcg.base.text import printable
from pilotcg.base.units import format_duration, format_size
from pilotcg.cli import terminal
from pilotcg.cli.parsing import Parser
from pilotcg.cli.terminal import STYLES, clock, short_size
from pilotcg.errors import PilotcgError
from pilotcg.wire import client, journal, statedir, sums
from pilotcg.wire.documents import Entry


def parser() -> Parser:
    result = Parser(
        "history",
        "Show the ended payloads and a summary, or with NAME what happened to that one. Needs no manager.",
        "pilotcg history",
        "pilotcg history reco",
        "pilotcg history --summary --journal logs/",
        "pilotcg history --journal copied/journal.jsonl --json",
    )
    result.add_argument("name", metavar="NAME", nargs="?", help="a payload's name or id")
    result.add_argument("--json", action="store_true", help="print one report on each line")
    result.add_argument("--summary", action="store_true", help="print only the summary")
    purpose = "read this journal, glidein's log or directory; may be repeated"
    result.add_argument("--journal", metavar="FILE", action="append", help=purpose)
    result.add_state_dir()
    return result


class _Summary:
    def __init__(self) -> None:
        self._ended, self._nested = sums.nothing(), 0
        self._would_have: collections.Counter[str] = collections.Counter()
        self._was_observed = False
        self._shares = array.array("f")
        self._requested = self._peaked = 0.0
        self._cpu_at_stake = 0.0

    def add(self, entry: Entry) -> None:
        report, memory = entry["report"], entry["report"]["memory"]
        sums.add_report(self._ended, report, is_nested=entry["nested"])
        if entry["nested"]:
            self._nested += 1
            return
        self._was_observed |= entry["pool"]["factors"]["observing"]
        if would_have := report["would_have"]:
            self._would_have[would_have] += 1
            self._cpu_at_stake += 0 if would_have == "refused" else report["cpu_seconds"] or 0
        if report["outcome"] == "exited" and memory["peak"] and memory["request"]:
            self._requested, self._peaked = self._requested + memory["request"], self._peaked + memory["peak"]
            self._shares.append(memory["peak"] / memory["request"])

    def document(self) -> dict[str, object]:
        return {"schema": 1, "would_have": self._would_have, **self._ended}

    def lines(self) -> Iterator[str]:
        outcomes, cpu = collections.Counter(self._ended["outcomes"]), self._ended["cpu_seconds"]

        def counted(counts: collections.Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.most_common())

        def of_all(seconds: float) -> str:
            return f"{format_duration(seconds)} of {format_duration(cpu)} ({seconds / (cpu or 1):.1%})"

        yield f"{sum(outcomes.values())} payloads: {counted(outcomes) or 'none has ended yet'}"
        if self._nested:
            yield f"{self._nested} more ran nested in those, and count as a part of them"
        if self._shares:
            yield (
                f"those that exited requested {format_size(self._requested)} and peaked at {format_size(self._peaked)}: "
                f"median {statistics.median(self._shares):.0%} of the request, at most {max(self._shares):.0%}"
            )
        yield f"CPU time lost to evictions: {of_all(self._ended['cpu_seconds_lost'])}"
        if outcomes["memory_limit"]:
            yield f"CPU time lost to kills at a limit: {of_all(self._ended['cpu_seconds_lost_at_limit'])}"
        if self._was_observed and not self._would_have:
            yield "enforcement would have ended none of the observed ones"
        if self._would_have:
            yield f"enforcement would have ended {sum(self._would_have.values())} of them: {counted(self._would_have)}"
            yield f"CPU time that it would have cost, at most: {of_all(self._cpu_at_stake)}"


def _print_table(entries: Iterable[Entry], console: Console) -> None:
    """Row by row, with fixed widths, so that a journal of any size takes no memory."""
    width, summary, is_empty = max(8, min(40, console.width - 68)), _Summary(), True
    columns = f"{{:14}} {{:{width}}} {{:12}} {{:>6}} {{:>7}} {{:>6}} {{:>7}} {{:>7}}"
    for entry in entries:
        if is_empty:
            headers = "ENDED", "NAME", "OUTCOME", "STATUS", "REQUEST", "PEAK", "CPU", "WALL"
            console.print(columns.format(*headers), style="bold")
        is_empty, report, name = False, entry["report"], printable(entry["report"]["name"])
        summary.add(entry)
        status = f"sig {report['signal']}" if report["signal"] else report["exit_code"]
        times = report["cpu_seconds"], report["wall_seconds"]
        row = columns.format(
            clock(entry["ended_at"], "%m-%d %H:%M:%S"),
            name if len(name) <= width else name[: width - 3] + "...",
            printable(report["outcome"]),
            "-" if status is None else printable(str(status)),
            short_size(report["memory"]["request"]),
            short_size(report["memory"]["peak"]),
            *("-" if each is None else format_duration(each) for each in times),
        )
        if console.is_terminal and report["outcome"] != "exited":
            console.print(row, style=STYLES.get(report["outcome"], ""), soft_wrap=True)
        else:
            print(row)
    print(*(["no payload has ended yet"] if is_empty else ["", *map(printable, summary.lines())]), sep="\n")


def _named(entries: Iterable[Entry], name: str) -> Iterator[Entry]:
    is_found = False
    for entry in entries:
        if name in (entry["report"]["name"], entry["report"]["id"], entry["report"]["job_id"]):
            is_found = True
            yield entry
    if not is_found:
        raise PilotcgError(f"no ended payload is named {name!r}. `pilotcg history` lists them")


def _print_timeline(entry: Entry, console: Console) -> None:
    report, memory = entry["report"], entry["report"]["memory"]
    outcome = (printable(report["outcome"]), STYLES.get(report["outcome"], ""))
    name, id = printable(report["name"]), printable(report["id"] or "")
    console.print(Text.assemble((name, "bold"), f" ({id}): ", outcome))
    for moment, text in entry["timeline"]:
        console.print(f"  {clock(moment, '%Y-%m-%d %H:%M:%S')}  {printable(text)}", soft_wrap=True)
    if memory["peak"] is not None:
        peak, cpu = format_size(memory["peak"]), format_duration(report["cpu_seconds"])
        console.print(f"  peak {peak}, CPU time {cpu}")


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    paths = options.journal
    if not paths:
        state_dir = statedir.required(options.state_dir)
        has_journal = os.path.isdir(state_dir) and journal.files_at(state_dir)
        paths = [state_dir if has_journal else client.locate(state_dir)]
    entries = entries_in(reader := Reader(paths))
    if options.name is not None:
        entries = _named(entries, options.name)
    console = terminal.console()
    if options.summary:
        summary = _Summary()
        with terminal.reading(reader):
            for entry in entries:
                summary.add(entry)
        print(json.dumps(summary.document()) if options.json else "\n".join(map(printable, summary.lines())))
    elif options.json:
        for entry in entries:
            print(json.dumps(entry["report"]))
    elif options.name is not None:
        for entry in entries:
            _print_timeline(entry, console)
    else:
        _print_table(entries, console)
    return 0
