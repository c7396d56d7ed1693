"""An IPython extension: a memory warning interrupts the running cell, and the kernel lives on."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from pilotcg import payload
from pilotcg.base.units import format_size

__all__ = ["MemoryInterrupt", "load_ipython_extension"]


class MemoryInterrupt(KeyboardInterrupt):
    """As with the stop button, `except Exception` does not swallow it."""

    def _render_traceback_(self) -> list[str]:
        return [f"MemoryInterrupt: {self}"]  # a full traceback would need memory that is not there


def _explain(memory: payload.Memory | None) -> str:
    if memory and memory.evicting:
        return (
            "pilotcg: this machine is short of memory, and the kernel is about to be stopped. Save your work."
        )
    figures = f" ({format_size(memory.used)} of {format_size(memory.limit)})" if memory else ""
    return (
        f"pilotcg interrupted this cell because the kernel is close to its memory limit{figures}. "
        "Your variables are kept. Free some with `del`, or the kernel will be killed without another warning."
    )


def _previous_death() -> str | None:
    """Jupyter restarts a kernel with the same arguments, so the last one's report is at our own path."""
    path = os.environ.get("PILOTCG_REPORT", "")
    try:
        with open(path) as file:
            report = json.load(file)
        os.unlink(path)
        return f"pilotcg: the previous kernel was lost. {report['message']}" if report["cause"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


class _Guard:
    def __init__(self) -> None:
        self._is_running_a_cell = False
        self._to_say = _previous_death()

    def before_cell(self, *_: object) -> None:
        if self._to_say:
            print(self._to_say, file=sys.stderr, flush=True)
            self._to_say = None
        payload.memory()  # lets the manager re-arm the warning at once, if memory has been freed
        self._is_running_a_cell = True

    def after_cell(self, *_: object) -> None:
        self._is_running_a_cell = False

    def on_warning(self, memory: payload.Memory | None) -> None:
        if self._is_running_a_cell:
            self._is_running_a_cell = False
            raise MemoryInterrupt(_explain(memory))
        self._to_say = (
            "pilotcg: the kernel ran low on memory while no cell was running. Free some with `del`."
        )


def load_ipython_extension(shell: Any) -> None:
    guard = _Guard()
    payload.on_warning(guard.on_warning)
    shell.events.register("pre_run_cell", guard.before_cell)
    shell.events.register("post_run_cell", guard.after_cell)
    shell.set_custom_exc((MemoryInterrupt,), _show)


def _show(shell: Any, kind: type, error: MemoryInterrupt, *_: object, **__: object) -> None:
    shell._showtraceback(kind, error, error._render_traceback_())
