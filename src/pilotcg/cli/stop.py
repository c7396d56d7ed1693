"""pilotcg stop"""

from __future__ import annotations

import time

from pilotcg import client, statedir
from pilotcg.cli.parsing import Parser
from pilotcg.protocol import Message
from pilotcg.report import OUTCOMES
from pilotcg.text import tell
from pilotcg.units import format_duration, format_size


def parser() -> Parser:
    result = Parser(
        "stop",
        "Kill the payloads that still run, give the slot back as it was, and log a summary.\n"
        "The journal stays in the state directory.",
        "pilotcg stop",
    )
    result.add_state_dir()
    return result


def _summary(status: Message) -> list[str]:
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


def stop_manager(state_dir: str) -> None:
    card = statedir.read_card(client.locate(state_dir))
    status = client.ask(state_dir, {"op": "stop"})["status"]
    statedir.await_keepers(card)
    statedir.replace_links(state_dir)
    tell(*_summary(status), f"  journal   {state_dir}/{statedir.JOURNAL}")


def main(arguments: list[str]) -> int:
    stop_manager(statedir.required(parser().parse_args(arguments).state_dir))
    return 0
