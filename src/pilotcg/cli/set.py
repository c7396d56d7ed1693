"""pilotcg set"""

from __future__ import annotations

from pilotcg.cli.parsing import Parser
from pilotcg.pilot import Pilot


def parser() -> Parser:
    result = Parser(
        "set",
        "Change a running payload's priority, or write one of the cgroup files in the policy's user_writable.",
        "pilotcg set reco priority 10",
        "pilotcg set reco cpu.weight 400",
    )
    result.add_argument("name", metavar="NAME", help="the payload's name or id")
    result.add_argument("file", metavar="priority|FILE")
    result.add_argument("value", metavar="VALUE", help="for a file, in the kernel's own format")
    result.add_state_dir()
    return result


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    Pilot.connect(options.state_dir).set(options.name, options.file, options.value)
    return 0
