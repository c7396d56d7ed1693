"""For payloads written in Python: read your limit and use, and hear a warning.

from pilotcg import payload

payload.on_warning(lambda memory: save_checkpoint())   # needs `pilotcg run --warn-signal USR1`
if (memory := payload.memory()) and memory.share > 0.8:
    shrink_caches()
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from pilotcg.errors import PilotcgError
from pilotcg.linux.files import try_read
from pilotcg.wire import client
from pilotcg.wire.messages import AskOwn, Own
from pilotcg.wire.protocol import ID_VARIABLE, OWN_SOCKET_PREFIX, checked

__all__ = ["Memory", "memory", "on_warning", "rearm", "warning_signal"]

_PATIENCE_SECONDS = 2.0
_UNMAPPED_UID = 65534  # how root looks from inside a user namespace


class Memory(NamedTuple):
    used: int
    """Bytes that cannot be reclaimed. Page cache is not counted."""
    limit: int
    evicting: bool
    """The pilot is short of memory, and has chosen this payload."""

    @property
    def share(self) -> float:
        return self.used / self.limit


def _ask_on(name: str, request: AskOwn, seconds: float) -> Own | None:
    with (
        contextlib.suppress(OSError, PilotcgError),
        contextlib.closing(client.Connection(f"\0{name}", seconds)) as line,
    ):
        if line.servers_uid() in (os.geteuid(), 0, _UNMAPPED_UID):
            own: Own = checked(line.exchange(request))
            return own
    return None


def _ask(*, rearm: bool = False, listens: bool = False) -> Own | None:
    """A container hides the variables and the state directory. Then each manager on the machine is asked.

    A manager knows its payloads' processes, and answers no others.
    """
    request: AskOwn = {"op": "own", "rearm": rearm, "listens": listens}
    state_dir = os.environ.get("PILOTCG_STATE_DIR")
    if os.environ.get(ID_VARIABLE) and state_dir and os.path.isdir(state_dir):
        with contextlib.suppress(PilotcgError):
            return client.ask(state_dir, request, _PATIENCE_SECONDS)
    addresses = (try_read("/proc/net/unix") or "").split()
    names = {word[1:] for word in addresses if word.startswith(f"@{OWN_SOCKET_PREFIX}")}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    answers = (_ask_on(name, request, max(0.05, deadline - time.monotonic())) for name in names)
    # Several answer if a pilot is itself a payload.
    return min(filter(None, answers), key=lambda own: own["limit"], default=None)


def memory() -> Memory | None:
    """None outside `pilotcg run`, or if the manager does not answer within a few seconds."""
    reply = _ask()
    return Memory(reply["used"], reply["limit"], reply["evicting"]) if reply else None


def rearm() -> None:
    """Ask for another warning, even if its use is still above the level of the last one."""
    _ask(rearm=True)


def warning_signal() -> int | None:
    """The signal that this payload's warnings come by, if it gets any."""
    if number := os.environ.get("PILOTCG_SIGNAL_NUMBER"):
        return int(number)
    return reply.get("warn_signal") if (reply := _ask()) else None


def on_warning(callback: Callable[[Memory | None], object]) -> bool:
    """Have `callback` run in the main thread at each warning. False if this payload gets no warnings.

    This process then gets the signal whatever else the payload runs.
    Other threads keep allocating meanwhile, so stop them first.
    """
    if not (number := warning_signal()):
        return False
    signal.signal(number, lambda *_: callback(memory()))
    _ask(listens=True)
    return True
