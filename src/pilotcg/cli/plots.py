"""The pictures behind --plot and --report. matplotlib is an optional extra, since worker nodes have no use for it."""

from __future__ import annotations

import importlib
import io
import math
import os
from typing import Any

from pilotcg.analysis.advice import Advice
from pilotcg.analysis.fleet import Fleet, is_of_jobs
from pilotcg.base.text import printable
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import files

KINDS = (".svg", ".png", ".pdf")
_MOST_BARS = 15


def prepare(flag: str, path: str, kinds: tuple[str, ...] = KINDS) -> None:
    """Called before the long work, so that the user hears of a mistake at once."""
    if not path.lower().endswith(kinds) or not os.path.isdir(os.path.dirname(path) or "."):
        raise Invalid(
            f"{flag}: cannot write {path}. Name a {', '.join(kinds)} file in a directory that exists"
        )
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise PilotcgError(f"{flag} needs matplotlib. Install it with: pip install matplotlib") from None


def _new_figure(title: str, inches_high: float) -> Any:
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(10, inches_high), layout="constrained"
    )
    figure.suptitle(title, fontweight="bold")
    return figure


def rendered(figure: Any, kind: str) -> bytes:
    figure.savefig(data := io.BytesIO(), format=kind)
    return data.getvalue()


def save(figure: Any, path: str) -> None:
    files.write_output(path, rendered(figure, path[-3:].lower()))


def of_advice(advice: Advice) -> Any:
    figure = _new_figure("What overbooking would gain and lose", 6)
    by_memory, by_cores = figure.subplots(2, 2, sharey="row", sharex="col").T
    with_cores = [advice.best_for_memory, *advice.cpu_forecasts]
    columns = (
        (by_memory, advice.forecasts, "overbook", "memory factor, with the cores as granted"),
        (by_cores, with_cores, "overbook_cpus", "core factor, each with its best memory factor"),
    )
    learners = {
        "auto": advice.auto,
        "auto with a prior": advice.auto_warm,
        "auto and pause": advice.auto_pause,
    }
    best = advice.recommended
    for (gain, loss), rows, factor, meaning in columns:
        factors = [getattr(row, factor) for row in rows]
        margins = [row.work * (row.margin or 0) for row in rows]
        gain.errorbar(
            factors, [row.work for row in rows], margins, fmt="o-", capsize=3, label="fixed factors"
        )
        loss.plot(factors, [100 * row.work_lost for row in rows], "o-")
        loss.set(xlabel=meaning)
        for number, (label, row) in enumerate(learners.items(), 1):
            if row:
                margin, colour = row.work * (row.margin or 0), f"C{number}"
                gain.axhline(row.work, color=colour, linestyle="--", label=label)
                gain.axhspan(row.work - margin, row.work + margin, color=colour, alpha=0.15, linewidth=0)
                loss.axhline(100 * row.work_lost, color=colour, linestyle="--")
        name = "recommended" if best.overbook else "recommended: auto with a prior"
        for axes, value in ((gain, best.work), (loss, 100 * best.work_lost)):
            axes.plot(getattr(best, factor) or factors[-1], value, "k*", markersize=14, label=name, zorder=5)
    for row in with_cores:
        at = row.overbook_cpus, row.work
        by_cores[0].annotate(
            f"{row.overbook:g}", at, xytext=(0, -16), textcoords="offset points", ha="center"
        )
    by_memory[0].set(ylabel="work over the baseline's,\nwith 95% intervals")
    by_memory[1].set(ylabel="core time lost, %", ylim=(-0.05, max(1, by_memory[1].get_ylim()[1])))
    figure.legend(*by_memory[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def of_fleet(fleet: Fleet, by: str) -> Any:
    every = list(fleet.rows(by).items())
    keys, rows = (
        zip(*reversed(every[-_MOST_BARS:] if by == "day" else every[:_MOST_BARS])) if every else ((), ())
    )
    figure = _new_figure(f"Work, memory and loss by {by.replace(',', ' and ')}", 1.6 + 0.3 * len(rows))
    work, memory, loss = figure.subplots(1, 3, sharey=True)
    places, margins = range(len(rows)), fleet.margins(by)
    errors = [margins.get(key) or math.nan for key in keys]
    work.barh(places, [row.work_per_core_hour or 0 for row in rows], xerr=errors, capsize=3)
    memory.barh(places, [100 * (row.memory_used_of_booked or 0) for row in rows], color="C2")
    loss.barh(places, [100 * (row.work_lost or 0) for row in rows], color="C3")
    work.set_yticks(places, [printable(row.name)[:44] for row in rows], parse_math=False)
    per = "booked core-hour" if is_of_jobs(by) else "core-hour,\nwith 95% intervals"
    work.set(xlabel=f"CPU hours finished\nper {per}")
    memory.set(xlabel="memory used, % of booked")
    loss.set(xlabel="CPU time lost, %", xlim=(0, None))
    return figure
