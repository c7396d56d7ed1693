"""Tells when a pool or a payload has so little room for its files that it keeps reading them again."""

from __future__ import annotations

import attrs

from pilotcg.base.units import MIB

_WAITING_SHARE_OF_TIME = 0.25
_SLOWEST_REREADING = 2 * MIB  # in a second
_TURNOVER_SECONDS = 10


@attrs.frozen
class Strain:
    """One reading of a cgroup. The first four are counters, which only ever rise."""

    seconds_waited: float | None = None  # for memory; None where the kernel has no pressure figures
    major_faults: int = 0
    brake_touches: int = 0  # how often it met its own brake or limit
    reread: int = 0  # bytes of files that were dropped from memory, and then needed again
    cache: int = 0
    mapped: int = 0  # the part of the cache that processes have mapped


def reread_at_the_limit(before: Strain, after: Strain) -> int:
    """The bytes that were read again because of this cgroup's own limit, and not for a shortage above it."""
    return max(0, after.reread - before.reread) if after.brake_touches != before.brake_touches else 0


def is_thrashing(before: Strain, after: Strain, seconds: float) -> bool:
    """Whether its processes spent that time waiting for mapped files that had been dropped.

    Page faults do not show this. A file that is read once causes many, and readahead hides real thrashing from them.
    """
    if not (reread := reread_at_the_limit(before, after)):
        return False
    is_mostly_mapped = after.mapped >= after.cache / 2
    if before.seconds_waited is None or after.seconds_waited is None:
        is_fast = reread >= max(_SLOWEST_REREADING, after.cache / _TURNOVER_SECONDS) * seconds
        return is_fast and is_mostly_mapped
    has_waited = after.seconds_waited - before.seconds_waited >= _WAITING_SHARE_OF_TIME * seconds
    return has_waited and (is_mostly_mapped or after.major_faults > before.major_faults)
