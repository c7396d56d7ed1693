"""pilotcg stop"""

from __future__ import annotations

import time

from pilotcg.base.text import tell
from pilotcg.base.units import format_duration, format_size
from pilotcg.cli.parsing import Parser
from pilotcg.pilot import Pilot
from pilotcg.wire import statedir
from pilotcg.wire.documents import Status
from pilotcg.wire.report import OUTCOMES


def parser() -> Parser:
    result = Parser(
        "stop",
        "Kill the payloads that still run, give the slot back as it was, and log a summary.\n"
        "The journal stays in the state directory.",
        "pilotcg stop",
    )
    result.add_state_dir()
    return result


def _summary(status: Status) -> list[str]:
    pool, totals = status["pool"], status["totals"]
    outcomes = ", ".join(
        f"{totals['outcomes'][name]} {name}" for name in OUTCOMES if name in totals["outcomes"]
    )
    return [
        f"stopped after {format_duration(time.time() - totals['started_at'])} in {status['mode']} mode",
        f"  payloads  {outcomes or 'none'}",
        f"  booked    at most {format_size(totals['most_booked'])} of {format_size(pool['bookable'])}, "
        f"on an allocation of {format_size(pool['allocation'])}",
        f"  used      at most {format_size(totals['most_used'])} of {format_size(pool['limit'])}, as sampled",
        f"  CPU       {format_duration(totals['cpu_seconds'])}, "
        f"of which {format_duration(totals['cpu_seconds_lost'])} was lost to evictions",
        f"  warnings  {totals['warnings']}",
        f"  restarts  {totals['managers'] - 1}",
        *status["problems"],
    ]


def stop_manager(pilot: Pilot) -> None:
    tell(*_summary(pilot.stop()), f"  journal   {pilot.state_dir}/{statedir.JOURNAL}")


def main(arguments: list[str]) -> int:
    stop_manager(Pilot.connect(parser().parse_args(arguments).state_dir))
    return 0
