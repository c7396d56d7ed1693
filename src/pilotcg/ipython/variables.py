"""Finds the variables that hold a kernel's memory, quickly and with next to no memory of its own."""

from __future__ import annotations

import collections
import itertools
import re
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from pilotcg.base.units import MIB

_SAMPLE, _DEEPEST, _MOST_SHOWN = 12, 3, 5
_OUTPUT_NAME = re.compile(r"_+|_\d+")
_NOT_DATA = (types.ModuleType, type, types.FunctionType, types.MethodType)


class Holder(NamedTuple):
    """One object, with the names and the numbers in `Out` that keep it alive."""

    size: int
    names: list[str]
    outputs: list[int]


def _size_of(value: Any, depth: int = 0) -> float:
    """An estimate: of a container, only a few items are looked at."""
    if isinstance(value, _NOT_DATA):
        return 0
    if type(value).__module__.startswith("pandas") and hasattr(value, "memory_usage"):
        usage = value.memory_usage()  # its own __sizeof__ would visit every string
        return float(usage.sum() if hasattr(usage, "sum") else usage)
    if hasattr(type(value), "nbytes") and isinstance(value.nbytes, int):
        whole = getattr(value, "base", None)  # a NumPy view keeps the whole array alive
        return max(value.nbytes, getattr(whole, "nbytes", 0))
    parts: Any = value.values() if isinstance(value, dict) else value
    if not isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
        parts = getattr(value, "__dict__", {}).values()
    if not parts or depth == _DEEPEST:
        return sys.getsizeof(value)
    is_indexed = isinstance(parts, (list, tuple))
    sample = parts[:: max(1, len(parts) // _SAMPLE)] if is_indexed else list(itertools.islice(parts, _SAMPLE))
    distinct = {id(part): part for part in sample}.values()
    in_sample = sum(_size_of(part, depth + 1) for part in distinct)
    return sys.getsizeof(value) + in_sample * (len(parts) / len(sample) if len(distinct) > 1 else 1)


def forget_flushed_outputs(shell: Any) -> None:
    """After `%reset -f out`, IPython still refers to each output from its table of hidden names."""
    for name, value in list(shell.user_ns_hidden.items()):
        if _OUTPUT_NAME.fullmatch(name) and shell.user_ns.get(name) is not value:
            del shell.user_ns_hidden[name]


def largest(shell: Any) -> list[Holder]:
    outputs: Mapping[int, object] = shell.history_manager.output_hist
    hidden = shell.user_ns_hidden
    names = [
        (name, value) for name, value in list(shell.user_ns.items()) if hidden.get(name, hidden) is not value
    ]
    holders: dict[int, Holder] = {}
    for label, value in [*names, *outputs.items()]:
        is_outputs_name = isinstance(label, str) and _OUTPUT_NAME.fullmatch(label)
        if is_outputs_name and any(value is output for output in outputs.values()):
            continue  # IPython's own name for an output
        try:
            holder = holders[id(value)] = holders.get(id(value)) or Holder(int(_size_of(value)), [], [])
        except Exception:  # a user's class may do anything when it is asked
            continue
        if isinstance(label, str):
            holder.names.append(label)
        else:
            holder.outputs.append(label)
    return sorted((each for each in holders.values() if each.size >= MIB), reverse=True)[:_MOST_SHOWN]
