"""The signal module without its enums, which cost every launch time and memory."""

from __future__ import annotations

from pilotcg.errors import Invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

__all__ = ["ignore_notices", "parse_signal", "signal"]


def ignore_notices() -> None:
    """Batch systems send these to every process of a job, as a notice of its time limit or at its owner's wish."""
    for name in ("USR1", "USR2", "XCPU", "ALRM", "VTALRM", "PROF", "IO", "PWR"):
        signal.signal(parse_signal(name), signal.SIG_IGN)
    for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
        signal.signal(number, signal.SIG_IGN)


def parse_signal(text: str) -> int:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    number = int(text) if text.strip().isdecimal() else getattr(signal, name, 0) if name.isalnum() else 0
    if number not in signal.valid_signals() or number in (signal.SIGKILL, signal.SIGSTOP):
        raise Invalid(f"{text!r} is not a signal that a program can handle. Give one such as USR1 or TERM")
    return int(number)
