"""pilotcg set"""

from __future__ import annotations

from pilotcg import client, statedir
from pilotcg.cli.parsing import Parser


def parser() -> Parser:
    result = Parser(
        "set",
        "Write one of a running payload's cgroup files. The policy's user_writable says which.",
        "pilotcg set reco cpu.weight 400",
    )
    result.add_argument("name", metavar="NAME", help="the payload's name or id")
    result.add_argument("file", metavar="FILE")
    result.add_argument("value", metavar="VALUE", help="in the kernel's own format")
    result.add_state_dir()
    return result


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    request = {"op": "set", "name": options.name, "file": options.file, "value": options.value}
    client.ask(statedir.required(options.state_dir), request)
    return 0
