"""pilotcg stop"""

from __future__ import annotations

from argparse import Namespace

from pilotcg.base.text import tell
from pilotcg.base.units import format_duration, format_size
from pilotcg.cli.parsing import Parser
from pilotcg.errors import PilotcgError
from pilotcg.pilot import Pilot
from pilotcg.wire import client, statedir
from pilotcg.wire.documents import Entry, Status
from pilotcg.wire.report import OUTCOMES


def parser() -> Parser:
    result = Parser(
        "stop",
        "Kill the payloads that still run, give the slot back as it was, and log a summary.\n"
        "The journal stays in the state directory.",
        "pilotcg stop",
        'pilotcg stop --print-journal --site "$SITE"',
    )
    purpose = "also print the journal to standard error, packed into about 1 MiB at most, for `fleet`"
    result.add_argument("--print-journal", action="store_true", help=purpose)
    result.add_argument("--site", metavar="NAME", default="", help="the site's name in that journal")
    result.add_argument("--entry", metavar="NAME", default="", help="the factory entry's name in it")
    result.add_state_dir()
    return result


def _summary(status: Status) -> list[str]:
    pool, totals = status["pool"], status["totals"]
    counts = totals["outcomes"]
    outcomes = ", ".join(f"{counts[name]} {name}" for name in OUTCOMES if name in counts)
    return [
        f"stopped after {format_duration(totals['seconds'])} in {status['mode']} mode",
        f"  payloads  {outcomes or 'none'}",
        f"  booked    at most {format_size(totals['most_booked'])} of {format_size(pool['most_bookable'])}, "
        f"on an allocation of {format_size(pool['allocation'])}",
        f"  used      at most {format_size(totals['most_used'])} of {format_size(pool['limit'])}, as sampled",
        f"  CPU       {format_duration(totals['cpu_seconds'])}, "
        f"of which {format_duration(totals['cpu_seconds_lost'])} was lost to evictions",
        f"  warnings  {totals['warnings']}",
        f"  restarts  {totals['managers'] - 1}",
        *(each for each in status["problems"] if "is stopping" not in each),
    ]


def stop_manager(pilot: Pilot) -> Status:
    status = pilot.stop()
    tell(*_summary(status), f"  journal   {pilot.state_dir}/{statedir.JOURNAL}")
    return status


def _print_journal(state_dir: str, status: Status | None, options: Namespace, unwritten: list[Entry]) -> bool:
    from pilotcg.analysis import packed

    with open(2, "wb", closefd=False) as log:
        return bool(
            log.write(packed.of_state_directory(state_dir, status, options.site, options.entry, unwritten))
        )


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    state_dir = statedir.required(options.state_dir)
    try:
        status = stop_manager(pilot := Pilot.connect(state_dir))
    except PilotcgError:  # the journal of a manager that has already gone is wanted all the more
        is_printed = options.print_journal and _print_journal(state_dir, None, options, [])
        if not is_printed or statedir.is_tended(statedir.read_info(client.locate(state_dir))):
            raise
        tell("the manager had already ended")
    else:
        if options.print_journal:
            _print_journal(state_dir, status, options, pilot.unwritten)
    return 0
