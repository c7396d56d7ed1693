"""pilotcg start"""

from __future__ import annotations

import os
import shlex
import signal
import sys
import time

from pilotcg.base.text import tell
from pilotcg.base.units import MIB, format_size, parse_cpus, parse_integer, parse_lifetime, parse_size
from pilotcg.cli.parsing import Parser, checked, text_for
from pilotcg.cli.stop import stop_manager
from pilotcg.errors import Unreachable
from pilotcg.pilot import Pilot
from pilotcg.policy.keys import Policy, parse_value
from pilotcg.startup import modes
from pilotcg.wire import client, label, statedir
from pilotcg.wire.documents import ManagerInfo


def parser() -> Parser:
    result = Parser(
        "start",
        "Start a manager for this pilot, and print `export` lines for the shell.",
        'eval "$(pilotcg start)"',
        'eval "$(pilotcg start --config policy.yaml --memory 16G --overbook 1.25 --pilot-pid $$)"',
    )
    add, pid = result.add_argument, checked(lambda text: parse_integer(text, 1, 2**22))
    size, cpus = text_for(parse_size), checked(parse_cpus)
    factor = text_for(lambda text: parse_value("pool.overbook", text))
    add("--config", metavar="FILE", help="the policy file")
    add("--state-dir", metavar="DIR", help="for the socket and journal (default: $PILOTCG_STATE_DIR, or new)")
    add("--memory", metavar="SIZE", type=size, help="the allocation (default: what the site granted)")
    add("--cpus", metavar="N", type=cpus, help="the pilot's CPUs (default: what the site granted)")
    life = text_for(parse_lifetime)
    add(
        "--lifetime",
        metavar="DURATION",
        type=life,
        help="how long the pilot may live (default: the site's limit)",
    )
    add("--overbook", metavar="X", type=factor, help="overrides pool.overbook: a factor, or auto")
    add("--overbook-cpus", metavar="X", type=factor, help="overrides pool.overbook_cpus: a factor, or auto")
    add("--observe", action="store_true", help="measure and report, but limit, warn, refuse and kill nothing")
    add("--mode", choices=("auto", *modes.MODES), default="auto", help="auto takes the strongest")
    add("--cgroup", metavar="PATH", help="the slot, for delegated mode; root must name it")
    add("--pilot-pid", metavar="PID", type=pid, help="end when it does")
    add("--site", metavar="NAME", default="", help="the site's name in the log, for `fleet`")
    add("--entry", metavar="NAME", default="", help="the factory entry's name, likewise")
    add("--foreground", action="store_true", help="log to standard error, and stay until the manager ends")
    return result


def _hold_stop_signals() -> set[int]:
    """Keep them pending, so that one which comes during the start leaves no manager behind."""
    wanted = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    held: set[int] = {number for number in wanted if signal.getsignal(number) != signal.SIG_IGN}
    signal.pthread_sigmask(signal.SIG_BLOCK, held)
    return held


def _await_graces(pilot: Pilot, stop_signals: set[int]) -> None:
    """A site that has sent SIGTERM to the payloads too times their grace itself. A second signal ends the wait."""
    while stop_signals.isdisjoint(signal.sigpending()):
        time.sleep(0.5)
        if not any(payload["terminated"] for payload in pilot.status(fresh=False)["payloads"]):
            return


def _stay(pilot: Pilot, info: ManagerInfo, stop_signals: set[int]) -> None:
    """A manager removes pilot.json before it ends, so the last one seen says whom to wait for."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    directory = client.locate(pilot.state_dir)
    while statedir.is_tended(info := statedir.read_info(directory) or info):
        if stop_signals.isdisjoint(signal.sigpending()):
            time.sleep(0.2)
            continue
        is_terminated = signal.sigwait(stop_signals) == signal.SIGTERM
        try:
            if is_terminated:
                _await_graces(pilot, stop_signals)
            stop_manager(pilot)
        except Unreachable:
            if statedir.read_info(directory):  # or it was already on its way out
                raise


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    stop_signals = _hold_stop_signals() if options.foreground else set()
    pilot = Pilot.start(
        memory=options.memory,
        cpus=options.cpus,
        lifetime=options.lifetime,
        overbook=options.overbook,
        overbook_cpus=options.overbook_cpus,
        observe=options.observe,
        mode=options.mode,
        config=options.config,
        state_dir=statedir.named(options.state_dir),
        cgroup=options.cgroup,
        pilot_pid=options.pilot_pid,
        log_to_stderr=options.foreground,
    )
    tell(*pilot.notes)
    info, status = statedir.read_info(client.locate(pilot.state_dir)), pilot.status(fresh=False)
    pool = status["pool"]
    summary = f"{status['mode']} mode: {format_size(pool['limit'])} for payloads, {format_size(pool['bookable'])} to book"
    if not os.isatty(2):
        fixed_part = label.fixed_part(status, Policy.of(status["policy"]).factors)
        tell(f"{label.IN_LOG}{fixed_part}{time.time():.0f}|{options.site[:200]}|{options.entry[:200]}")
    tell(f"{summary} (only observing)" if status["observing"] else summary, *status["limitations"])
    exports = {
        "PILOTCG_STATE_DIR": pilot.state_dir,
        "PILOTCG_MODE": status["mode"],
        "PILOTCG_ADVERTISE_MEMORY": str(pool["most_bookable"] // MIB),
    }
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in exports.items())
    sys.stdout.buffer.write(os.fsencode(script))
    sys.stdout.buffer.flush()
    if options.foreground:
        _stay(pilot, info, stop_signals)
    return 0
