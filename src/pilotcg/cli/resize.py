"""pilotcg resize"""

from __future__ import annotations

from pilotcg.cli.parsing import Parser
from pilotcg.pilot import Pilot


def parser() -> Parser:
    result = Parser(
        "resize",
        "Change a running payload's request, and with it its limit. It exits with 75, and changes nothing,\n"
        "if the difference cannot be booked or the payload is using more.",
        "pilotcg resize reco --memory 6G",
    )
    result.add_argument("name", metavar="NAME", help="the payload's name or id")
    result.add_argument("--memory", metavar="SIZE", required=True, help="the new request")
    result.add_state_dir()
    return result


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    Pilot.connect(options.state_dir).resize(options.name, options.memory)
    return 0
