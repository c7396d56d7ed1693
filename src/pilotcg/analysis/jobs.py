"""A job as a batch system's history knows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pilotcg.wire.label import Label

# A job that is `waiting` has been interrupted, or has never run.
Ending = Literal["succeeded", "failed", "memory_limit", "removed", "waiting", "running", "unreadable"]
_LARGEST_FIGURE = 2**53


class Job(NamedTuple):
    """The figures are those of its last run, and None where the history lacks them."""

    key: int | None  # the same for the same job in another file
    command: str  # the command that writes a history with all the fields
    owner: str | None
    ending: Ending | None
    request: float | None
    cpus: float | None
    seconds: float | None
    cpu_seconds: float | None
    peak: float | None
    is_peak_stale: bool  # it ended too soon for the batch system's sampling
    fits_a_pilot: bool = True  # it ran on one worker node
    labels: Sequence[Label] = ()  # of the pilots that it ran in, the earliest first
    is_last_run_labelled: bool = False
    kind_name: str | None = None
    earlier_seconds: float = 0.0
    earlier_cpu_seconds: float = 0.0


def figure(value: object) -> float | None:
    """None for anything but a plain number that is not negative."""
    try:
        number = float(value) if isinstance(value, (str, int, float)) else -1
    except (ValueError, OverflowError):
        return None
    return number if 0 <= number < _LARGEST_FIGURE else None
