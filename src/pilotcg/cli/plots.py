"""The pictures behind --plot. matplotlib is an optional extra, since worker nodes have no use for it."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

from pilotcg.analysis.advice import Advice
from pilotcg.analysis.fleet import Fleet
from pilotcg.base.text import printable
from pilotcg.errors import Invalid, PilotcgError

_KINDS = (".svg", ".png", ".pdf")
_MOST_BARS = 15


def new_figure(path: str) -> Any:
    """Called before the long work, so that the user hears of a mistake at once."""
    if not path.lower().endswith(_KINDS) or not os.path.isdir(os.path.dirname(path) or "."):
        kinds = ", ".join(_KINDS)
        raise Invalid(f"--plot: cannot write {path}. Name a {kinds} file in a directory that exists")
    try:
        return importlib.import_module("matplotlib.figure").Figure(figsize=(9, 3.6), layout="constrained")
    except ImportError:
        raise PilotcgError("--plot needs matplotlib. Install it with: pip install matplotlib") from None


def draw_advice(figure: Any, advice: Advice, path: str) -> None:
    gain, loss = figure.subplots(1, 2)
    curves = {"cores as granted": advice.forecasts, "cores overbooked too": advice.cpu_forecasts}
    for label, rows in curves.items():
        factors, margins = [row.overbook for row in rows], [row.work * (row.margin or 0) for row in rows]
        gain.errorbar(factors, [row.work for row in rows], margins, fmt="o-", capsize=3, label=label)
        loss.plot(factors, [100 * row.work_lost for row in rows], "o-")
    learners = {
        "auto": advice.auto,
        "auto with a prior": advice.auto_warm,
        "auto and pause": advice.auto_pause,
    }
    for number, (label, row) in enumerate(learners.items(), 2):
        if row:
            margin, colour = row.work * (row.margin or 0), f"C{number}"
            gain.axhline(row.work, color=colour, linestyle="--", label=label)
            gain.axhspan(row.work - margin, row.work + margin, color=colour, alpha=0.15, linewidth=0)
            loss.axhline(100 * row.work_lost, color=colour, linestyle="--")
    best = advice.recommended
    name = "recommended" if best.overbook else "recommended: auto with a prior"
    for axes, value in ((gain, best.work), (loss, 100 * best.work_lost)):
        axes.plot(
            best.overbook or advice.forecasts[-1].overbook, value, "k*", markersize=14, label=name, zorder=5
        )
    gain.set(xlabel="memory factor", ylabel="work over today's,\nwith 95% intervals")
    loss.set(xlabel="memory factor", ylabel="core time lost, %")
    figure.legend(*gain.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)


def draw_fleet(figure: Any, fleet: Fleet, by: str, path: str) -> None:
    rows = fleet.rows(by)[-_MOST_BARS:][::-1] if by == "day" else fleet.rows(by)[:_MOST_BARS][::-1]
    work, memory, loss = figure.subplots(1, 3, sharey=True)
    places, margins = range(len(rows)), [fleet.margin(by, row.name) or math.nan for row in rows]
    work.barh(places, [row.work_per_core_hour or 0 for row in rows], xerr=margins, capsize=3)
    memory.barh(places, [100 * (row.memory_used_of_booked or 0) for row in rows], color="C2")
    loss.barh(places, [100 * (row.work_lost or 0) for row in rows], color="C3")
    work.set_yticks(places, [printable(row.name)[:30] for row in rows], parse_math=False)
    work.set(xlabel="CPU hours finished per core-hour,\nwith 95% intervals")
    memory.set(xlabel="memory used, % of booked")
    loss.set(xlabel="CPU time lost, %")
    figure.savefig(path)
