"""pilotcg top"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from pilotcg.base.text import tell
from pilotcg.cli import dashboard, terminal
from pilotcg.cli.parsing import Parser
from pilotcg.errors import Unreachable
from pilotcg.wire import client, statedir
from pilotcg.wire.documents import Status
from pilotcg.wire.messages import AskStatus

_REFRESH_SECONDS = 1.0
_REQUEST: AskStatus = {"op": "status", "fresh": True}


def parser() -> Parser:
    result = Parser("top", "Watch the pool live; q leaves. When piped, print one view.", "pilotcg top")
    result.add_state_dir()
    return result


def cpu_shares(before: Status, after: Status) -> dict[str, float]:
    earlier = {payload["id"]: payload for payload in before["payloads"]}
    return {
        payload["id"]: max(0, (payload["cpu_seconds"] or 0) - (old["cpu_seconds"] or 0)) / seconds
        for payload in after["payloads"]
        if (old := earlier.get(payload["id"]))
        and None not in (payload["cpu_seconds"], old["cpu_seconds"])
        and (seconds := payload["wall_seconds"] - old["wall_seconds"]) > 0
    }


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    saved = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        if saved:
            tty.setcbreak(0)
        yield
    finally:
        if saved:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _wants_to_leave() -> bool:
    if not os.isatty(0):
        time.sleep(_REFRESH_SECONDS)
        return False
    return bool(select.select([0], [], [], _REFRESH_SECONDS)[0]) and os.read(0, 1) in (b"q", b"Q", b"")


def _follow(state_dir: str, status: Status, console: Console) -> bool:
    """True if the manager ended for good."""
    cpu: dict[str, float] = {}
    banner, info = None, statedir.read_info(state_dir)
    with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            view = dashboard.render(status, console, height=console.height, cpu=cpu, banner=banner)
            live.update(view, refresh=True)
            if _wants_to_leave():
                return False
            try:
                before, status = status, client.ask(state_dir, _REQUEST, patience=1)["status"]
                cpu, banner = cpu_shares(before, status), None
            except Unreachable:
                if not statedir.is_tended(info := statedir.read_info(state_dir) or info):
                    return True
                banner = "the manager does not answer; waiting for its watchdog to replace it"


def main(arguments: list[str]) -> int:
    state_dir = statedir.required(parser().parse_args(arguments).state_dir)
    status, console = client.ask(state_dir, _REQUEST)["status"], terminal.console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        console.print(dashboard.render(status, console))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with contextlib.suppress(KeyboardInterrupt):
        if _follow(state_dir, status, console):
            tell("the manager has stopped. `pilotcg history` shows how its payloads ended")
    return 0
