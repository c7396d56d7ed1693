"""The manager's process: its socket, its signals and its heartbeat, around the core.

main PLAN_FD LEDGER_FD HEARTBEAT_FD
"""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import select
import signal
import sys

from pilotcg import backends, boot
from pilotcg.errors import PilotcgError, explain
from pilotcg.linux import libc
from pilotcg.manager import status, watchdog
from pilotcg.manager.access import Access
from pilotcg.manager.api import Api
from pilotcg.manager.context import Context
from pilotcg.manager.core import Core
from pilotcg.manager.directory import Directory
from pilotcg.manager.ledger import Ledger
from pilotcg.policy.keys import Policy
from pilotcg.serving.loop import Loop
from pilotcg.serving.server import Server
from pilotcg.serving.timers import log
from pilotcg.wire import plan as plans

_NEIGHBOUR_PATIENCE = 30.0


class Manager:
    def __init__(self, plan_fd: int, ledger_fd: int, heartbeat: int) -> None:
        self._loop, self._heartbeat = Loop(), heartbeat
        plan, ledger = plans.read(plan_fd), Ledger(ledger_fd)
        policy = Policy.of(plan["settings"])
        self._context = Context(self._loop, plan, policy, backends.for_plan(self._loop, plan, policy), ledger)
        self._core = Core(self._context, on_stopped=self._leave)
        access = Access(self._core)
        self._api = Api(self._core, access)
        self._directory = Directory(
            self._context,
            Server(self._loop, self._api.routes(), access.admit),
            Server(self._loop, self._api.routes_for_containers(), access.admit_payload),
        )
        self.is_orphaned = False

    def run(self) -> None:
        core, loop = self._core, self._loop
        loop.pulse_every(watchdog.BEAT_SECONDS, self._beat)
        os.set_blocking(self._heartbeat, False)
        if is_first := self._context.totals["managers"] == 1:
            self._directory.tend()
        core.start()
        loop.on_signals(
            {
                signal.SIGTERM: lambda: core.stop(delay=self._context.policy.grace),
                signal.SIGINT: lambda: core.stop(delay=self._context.policy.grace),
                signal.SIGQUIT: core.stop,
                signal.SIGHUP: lambda: None,
            }
        )
        loop.watch(self._heartbeat, self._lose_watchdog, select.EPOLLERR)
        loop.every(1.0, self._directory.tend)
        loop.every(1.0, self._check_pilot)
        loop.after(0, self._directory.tend)
        loop.after(0, lambda: self._become_ready(loop.now() + (_NEIGHBOUR_PATIENCE if is_first else 0)))
        loop.run()

    def _become_ready(self, deadline: float) -> None:
        """Another pilot in the slot must shrink its pool before this one can have its share."""
        self._core.arbiter.rebudget()
        if self._core.payloads.budget.waits_for_neighbour and self._loop.now() < deadline:
            self._loop.after(0.1, lambda: self._become_ready(deadline))
            return
        self._context.save()
        self._beat(watchdog.READY)

    def _beat(self, sign: bytes = watchdog.BEAT) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._heartbeat, sign)

    def _lose_watchdog(self) -> None:
        self.is_orphaned = True
        self._loop.stop()

    def _check_pilot(self) -> None:
        if not self._context.is_stopping and self._context.pilot_has_gone():
            log.info("the pilot has ended")
            self._core.stop()

    def _leave(self) -> None:
        last_status = status.describe(self._core)
        self._context.audit("stop", payloads=sum(last_status["totals"]["outcomes"].values()))
        self._beat()
        self._context.backend.dismantle()
        self._directory.leave(last_status)
        for caller in self._api.awaiting_stop:
            caller.reply({"status": last_status})
        self._loop.stop()


def main() -> int:
    plan_fd, ledger_fd, heartbeat = map(int, sys.argv[1:])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s pilotcg: %(message)s")
    logging.raiseExceptions = False  # a full disk
    most_fds = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_fds, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    try:
        libc.signal_when_orphaned(signal.SIGCONT)  # or a stopped manager would not see its watchdog die
        manager = Manager(plan_fd, ledger_fd, heartbeat)
        manager.run()
    except PilotcgError as error:  # a plan, a policy key or a ledger of a later release
        log.error("this manager cannot take over the pilot: %s", error)
        return watchdog.HOPELESS
    except OSError as error:
        log.error("%s", explain(error))
        return 1
    if manager.is_orphaned:
        log.warning("the watchdog has gone; this process takes its place")
        os.close(heartbeat)
        command = [*boot.command_for("pilotcg.manager.watchdog"), str(plan_fd), str(ledger_fd)]
        os.execv(command[0], command)
    return 0
