"""`fleet --report`: one page of HTML that needs no other file."""

from __future__ import annotations

import base64
import html
import time
from collections.abc import Iterable, Sequence

from pilotcg.analysis import advice
from pilotcg.analysis.fleet import Fleet, is_baseline
from pilotcg.analysis.sample import Sample
from pilotcg.analysis.tally import Tally, ratio
from pilotcg.base.text import printable
from pilotcg.cli import fleet_text, plots
from pilotcg.cli.fleet_text import share

GROUPINGS = ("factor", "site", "day", "owner,factor", "width,factor")
_MOST_ROWS = 40
_LEFT_OUT = ("BOOKED", "IDLE", "REFUSED", "MODES")  # so that a table fits the page
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>pilotcg: what overbooking did</title>
<style>
  body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }}
  img {{ max-width: 100% }}
  div {{ overflow-x: auto }}
  table {{ border-collapse: collapse; font-size: 14px }}
  th, td {{ padding: 0.2rem 0.5rem; text-align: right; border-bottom: 1px solid #ddd }}
  td {{ white-space: nowrap }}
  tr > :first-child {{ text-align: left; max-width: 18rem; overflow: hidden; text-overflow: ellipsis }}
</style>
<h1>What overbooking did</h1>
{}
"""


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"


def _table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["".join(_element("th", each) for each in headers)]
    lines += ["".join(_element("td", cell) for cell in row) for row in rows]
    return "<div><table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def _gain_and_cost(fleet: Fleet) -> list[str]:
    overbooked, found = Tally(), fleet.comparison()
    for (name,), sums in fleet.tallies["factor"].items():
        if not is_baseline(fleet.factors[name]):
            overbooked.add(sums)
    sentences = [fleet_text.verdict(found)]
    if found.gain is not None and found.low is not None and found.high is not None:
        gain, low, high = (
            overbooked.core_seconds / 3600 * each for each in (found.gain, found.low, found.high)
        )
        sentences.append(
            f"That is {gain:,.0f} core-hours gained (95% interval {low:,.0f} to {high:,.0f}): "
            "so many more would it have taken to finish the same work without overbooking."
        )
    ended, total = fleet.whole.ended, fleet.total
    cost = (
        f"{total.outcomes.get('evicted', 0):,} evictions cost {ended['cpu_seconds_lost'] / 3600:,.1f} CPU hours, and "
        f"{total.outcomes.get('memory_limit', 0):,} kills at a limit cost {ended['cpu_seconds_lost_at_limit'] / 3600:,.1f}. "
        f"Together that is {share(total.work_lost, 1)} of the CPU time. {overbooked.pilots_lost:,} overbooked pilots "
        f"died, and {total.pilots_lost - overbooked.pilots_lost:,} others."
    )
    gained = [_element("p", each) for each in sentences]
    return [_element("h2", "Gain"), *gained, _element("h2", "Cost"), _element("p", cost)]


def _forecasts(fleet: Fleet, jobs: Sample) -> str:
    slot = jobs.slot()
    runs = jobs.runs_for(slot)[0] if slot else []
    if not slot or sum(run.succeeded for run in runs) < advice.FEWEST_RUNS:
        needs = f"{advice.FEWEST_RUNS} successful jobs, and the pilots' size from their journals or their ads"
        return _element("p", f"There is no forecast. It needs {needs}.")
    replays, rows = advice.Replays(runs, slot, 1.0, lambda: None), []
    for real, evicted, forecast in advice.checks(fleet, lambda: replays):
        found = fleet.comparison(real.name)
        gain = (
            "too little data"
            if found.gain is None
            else f"{found.gain:+.0%} ({found.low:+.0%} to {found.high:+.0%})"
        )
        losses = (share(forecast.work_lost - forecast.lost_at_limit, 1), share(ratio(evicted, 1), 1))
        slowdowns = (f"{forecast.slowdown:.2f}", fleet_text.cells(real)["SLOW"])
        rows.append((real.name, f"{forecast.work - 1:+.0%}", gain, *losses, *slowdowns))
    headers = [f"{what}, {kind}" for what in ("Gain", "Evicted", "Slowdown") for kind in ("forecast", "real")]
    method = f"The forecast replays {len(runs):,} of these jobs, in pilots that start without a prior."
    return _table(["Factors", *headers], rows) + _element("p", method)


def _section(fleet: Fleet, by: str) -> Sequence[str]:
    rows, title = list(fleet.rows(by).values()), f"By {by.replace(',', ' and ')}"
    if not rows:
        return []
    picture = base64.b64encode(plots.rendered(plots.of_fleet(fleet, by), "svg")).decode()
    names = [name for name in fleet_text.cells(rows[0]) if name not in _LEFT_OUT]
    shown = rows[-_MOST_ROWS:] if by == "day" else rows[:_MOST_ROWS]
    lines = ([row.name, *map(fleet_text.cells(row).__getitem__, names)] for row in shown)
    more = (
        f" {len(rows) - len(shown):,} more rows come from `pilotcg fleet --by {by}`." if shown != rows else ""
    )
    return [
        _element("h2", title),
        f'<img alt="{title}, as in the table below" src="data:image/svg+xml;base64,{picture}">',
        _table(["", *names], lines),
        f"<p>{_element('small', ' '.join(fleet_text.legend(by)) + more)}</p>",
    ]


def page(fleet: Fleet, jobs: Sample) -> bytes:
    began, ended = (time.strftime("%Y-%m-%d %H:%M", time.gmtime(each)) for each in fleet.period)
    total = fleet.total
    period = f"From {began} to {ended} UTC, {total.pilots:,} pilots held {total.core_hours:,.0f} core-hours"
    parts = [
        _element("p", f"{period} and ran {total.payloads:,} jobs."),
        *_gain_and_cost(fleet),
        _element("h2", "Forecast and result"),
        _forecasts(fleet, jobs),
        *(part for by in GROUPINGS for part in _section(fleet, by)),
    ]
    return _PAGE.format("\n".join(parts)).encode(errors="replace")
