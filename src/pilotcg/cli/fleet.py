"""pilotcg fleet"""

from __future__ import annotations

import json
import os

from pilotcg.analysis import collector, fleet
from pilotcg.analysis.reader import Empty, Reader
from pilotcg.analysis.sample import Sample, Size
from pilotcg.base.text import tell
from pilotcg.cli import exports, fleet_report, plots, terminal
from pilotcg.cli.fleet_text import cells, counted, legend, share, verdict
from pilotcg.cli.parsing import Parser, checked
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import files
from pilotcg.wire import label

_MOST_OWNERS = 10
_WIDE = 130
_ONLY_IF_WIDE = ("BOOKED", "IDLE", "MODES")


def _grouping(text: str) -> str:
    parts = list(dict.fromkeys(part.strip() for part in text.split(",")))
    if not set(parts) <= set(fleet.GROUPINGS):
        raise Invalid(
            f"{text!r} is no grouping. Give some of {', '.join(fleet.GROUPINGS)}, as in owner,factor"
        )
    return ",".join(parts)


def parser() -> Parser:
    result = Parser(
        "fleet",
        "Sum up pilots, from their logs, their ads or HTCondor's job history, and compare the overbooked ones with\n"
        "the others.",
        "pilotcg fleet --by owner,factor --report fleet.html logs/",
        "(condor_q -allusers -long; condor_history -long) | pilotcg fleet --by entry -",
        f"{collector.COMMAND} | pilotcg fleet --prometheus",
    )
    add = result.add_argument
    add("logs", metavar="FILE", nargs="*", help="a log, a journal, ads, a directory, or - for a pipe")
    purpose = f"what each row is: any of {', '.join(fleet.GROUPINGS)}, with commas (default: site)"
    add("--by", metavar="GROUPING", type=checked(_grouping), default="site", help=purpose)
    add("--plot", metavar="FILE", help="draw the work done and the memory used; needs matplotlib")
    add(
        "--report", metavar="FILE", help="write one page of HTML with the gain and the cost; needs matplotlib"
    )
    add = result.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON")
    add("--prometheus", action="store_true", help="print series by site and by factor")
    return result


def _print_overruns(found: fleet.Fleet) -> None:
    owners = sorted(found.tallies["owner"].items(), key=lambda item: -item[1].over_request)
    counts = {
        f"of {owner}": sums.over_request for (owner,), sums in owners[:_MOST_OWNERS] if sums.over_request
    }
    if total := sum(sums.over_request for _, sums in owners):
        print(
            f"Enforcement would have killed {total} observed jobs for passing their request: {counted(counts)}."
        )
        print("`pilotcg advise` gives the headroom that would save them.\n")


def _print(found: fleet.Fleet, by: str) -> None:
    console, whole = terminal.console(), found.total
    _print_overruns(found)
    shown = [name for name in cells(whole) if console.width >= _WIDE or name not in _ONLY_IF_WIDE]
    rows = [*found.rows(by).values(), *([] if fleet.is_of_jobs(by) else [whole])]
    headers = [by.upper().replace(",", " / "), *(name if name == "MODES" else f">{name}" for name in shown)]
    terminal.print_columns(headers, [[row.name, *map(cells(row).__getitem__, shown)] for row in rows])
    print("", *legend(by), f"Outcomes: {counted(whole.outcomes)}\n", sep="\n")
    if mismatches := found.mismatches(_MOST_OWNERS):
        owners = terminal.table("FURTHEST FROM THEIR REQUESTS", ">JOBS", ">PEAK/REQUEST", ">UNUSED GiB-HOURS")
        for each in mismatches:
            of_request, unused = share(each.peak_of_request), f"{each.unused_gib_hours:.2f}"
            owners.add_row(terminal.line(each.owner), str(each.payloads), of_request, unused)
        console.print(owners, "")
    print(verdict(found.comparison()))


def _read(paths: list[str], found: fleet.Fleet, jobs: Sample | None) -> Reader:
    for path in paths:
        if path != "-" and not os.path.exists(path):
            raise PilotcgError(f"there is no {path}. Name a glidein's standard error, or a directory of them")
    reader = Reader(paths, with_series=jobs is not None)
    with terminal.reading(reader):
        for record in reader.read_with_history():
            found.add(record)
            if jobs:
                jobs.add(record)
    found.finish()
    tell(*reader.complaints())
    unlabelled = found.traces.unlabelled_jobs
    if found.whole.pilots_unhealthy:
        tell(
            f"in {found.whole.pilots_unhealthy} pilots pilotcg does not work. PilotcgProblems in their ads says why"
        )
    if found.still_running:
        tell(f"left out {found.still_running} pilots that still run jobs")
    if unlabelled and not (found.whole.pilots or found.still_running):
        raise PilotcgError(
            "no job in this history names its pilot. On each HTCondor schedd, add "
            f"{label.ATTRIBUTE} to SYSTEM_JOB_MACHINE_ATTRS, and set SYSTEM_JOB_MACHINE_ATTRS_HISTORY_LENGTH = 10"
        )
    if not (found.whole.pilots or found.still_running):
        advice = "Name a journal.jsonl, or logs that `pilotcg stop --print-journal` wrote to"
        raise PilotcgError(
            f"found no journal, and no ad of a pilot. {advice}, or pipe in: {collector.COMMAND}"
        )
    if unlabelled:
        tell(f"left out {unlabelled} jobs that did not run in a pilot with pilotcg")
    if left_out := found.entries_left_out:
        tell(f"{left_out} payloads have no entry in their log, so the owners' figures lack them")
    return reader


def main(arguments: list[str]) -> int:
    options = parser().parse_intermixed_args(arguments)
    by, jobs = options.by, Sample(Size()) if options.report else None
    if options.plot:
        plots.prepare("--plot", options.plot)
    if options.report:
        plots.prepare("--report", options.report, (".html", ".htm"))
    exported = [exports.FLEETS_GROUPING] if options.prometheus else []
    found = fleet.Fleet(by, *exported, *(fleet_report.GROUPINGS if jobs else ()))
    try:
        reader = _read(terminal.files_or_pipe(options.logs, "fleet"), found, jobs)
    except Empty:
        if not options.prometheus:
            raise
        print(exports.fleets_prometheus(found), end="")  # no pilot runs, and the old series must go
        return 0
    if fleet.is_of_jobs(by) and found.live and not found.tallies[by]:
        tell("slots' ads do not tell jobs apart. Add job history, or the pilots' logs")
    if options.plot:
        plots.save(plots.of_fleet(found, by), options.plot)
    if jobs:
        files.write_output(options.report, fleet_report.page(found, jobs))
    if options.prometheus:
        print(exports.fleets_prometheus(found), end="")
    elif options.json:
        whole, parts = found.total, by.split(",") if "," in by else []
        document = {
            "schema": 1,
            "by": by,
            "total": whole._asdict(),
            "groups": [{**row._asdict(), **dict(zip(parts, key))} for key, row in found.rows(by).items()],
            "pilots_lost": whole.pilots_lost,
            "refusals": whole.refusals,
            "comparison": found.comparison()._asdict(),
            "mismatches": [each._asdict() for each in found.mismatches(_MOST_OWNERS)],
            "logs_left_out": +reader.flaws,
            "entries_left_out": found.entries_left_out + reader.torn_lines,
        }
        print(json.dumps(document))
    else:
        _print(found, by)
    return 0
