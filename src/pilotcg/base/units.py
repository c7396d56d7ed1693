"""Sizes, durations and counts, as people write and read them."""

from __future__ import annotations

from pilotcg.errors import Invalid

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
LARGEST_SIZE = 2**60
LONGEST_DURATION = 366 * 24 * 3600

_SIZE_UNITS = {
    letter + suffix: KIB**power for power, letter in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
} | {"": MIB}
_DURATION_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def _split(text: str) -> tuple[float | None, str]:
    text = text.strip().lower()
    unit = text.lstrip("0123456789.")
    try:
        return float(text[: len(text) - len(unit)]), unit.strip()
    except ValueError:
        return None, unit


def parse_size(text: str, *, allow_zero: bool = False) -> int:
    """Bytes. A bare number is MiB, and every suffix is a power of 1024."""
    number, unit = _split(text)
    if number is None or unit not in _SIZE_UNITS:
        raise Invalid(f"{text!r} is not a size. Write MiB as a number, or add a unit: 512, 1.5G, 2 GB")
    size = number * _SIZE_UNITS[unit]
    if size > LARGEST_SIZE:
        raise Invalid(f"{text!r} is more memory than any machine has. A bare number is MiB, not bytes")
    if size < 1 and not allow_zero:
        raise Invalid(f"{text!r} is no memory at all. Give a size above zero, such as 512M")
    return int(size)


def parse_duration(text: str) -> float:
    """Seconds."""
    number, unit = _split(text)
    if number is None or unit not in _DURATION_UNITS:
        raise Invalid(f"{text!r} is not a duration. Write seconds, or add ms, s, m or h: 30, 5m")
    if number * _DURATION_UNITS[unit] > LONGEST_DURATION:
        raise Invalid(f"{text!r} is more than a year. Give a shorter duration")
    return number * _DURATION_UNITS[unit]


def parse_lifetime(text: str) -> float:
    if (seconds := parse_duration(text)) < 1:
        raise Invalid(f"{text!r} is too short for a pilot's life. Give a duration such as 24h")
    return seconds


def parse_number(text: str, lowest: float, highest: float) -> float:
    try:
        number = float(text)
    except ValueError:
        number = float("nan")
    if not lowest <= number <= highest:
        raise Invalid(f"{text!r} is out of range. Give a number from {lowest:.10g} to {highest:.10g}")
    return number


def parse_integer(text: str, lowest: int, highest: int) -> int:
    try:
        number = int(text)
    except ValueError:
        number = lowest - 1
    if not lowest <= number <= highest:
        raise Invalid(f"{text!r} is out of range. Give a whole number from {lowest} to {highest}")
    return number


def parse_cpus(text: str) -> float:
    return parse_number(text, 0.01, 100_000)


def format_size(size: float | None) -> str:
    if size is None:
        return "unknown"
    if size >= 10 * GIB:
        return f"{size / GIB:.1f} GiB"
    if 0 < size < MIB:
        return f"{size / KIB:.0f} KiB"
    return f"{size / MIB:.0f} MiB"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
