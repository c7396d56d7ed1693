"""pilotcg config check"""

from __future__ import annotations

from pilotcg.base.text import printable, tell
from pilotcg.batch.htcondor import expressions
from pilotcg.cli.parsing import Parser
from pilotcg.policy import file as policy_file
from pilotcg.policy import review
from pilotcg.policy.keys import DEFAULTS, Policy
from pilotcg.wire.documents import Settings


def parser() -> Parser:
    result = Parser("config", "Check a policy file, and show what it gives.", "pilotcg config check my.yaml")
    result.add_argument("action", choices=["check"])
    result.add_argument("file", metavar="FILE")
    return result


def _text(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_text(each)}" for name, each in value.items()) + "}"
    return f"[{', '.join(map(_text, value))}]" if isinstance(value, list) else str(value or "null")


def policy_lines(settings: Settings) -> list[str]:
    lines = []
    for key, value in {**DEFAULTS, **settings}.items():
        lines.append(printable(f"  {key:26}{_text(value)}{'' if key in settings else '  (default)'}"))
    return lines


def main(arguments: list[str]) -> int:
    path = parser().parse_args(arguments).file
    lines = policy_lines(settings := policy_file.load(path))
    tell(*(f"warning: {text}" for text in review.clashes(settings)))
    tell(*expressions.check_all(Policy.of(settings).job_expressions))
    print(f"{printable(path)} is valid", *lines, sep="\n")
    return 0
