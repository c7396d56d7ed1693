"""What the commands that draw with rich have in common."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from pilotcg.base.text import printable
from pilotcg.base.units import GIB, MIB
from pilotcg.errors import Invalid

if TYPE_CHECKING:
    from pilotcg.analysis.reader import Reader

_PIPED_WIDTH, _WIDEST_COLUMN = 160, 50
STYLES = {
    "running": "green",
    "exited": "green",
    "warned": "yellow",
    "evicted": "yellow",
    "host_oom": "yellow",
    "paused": "blue",
    "stalled": "magenta",
    "memory_limit": "red",
}


def console() -> Console:
    """Plain when piped, or under NO_COLOR. Markup is off, since names come from users."""
    is_terminal = sys.stdout.isatty()
    return Console(
        markup=False,
        highlight=False,
        emoji=False,
        force_terminal=is_terminal,
        color_system="auto" if is_terminal and not os.environ.get("NO_COLOR") else None,
        width=None if is_terminal or "COLUMNS" in os.environ else _PIPED_WIDTH,
    )


def line(text: str, style: str = "") -> Text:
    """Anyone's text as one line, cut to fit."""
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def table(*headers: str) -> Table:
    """A header that starts with > is a right-aligned column."""
    result = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold")
    for header in headers:
        result.add_column(header.lstrip(">"), justify="right" if header[:1] == ">" else "left", no_wrap=True)
    return result


def print_columns(headers: list[str], rows: list[list[str]]) -> None:
    """As `table` draws it, for any number of rows: rich takes a millisecond for each. No figure is ever cut."""
    rows = [[header.lstrip(">") for header in headers], *([printable(cell) for cell in row] for row in rows)]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*rows)]
    form = " ".join(
        f"{{:{'>' if header[:1] == '>' else ''}{width}}}" for header, width in zip(headers, widths)
    )
    console().print(form.format(*rows[0]).rstrip(), style="bold", soft_wrap=True)
    print(*(form.format(*row).rstrip() for row in rows[1:]), sep="\n")


def short_size(size: float | None) -> str:
    if size is None:
        return "-"
    if size < 1000 * MIB:
        return f"{size / MIB:.0f}M"
    return f"{size / GIB:.1f}G" if size < 100 * GIB else f"{size / GIB:.0f}G"


def clock(moment: float, pattern: str = "%H:%M:%S") -> str:
    try:
        return time.strftime(pattern, time.localtime(moment))
    except (OverflowError, OSError, ValueError):
        return "?"


def progress() -> Progress:
    """A progress bar on standard error, if that is a terminal. It is erased at the end."""
    shown = bool(sys.stderr and sys.stderr.isatty())
    return Progress(console=Console(stderr=True), transient=True, disable=not shown, redirect_stdout=False)


@contextlib.contextmanager
def reading(reader: Reader) -> Iterator[None]:
    """Shows how far it has got. A pipe has no size to go by."""
    with progress() as bar:
        task = bar.add_task("reading", total=reader.size or None)
        reader.on_read = lambda size: bar.advance(task, size)
        yield


def files_or_pipe(files: list[str], command: str) -> list[str]:
    if not files and os.isatty(0):
        raise Invalid(f"name a FILE, or pipe one in. See `pilotcg {command} --help`")
    return files or ["-"]
