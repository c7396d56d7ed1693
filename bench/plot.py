"""`plot.py OUT` draws throughput and lost work against the overbooking factor."""

import json
import sys

from matplotlib.figure import Figure
from results import DIRECTORY

rows = list(json.loads((DIRECTORY / "throughput.json").read_text()).values())
figure = Figure(figsize=(9, 3.4), layout="constrained")
rate, lost = figure.subplots(1, 2)
for way, label, style in (
    ("under_pilotcg", "pilotcg", "o-"),
    ("under_plain_cgroups", "plain sub-cgroups", "s--"),
):
    alive = [row for row in rows if row["way"] == way and not row["pilot lost"]]
    rate.plot([row["factor"] for row in alive], [row["per minute"] for row in alive], style, label=label)
    lost.plot(
        [row["factor"] for row in alive], [100 * row["work lost"] for row in alive], style, clip_on=False
    )
for row in filter(lambda row: row["pilot lost"], rows):
    rate.plot(row["factor"], 0, "X", color="red", markersize=10, clip_on=False, label="pilot killed (plain)")
for axes, title in ((rate, "Payloads finished per minute"), (lost, "Running time lost to evictions, %")):
    axes.set(title=title, xlabel="overbooking factor", xticks=sorted({row["factor"] for row in rows}))
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
handles = {label: handle for handle, label in zip(*rate.get_legend_handles_labels())}
rate.legend(handles.values(), handles.keys(), frameon=False, loc="lower left")
figure.savefig(sys.argv[1], metadata={"Date": None} if sys.argv[1].endswith(".svg") else None)
