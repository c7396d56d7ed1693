"""pilotcg status"""

from __future__ import annotations

import json
import sys

from pilotcg.cli import exports
from pilotcg.cli.parsing import Parser
from pilotcg.pilot import Pilot


def parser() -> Parser:
    result = Parser(
        "status",
        "Show the pool and its payloads.",
        "pilotcg status",
        "pilotcg status --prometheus > pilotcg.prom.new && mv pilotcg.prom.new pilotcg.prom",
    )
    formats = result.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--classad", action="store_true", help="print one ClassAd of Pilotcg* attributes")
    formats.add_argument("--prometheus", action="store_true", help="print metrics for a textfile collector")
    result.add_state_dir()
    return result


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    status = Pilot.connect(options.state_dir).status()
    if options.json:
        print(json.dumps(status))
    elif options.classad or options.prometheus:
        sys.stdout.buffer.write((exports.classad if options.classad else exports.prometheus)(status).encode())
    else:
        from pilotcg.cli import dashboard, terminal

        console = terminal.console()
        console.print(dashboard.render(status, console))
    return 0
