"""The manager: builds its parts, adopts what a predecessor left, and runs until the pilot ends.

main PLAN_FD LEDGER_FD HEARTBEAT_FD
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import resource
import select
import signal
import sys
import time

from pilotcg import boot
from pilotcg.backends.base import Backend
from pilotcg.config import Policy
from pilotcg.errors import explain
from pilotcg.linux import libc
from pilotcg.linux.proc import Process
from pilotcg.manager import status, watchdog
from pilotcg.manager.admission import Admission
from pilotcg.manager.api import Api
from pilotcg.manager.arbiter import Arbiter
from pilotcg.manager.endings import KILL_PATIENCE, Endings
from pilotcg.manager.home import Home
from pilotcg.manager.ledger import Ledger
from pilotcg.manager.monitor import Monitor
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.warner import Warner
from pilotcg.plan import Plan
from pilotcg.policy.warnings import Phase
from pilotcg.serving.loop import Loop, log
from pilotcg.serving.server import Client, Server

_NEIGHBOUR_PATIENCE = 30.0
_SUPERVISORS_PATIENCE = 15.0  # to salvage and report, when the pilot stops


def _make_backend(loop: Loop, plan: Plan, policy: Policy) -> Backend:
    if plan.mode == "polling":
        from pilotcg.backends.polling import PollingBackend

        return PollingBackend()
    from pilotcg.backends.cgroup_pool import CgroupBackend

    return CgroupBackend(loop, plan, policy)


class Manager:
    def __init__(self, plan: Plan, ledger: Ledger, heartbeat: int) -> None:
        self._loop, self._heartbeat = Loop(), heartbeat
        policy = Policy.of(plan.settings)
        self._pilot = pilot = Pilot(self._loop, plan, policy, _make_backend(self._loop, plan, policy), ledger)
        self._endings, self._warner, self._ranking = Endings(pilot), Warner(pilot), Ranking(pilot)
        self._arbiter = Arbiter(pilot, self._endings, self._warner)
        self._monitor = Monitor(pilot, self._endings, self._warner, self._arbiter, self._ranking)
        admission = Admission(pilot, self._endings, self._warner, self._arbiter, self._monitor, self._ranking)
        api = Api(pilot, admission, self._endings, self._monitor, self._ranking, self._warner, self._stop)
        self._home = Home(pilot, Server(self._loop, api.handlers(), api.admit))
        pilot.on_change.append(self._ranking.outdate)
        self._stop_clients: list[Client] = []
        self._kill_at: float | None = None
        self.is_orphaned = False

    def run(self) -> None:
        pilot, loop = self._pilot, self._loop
        loop.pulse_every(watchdog.BEAT_SECONDS, self._beat)
        is_first = pilot.totals.managers == 0
        pilot.totals.managers += 1
        os.set_blocking(self._heartbeat, False)
        if is_first:
            self._home.tend()
        else:
            self._recover()
        loop.on_signals(
            {
                signal.SIGTERM: lambda: self._stop(delay=pilot.policy.grace),
                signal.SIGINT: self._stop,
                signal.SIGQUIT: self._stop,
                signal.SIGHUP: lambda: None,
            }
        )
        loop.watch(self._heartbeat, self._lose_watchdog, select.EPOLLERR)
        for chore in (self._home.tend, self._endings.tend, self._arbiter.forget_old_ooms, self._check_pilot):
            loop.every(1.0, chore)
        loop.every(1.0, self._arbiter.rebudget)
        loop.after(0, self._home.tend)
        loop.after(0, lambda: self._become_ready(time.monotonic() + (_NEIGHBOUR_PATIENCE if is_first else 0)))
        if pilot.totals.is_stopping:
            self._stop()
        loop.run()

    def _become_ready(self, deadline: float) -> None:
        """Another pilot in the slot must shrink its pool before this one can have its share."""
        self._arbiter.rebudget()
        if self._pilot.budget.waits_for_neighbour and time.monotonic() < deadline:
            self._loop.after(0.1, lambda: self._become_ready(deadline))
            return
        self._pilot.save_totals()
        self._beat(watchdog.READY)

    def _beat(self, sign: bytes = watchdog.BEAT) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._heartbeat, sign)

    def _lose_watchdog(self) -> None:
        self.is_orphaned = True
        self._loop.stop()

    def _recover(self) -> None:
        pilot = self._pilot
        self._endings.recall()
        for record in sorted(pilot.ledger.inherited.values(), key=lambda record: record["started"]):
            payload = Payload(**record)
            pilot.enrol(payload)
            self._monitor.follow(payload)
        pilot.ledger.inherited.clear()
        pilot.backend.sweep(set(pilot.payloads))
        for payload in pilot.loop.with_pulse(pilot.payloads.values()):
            with contextlib.suppress(FileNotFoundError):  # its launch, or its removal, was cut short
                self._adopt(payload)
        pilot.announce(f"a new manager adopted {len(pilot.payloads)} payloads")

    def _adopt(self, payload: Payload) -> None:
        """Any grace that was under way is over: the watchdog has lifted the brakes."""
        self._warner.dismiss_aide(payload)
        if payload.is_doomed:
            payload.intent = None
        if not payload.is_ending:
            payload.measure()
            self._warner.set_phase(payload, Phase.ARMED if payload.phase is Phase.ARMED else Phase.SPENT)
            self._warner.review(payload)
            payload.enclosure.guard(lambda: self._monitor.undo_tampering(payload))

    def _check_pilot(self) -> None:
        watched = self._pilot.plan.pilot
        has_gone = watched is not None and not Process(*watched).is_alive()
        if self._kill_at is None and (has_gone or not self._pilot.backend.pilot_is_present()):
            log.info("the pilot has ended")
            self._stop()

    def _stop(self, client: Client | None = None, delay: float = 0) -> None:
        """Refuse new payloads, kill the running ones after `delay`, and end when all have their reports."""
        if client:
            self._stop_clients.append(client)
        self._pilot.totals.is_stopping = True
        self._pilot.save_totals()
        self._pilot.changed()
        if self._kill_at is None:
            self._loop.after(0, self._wind_down)
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + delay)

    def _wind_down(self) -> None:
        pilot = self._pilot
        overdue = time.monotonic() - (self._kill_at or 0)
        for payload in pilot.top_level():
            if overdue > KILL_PATIENCE + _SUPERVISORS_PATIENCE:
                self._endings.abandon(payload, "pilot_stopped")
            elif overdue >= 0 and not payload.is_ending and payload.main.is_alive():
                self._endings.kill(
                    payload, "pilot_stopped" if payload.supervisor.is_alive() else "supervisor_lost"
                )
        if pilot.payloads or pilot.waiting:
            self._loop.after(0.02, self._wind_down)
            return
        last_status = status.describe(pilot)
        self._beat()
        pilot.backend.dismantle()
        self._home.leave()
        for client in self._stop_clients:
            client.reply(status=last_status)
        self._loop.stop()


def main() -> int:
    plan_fd, ledger_fd, heartbeat = map(int, sys.argv[1:])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s pilotcg: %(message)s")
    logging.raiseExceptions = False  # a full disk
    most_fds = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_fds, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    try:
        libc.signal_when_orphaned(signal.SIGCONT)  # or a stopped manager would not see its watchdog die
        manager = Manager(Plan(**json.loads(os.pread(plan_fd, 1 << 20, 0))), Ledger(ledger_fd), heartbeat)
        manager.run()
    except OSError as error:
        log.error("%s", explain(error))
        return 1
    if manager.is_orphaned:
        log.warning("the watchdog has gone; this process takes its place")
        os.close(heartbeat)
        command = [*boot.command_for("pilotcg.manager.watchdog"), str(plan_fd), str(ledger_fd)]
        os.execv(command[0], command)
    return 0
