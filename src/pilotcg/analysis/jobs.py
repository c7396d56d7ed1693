"""A job as a batch system's history knows it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pilotcg.base.units import MIB
from pilotcg.wire.label import Label

# A job that is `waiting` has been interrupted, or has never run.
Ending = Literal["succeeded", "failed", "memory_limit", "removed", "waiting", "running", "unreadable"]
_LARGEST_FIGURE = 2**53
_HTCONDORS_STEP = 128 * MIB
HTCONDORS_SAMPLING_SECONDS = 300


class Job(NamedTuple):
    """The figures are those of its last run, and None where the history lacks them."""

    key: int | None  # the same for the same job in another file
    command: str  # the command that writes a history with all the fields
    owner: str | None
    ending: Ending | None
    request: float | None
    limit: float | None  # the memory of its slot
    cpus: float | None
    seconds: float | None
    cpu_seconds: float | None
    peak: float | None
    is_peak_stale: bool  # it ended too soon for the batch system's sampling
    fits_a_pilot: bool = True  # it ran on one worker node
    has_gpus: bool = False
    disk: float | None = None
    profile: Sequence[tuple[float, float]] = ()  # its use by age
    kind_name: str | None = None
    cpu_wait_seconds: float | None = None
    schedd: str = ""
    labels: Sequence[Label] = ()  # of the pilots that it ran in, the earliest first
    is_last_run_labelled: bool = False
    earlier_seconds: float = 0.0
    earlier_cpu_seconds: float = 0.0
    false_starts: int = 0  # runs that ended before its program began
    lost_runs: Mapping[float, str] = {}  # the outcome of each run that pilotcg ended, by its label's time
    counted_losses: Sequence[str] = ()  # or such outcomes without their runs, from HTCondor's own counters


def damaged(command: str) -> Job:
    """Stands for a record that cannot be read."""
    return Job(None, command, None, "unreadable", None, None, None, None, None, None, False)


def htcondors_slot(request: float | None, given: float | None, peak: float | None) -> float | None:
    """Most pools round a request up. A slot that was larger still, being static or reused, counts if the job needed it."""
    rounded = request and math.ceil(request / _HTCONDORS_STEP) * _HTCONDORS_STEP
    if not (request and rounded and given):
        return rounded
    return given if request <= given < rounded or rounded < (peak or 0) <= given else rounded


def is_held_for_memory(code: float | None, subcode: float | None) -> bool:
    """34 is HTCondor's code for a lack of resources. Under any code, subcode 102 means memory, and 104 disk."""
    return subcode == 102 or (code == 34 and subcode != 104)


def figure(value: object) -> float | None:
    """None for anything but a plain number that is not negative."""
    try:
        number = float(value) if isinstance(value, (str, int, float)) else -1
    except (ValueError, OverflowError):
        return None
    return number if 0 <= number < _LARGEST_FIGURE else None
