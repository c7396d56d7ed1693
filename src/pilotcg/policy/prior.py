"""What earlier pilots learnt of their payloads, as `advise --write-policy` writes it."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from pilotcg.base.units import parse_duration, parse_number
from pilotcg.errors import Invalid
from pilotcg.wire.documents import Value

MOST_KINDS = 2000
_KIND = r"[^/\n]{0,200}/[1-9]\d{0,9}/(?=0?\.?0*[1-9])\d{1,6}(?:\.\d+)?/.{0,200}"
_HABITS = r"[1-9]\d{0,9} \d{1,6}(?:\.\d+)?;(?: [1-9]\d{0,9}){1,32}(?:;(?: \d{1,10}){10}){2}"


class Prior(NamedTuple):
    """The first three describe all payloads together, and count only if there are no kinds."""

    memory: float  # the peak, as a share of the request
    cpus: float  # the cores kept busy, as a share of those requested
    duration: float | None = None  # that nearly all finish within
    kinds: Mapping[str, str] = {}  # each with its habits as text, the one with the most work first

    def as_written(self) -> dict[str, object]:
        return {**self._asdict(), "kinds": [f"{kind} = {habits}" for kind, habits in self.kinds.items()]}


@functools.lru_cache(maxsize=4)
def _kinds(text: str) -> dict[str, str]:
    kinds = {}
    for line in filter(None, text.split("\n")):
        if not (found := re.fullmatch(f"({_KIND}) = ({_HABITS})", line, re.ASCII)):
            raise Invalid(f"{line[:80]!r} is not a kind as `advise --write-policy` writes it. Write it anew")
        kinds[found[1]] = found[2]
    if len(kinds) > MOST_KINDS:
        raise Invalid(f"it has {len(kinds)} kinds. Keep the first {MOST_KINDS}")
    return kinds


def parse(value: Value) -> Prior | None:
    if value is None:
        return None
    if not (isinstance(value, dict) and {"memory", "cpus"} <= value.keys() <= set(Prior._fields)):
        raise Invalid(
            "it needs `memory` and `cpus`, and may have `duration` and `kinds`. `advise --write-policy` writes them"
        )
    memory, cpus = parse_number(value["memory"], 0.001, 1), parse_number(value["cpus"], 0, 100)
    duration = parse_duration(value["duration"]) if "duration" in value else None
    return Prior(memory, cpus, duration, _kinds(value.get("kinds", "")))
