"""For payloads written in Python: read your limit and use, and hear a warning.

from pilotcg import payload

payload.on_warning(lambda memory: save_checkpoint())   # needs `pilotcg run --warn-signal USR1`
if (memory := payload.memory()) and memory.share > 0.8:
    shrink_caches()
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from pilotcg.errors import PilotcgError
from pilotcg.wire import client
from pilotcg.wire.protocol import ID_VARIABLE

__all__ = ["Memory", "memory", "on_warning"]

_PATIENCE_SECONDS = 2.0


class Memory(NamedTuple):
    used: int
    """Bytes that cannot be reclaimed. Page cache is not counted."""
    limit: int
    evicting: bool
    """The pilot is short of memory, and has chosen this payload."""

    @property
    def share(self) -> float:
        return self.used / self.limit


def memory() -> Memory | None:
    """None outside `pilotcg run`, or if the manager does not answer within two seconds."""
    if not (os.environ.get(ID_VARIABLE) and (state_dir := os.environ.get("PILOTCG_STATE_DIR"))):
        return None
    try:
        reply = client.ask(state_dir, {"op": "own"}, _PATIENCE_SECONDS)
    except PilotcgError:
        return None
    return Memory(reply["used"], reply["limit"], reply["evicting"])


def on_warning(callback: Callable[[Memory | None], object]) -> bool:
    """Have `callback` run in the main thread at each warning. False if this payload gets no warnings.

    Other threads keep allocating meanwhile, so stop them first.
    """
    if not (number := os.environ.get("PILOTCG_SIGNAL_NUMBER")):
        return False
    signal.signal(int(number), lambda *_: callback(memory()))
    return True
