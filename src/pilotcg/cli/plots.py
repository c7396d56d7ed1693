"""The pictures behind --plot. matplotlib is an optional extra, since worker nodes have no use for it."""

from __future__ import annotations

import importlib
import os
from typing import Any

from pilotcg.analysis.advice import Advice
from pilotcg.analysis.fleet import Row
from pilotcg.base.text import printable
from pilotcg.errors import Invalid, PilotcgError

_KINDS = (".svg", ".png", ".pdf")
_MOST_BARS = 15


def new_figure(path: str) -> Any:
    """Called before the long work, so that a mistake costs no wait."""
    if not path.lower().endswith(_KINDS) or not os.path.isdir(os.path.dirname(path) or "."):
        kinds = ", ".join(_KINDS)
        raise Invalid(f"--plot: cannot write {path}. Name a {kinds} file in a directory that exists")
    try:
        return importlib.import_module("matplotlib.figure").Figure(figsize=(9, 3.6), layout="constrained")
    except ImportError:
        raise PilotcgError("--plot needs matplotlib. Install it with: pip install matplotlib") from None


def draw_advice(figure: Any, advice: Advice, path: str) -> None:
    base = advice.forecasts[0].cores_at_work or 1
    gain, loss = figure.subplots(1, 2)
    curves = {"cores as granted": advice.forecasts, "cores overbooked too": advice.cpu_forecasts}
    for label, rows in curves.items():
        factors = [row.overbook for row in rows]
        gain.plot(factors, [row.cores_at_work / base for row in rows], "o-", label=label)
        loss.plot(factors, [100 * row.work_lost for row in rows], "o-")
    for label, row, colour in (("auto", advice.auto, "C2"), ("auto and pause", advice.auto_pause, "C3")):
        if row:
            gain.axhline(row.cores_at_work / base, color=colour, linestyle="--", label=label)
            loss.axhline(100 * row.work_lost, color=colour, linestyle="--")
    gain.set(xlabel="memory factor", ylabel="work done, over that at 1.0")
    loss.set(xlabel="memory factor", ylabel="core-seconds lost, %")
    gain.legend()
    figure.savefig(path)


def draw_fleet(figure: Any, rows: list[Row], path: str) -> None:
    rows = rows[:_MOST_BARS][::-1]
    work, memory, loss = figure.subplots(1, 3, sharey=True)
    places = range(len(rows))
    work.barh(places, [row.work_per_core_hour or 0 for row in rows])
    memory.barh(places, [100 * (row.memory_used_of_booked or 0) for row in rows], color="C2")
    loss.barh(places, [100 * (row.work_lost or 0) for row in rows], color="C3")
    work.set_yticks(places, [printable(row.name)[:30] for row in rows], parse_math=False)
    work.set(xlabel="CPU hours finished per core-hour")
    memory.set(xlabel="memory used, % of booked")
    loss.set(xlabel="CPU time lost, %")
    figure.savefig(path)
