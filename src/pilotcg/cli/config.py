"""pilotcg config check"""

from __future__ import annotations

from pilotcg.base.text import printable
from pilotcg.cli.parsing import Parser
from pilotcg.policy import file as policy_file
from pilotcg.policy.keys import DEFAULTS
from pilotcg.wire.documents import Settings


def parser() -> Parser:
    result = Parser(
        "config", "Check a policy file, and show the policy it gives.", "pilotcg config check policy.yaml"
    )
    result.add_argument("action", choices=["check"])
    result.add_argument("file", metavar="FILE")
    return result


def policy_lines(settings: Settings) -> list[str]:
    lines = []
    for key, value in {**DEFAULTS, **settings}.items():
        text = f"[{', '.join(value)}]" if isinstance(value, list) else value or "null"
        lines.append(printable(f"  {key:26}{text}{'' if key in settings else '  (default)'}"))
    return lines


def main(arguments: list[str]) -> int:
    path = parser().parse_args(arguments).file
    lines = policy_lines(policy_file.load(path))
    print(f"{printable(path)} is valid", *lines, sep="\n")
    return 0
