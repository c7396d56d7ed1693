"""Draws a status, for `status` and `top`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping

from rich.console import Console, Group, RenderableType
from rich.text import Text

from pilotcg.base.text import printable
from pilotcg.base.units import format_duration, format_size
from pilotcg.cli.terminal import STYLES, clock, line, short_size, table
from pilotcg.wire.documents import PayloadStatus, PoolStatus, Status
from pilotcg.wire.report import OUTCOMES

_WIDE = 120
_FIXED_COLUMNS_WIDTH = 48
_FIGURES = (">CACHE", ">CPU", ">WEIGHT", ">PSI", ">PRI")


class _Pen:
    def __init__(self, console: Console) -> None:
        self.width = console.width
        is_unicode = console.is_terminal and console.encoding.startswith("utf")
        self._full, self._empty = ("█", "░") if is_unicode else ("#", ".")
        self._levels = "▁▂▃▄▅▆▇█" if is_unicode else "_.,-~=*#"

    def bar(self, share: float, width: int, style: str) -> Text:
        full = min(width, max(round(share * width), share > 0.005))
        return Text.assemble((self._full * full, style), (self._empty * (width - full), "bright_black"))

    def trend(self, values: list[int], top: int, width: int) -> Text:
        steps = (min(len(self._levels) - 1, value * len(self._levels) // top) for value in values[-width:])
        return Text("".join(self._levels[step] for step in steps).rjust(width), "cyan")


def _heat(share: float) -> str:
    return "red" if share >= 0.9 else "yellow" if share >= 0.75 else "green"


def _header(status: Status) -> Text:
    totals, pool = status["totals"], status["pool"]
    parts = [
        status["mode"] + (" (best effort)" if status["mode"] == "polling" else " mode"),
        *(["only observing"] if status["observing"] else []),
        f"up {format_duration(totals['seconds'])}",
        f"{len(status['payloads'])} running",
        *([f"{pool['waiting']} waiting"] if pool["waiting"] else []),
        *(f"{totals['outcomes'][name]} {name}" for name in OUTCOMES if name in totals["outcomes"]),
    ]
    text = line("pilotcg  " + ", ".join(parts))
    text.stylize("bold", 0, len("pilotcg"))
    return text


def _pool_bars(pool: PoolStatus, pen: _Pen) -> list[Text]:
    scale = max(pool["bookable"], pool["allocation"], pool["limit"], 1)
    fill, allocation = pool["used"] / max(pool["limit"], 1), pool["allocation"]
    factors = f"{pool['booked'] / allocation:.2f}x of {pool['bookable'] / allocation:.2f}x"
    rows = [
        ("used", pool["used"], _heat(fill), f"{fill:.0%} of the limit"),
        ("limit", pool["limit"], "blue", "evicts here"),
        ("allocation", allocation, "blue", "from the site"),
        ("booked", pool["booked"], "cyan", factors),
    ]
    width, bars = max(5, min(pen.width - 41, 100)), []
    for name, size, style, remark in rows:
        bar, figure = pen.bar(size / scale, width, style), f"{format_size(size):>11}  "
        bars.append(Text.assemble(f"{name:11}", bar, figure, (remark, "dim"), no_wrap=True))
    return bars


def _factors(status: Status, width: int) -> list[Text]:
    pool, factor = status["pool"], status["pool"]["overbook_cpus"]
    is_fixed = pool["most_bookable"] == pool["bookable"] and pool["overbook_reason"].startswith("fixed")
    if is_fixed and not factor:
        return []
    rows = [("overbook", f"{pool['overbook']:.2f}x: {pool['overbook_reason']}")]
    if factor:
        reason = (
            None if pool["overbook_cpus_reason"] == pool["overbook_reason"] else pool["overbook_cpus_reason"]
        )
        booked = f"{pool['booked_cpus']:g} of {pool['cpus']:g} cores x {factor:.2f}"
        rows.append(("cores", ": ".join(filter(None, (booked, reason)))))
    lines = [(name, textwrap.wrap(printable(text), max(20, width - 11))) for name, text in rows]
    return [
        line(f"{'' if number else name:11}{text}")
        for name, texts in lines
        for number, text in enumerate(texts)
    ]


def _state(payload: PayloadStatus) -> str:
    return "extra" if (payload["state"], payload["class"]) == ("running", "extra") else payload["state"]


def _payload_table(
    status: Status, payloads: list[PayloadStatus], pen: _Pen, cpu: Mapping[str, float]
) -> RenderableType:
    bar, trend = (24, 16) if pen.width >= _WIDE else (10, 8)
    result = table("NAME", "STATE", "MEMORY", ">USED", ">LIMIT", "TREND", *_FIGURES)
    result.columns[0].max_width = max(6, pen.width - _FIXED_COLUMNS_WIDTH - bar - trend)
    for payload in payloads:
        memory = payload["memory"]
        top = memory["limit"] or status["pool"]["limit"] or 1
        lifetime_cpu = (payload["cpu_seconds"] or 0) / max(payload["wall_seconds"], 0.01)
        result.add_row(
            line(("+" if payload["parent"] else "") + payload["name"]),
            Text(_state(payload), STYLES[payload["state"]]),
            pen.bar(memory["used"] / top, bar, _heat(memory["used"] / top)),
            short_size(memory["used"]),
            short_size(memory["limit"]),
            pen.trend([*payload["trend"], memory["used"]], top, trend),
            short_size(memory["cache"]),
            f"{cpu.get(payload['id'], lifetime_cpu):.0%}",
            str(payload["cpu_weight"]),
            "-" if payload["pressure"] is None else f"{payload['pressure']:.0%}",
            str(payload["priority"]),
        )
    return result


def _urgency(payload: PayloadStatus, status: Status) -> tuple[bool, bool, float]:
    share = payload["memory"]["used"] / (payload["memory"]["limit"] or status["pool"]["limit"] or 1)
    return payload["state"] == "running", payload["id"] != status["next_victim"], -round(share, 2)


def _footer(status: Status, events: int) -> list[Text]:
    payloads = status["payloads"]
    victim = next((each["name"] for each in payloads if each["id"] == status["next_victim"]), "nobody")
    stalled = [(payload["name"], payload["stall"]["detail"]) for payload in payloads if payload["stall"]]
    return [
        line(f"next to be evicted: {victim}", "bold"),
        *(line(problem, "red") for problem in status["problems"]),
        *(line(f"{name} is stalled: {detail}", "magenta") for name, detail in stalled[:2]),
        *(
            line(f"{clock(event['time'])} " + ": ".join(filter(None, (event["name"], event["text"]))), "dim")
            for event in status["events"][-events:]
        ),
    ]


def render(
    status: Status,
    console: Console,
    *,
    height: int | None = None,
    cpu: Mapping[str, float] | None = None,
    banner: str | None = None,
) -> RenderableType:
    """With a `height`, the payloads that need attention are kept and the rest are counted."""
    pen = _Pen(console)
    header = line(banner, "bold red") if banner else _header(status)
    top = [header, *_pool_bars(status["pool"], pen), *_factors(status, pen.width), Text()]
    footer = [Text(), *_footer(status, events=max(3, (height or 30) // 6))]
    payloads = sorted(status["payloads"], key=lambda payload: _urgency(payload, status))
    if height is None:
        footer += [Text(f"note: {text}", "dim") for text in status["limitations"]]
    elif len(payloads) > (rows := max(1, height - len(top) - len(footer) - 1)):
        footer.insert(0, line(f"and {len(payloads) - rows + 1} more; `pilotcg status` lists all", "dim"))
        payloads = payloads[: rows - 1]
    body = _payload_table(status, payloads, pen, cpu or {}) if status["payloads"] else Text("no payloads")
    return Group(*top, body, *footer)
