"""pilotcg start"""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time

from pilotcg import client, grant, policy_file, statedir
from pilotcg.cli import modes
from pilotcg.cli.parsing import Parser, checked
from pilotcg.cli.stop import stop_manager
from pilotcg.config import parse_value
from pilotcg.errors import PilotcgError, Unreachable
from pilotcg.linux.slot import locked
from pilotcg.plan import Wish
from pilotcg.protocol import Message
from pilotcg.text import tell
from pilotcg.units import MIB, format_size, parse_cpus, parse_integer, parse_size

_OTHER_START_PATIENCE = 180.0


def _overbook(text: str) -> str:
    parse_value("pool.overbook", text)
    return text


def parser() -> Parser:
    result = Parser(
        "start",
        "Start a manager for this pilot, and print `export` lines for the shell.",
        'eval "$(pilotcg start)"',
        'eval "$(pilotcg start --config policy.yaml --memory 16G --overbook 1.25 --pilot-pid $$)"',
    )
    add = result.add_argument
    add("--config", metavar="FILE", help="the policy file")
    add(
        "--state-dir",
        metavar="DIR",
        help="for the socket and journal (default: $PILOTCG_STATE_DIR, or a new one)",
    )
    add(
        "--memory",
        metavar="SIZE",
        type=checked(parse_size),
        help="the allocation (default: what the site granted)",
    )
    add(
        "--cpus",
        metavar="N",
        type=checked(parse_cpus),
        help="the pilot's CPUs (default: what the site granted)",
    )
    add("--overbook", metavar="X", type=checked(_overbook), help="overrides pool.overbook")
    add("--mode", choices=("auto", *modes.MODES), default="auto", help="auto takes the strongest")
    add("--cgroup", metavar="PATH", help="the slot, for delegated mode; root must name it")
    add(
        "--pilot-pid",
        metavar="PID",
        type=checked(lambda t: parse_integer(t, 1, 2**22)),
        help="end when it does",
    )
    add("--foreground", action="store_true", help="log to standard error, and stay until the manager ends")
    return result


def _prepare(flag: str | None) -> str:
    path = statedir.named(flag) or tempfile.mkdtemp(prefix="pilotcg-")
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise PilotcgError(
            f"cannot use {path}: {error.strerror}. Give --state-dir a writable directory"
        ) from None
    return path


def _start_or_find(options: argparse.Namespace, wish: Wish) -> tuple[Message, Message]:
    """The manager's card and status."""
    state_dir = wish.state_dir
    with locked(state_dir, _OTHER_START_PATIENCE):
        card = statedir.read_card(client.locate(state_dir))
        if not statedir.is_tended(card):
            _, reasons = modes.start(wish, options.mode, options.cgroup, log_to_stderr=options.foreground)
            tell(*reasons)
        elif options.mode not in ("auto", card["mode"]):
            raise PilotcgError(f"a manager in {card['mode']} mode already runs in {state_dir}. Stop it first")
        else:
            tell(f"a manager already runs in {state_dir}, and keeps the settings that it started with")
    card = statedir.read_card(client.locate(state_dir))
    return card, client.ask(state_dir, {"op": "status"})["status"]


def _hold_stop_signals() -> set[int]:
    """Keep them pending, so that one which comes during the start leaves no manager behind."""
    wanted = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    held: set[int] = {number for number in wanted if signal.getsignal(number) != signal.SIG_IGN}
    signal.pthread_sigmask(signal.SIG_BLOCK, held)
    return held


def _stay(state_dir: str, card: Message, stop_signals: set[int]) -> None:
    """A manager removes its card before it ends, so the last one seen says whom to wait for."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    home = client.locate(state_dir)
    while statedir.is_tended(card := statedir.read_card(home) or card):
        if stop_signals.isdisjoint(signal.sigpending()):
            time.sleep(0.2)
            continue
        signal.sigwait(stop_signals)
        try:
            stop_manager(state_dir)
        except Unreachable:
            if statedir.read_card(home):  # or it was already on its way out
                raise


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    settings = policy_file.load(options.config)
    if options.overbook:
        settings["pool.overbook"] = options.overbook
    wish = Wish(
        settings=settings,
        state_dir=_prepare(options.state_dir),
        allocation=options.memory or grant.memory(),
        cpus=options.cpus or grant.cpus(),
        pilot_pid=options.pilot_pid,
        pilots_job_ad=os.environ.get("_CONDOR_JOB_AD") or None,
    )
    stop_signals = _hold_stop_signals() if options.foreground else set()
    try:
        card, status = _start_or_find(options, wish)
    except PilotcgError:
        if statedir.named(options.state_dir) is None and not os.listdir(wish.state_dir):
            os.rmdir(wish.state_dir)
        raise
    pool = status["pool"]
    summary = f"{status['mode']} mode: {format_size(pool['limit'])} for payloads, {format_size(pool['bookable'])} to book"
    tell(summary, *status["limitations"])
    exports = {
        "PILOTCG_STATE_DIR": wish.state_dir,
        "PILOTCG_MODE": status["mode"],
        "PILOTCG_ADVERTISE_MEMORY": str(pool["bookable"] // MIB),
    }
    sys.stdout.buffer.write(
        os.fsencode("".join(f"export {k}={shlex.quote(v)}\n" for k, v in exports.items()))
    )
    sys.stdout.buffer.flush()
    if options.foreground:
        _stay(wish.state_dir, card, stop_signals)
    return 0
