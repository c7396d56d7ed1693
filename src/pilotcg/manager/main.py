"""The manager's process: its sockets, signals, threads and heartbeat, around the core and its driver.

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
import time
from typing import cast

from pilotcg import backends, boot
from pilotcg.backends.base import PayloadGroup, Topic, Wakeup
from pilotcg.base.clock import Clock
from pilotcg.errors import PilotcgError, explain
from pilotcg.linux import libc, proc
from pilotcg.manager import watchdog
from pilotcg.manager.access import Access
from pilotcg.manager.core import Core
from pilotcg.manager.core import events as e
from pilotcg.manager.core.state import Host, ManagerState
from pilotcg.manager.directory import Directory
from pilotcg.manager.driver import Driver
from pilotcg.manager.ranking import Ranking
from pilotcg.serving import server
from pilotcg.serving.loop import Loop
from pilotcg.serving.system_log import SystemLog
from pilotcg.serving.timers import log
from pilotcg.serving.worker import LogHandler, Worker
from pilotcg.wire import client, protocol
from pilotcg.wire import messages as m
from pilotcg.wire import plan as plans
from pilotcg.wire.documents import ManagerInfo
from pilotcg.wire.ledger import Ledger

_READY_PATIENCE = 30.0
_CHECKPOINT_SECONDS = 60.0
_LAST_WRITE_SECONDS = 4.0  # less than the silence that the watchdog allows
_STOPS: dict[int, Topic] = {
    signal.SIGTERM: "drain",
    signal.SIGINT: "drain",
    signal.SIGQUIT: "stop",
}


class Manager:
    def __init__(self, plan_fd: int, ledger_fd: int, heartbeat: int) -> None:
        self._heartbeat, self._beat_at = heartbeat, 0.0
        os.set_blocking(heartbeat, False)
        self._loop = loop = Loop(Clock(self._read_the_time))
        self._plan, self._ledger = plans.read(plan_fd), (ledger := Ledger(ledger_fd))
        self._checkpoint_due = 0.0
        # Each payload takes a connection and perhaps a watch, and some descriptors must stay free.
        most_payloads = max(1, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4 - 24) // 2)
        host = Host(loop.clock, time.time, most_payloads, os.getpid(), os.getppid())
        self._backend = backend = backends.for_plan(loop, self._plan, self._submit)
        self._state = state = ManagerState(self._plan, backend, host, ledger.inherited)
        self._driver = Driver(Core(state), loop, ledger, backend, self)
        self._ranking = Ranking(loop, state, self._submit)
        self._system_log, self._disk = SystemLog(), Worker()

        routes = (access := Access(state)).routes(self._submit)
        self._server = server.Server(loop, routes, access.admit, self._hang_up)
        self._spare_server = server.Server(loop, routes, access.admit_pilot, self._hang_up)
        for_payloads = [route for route in routes if route.shape is m.AskOwn]  # this needs none of our files
        self._for_containers = server.Server(loop, for_payloads, access.admit_payload)
        keepers = filter(None, map(proc.Process.find, (os.getppid(), os.getpid())))
        info: ManagerInfo = {
            "keepers": [process.identity for process in keepers],
            "is_narrowed": self._plan["is_narrowed"],
            "within": self._plan["within"],
            "mode": self._plan["mode"],
            "state_dir": self._plan["state_dir"],
            "pool": self._plan["pool"],
            "on_failure": state.policy.on_failure,
            "pilots_job_ad": self._plan["pilots_job_ad"],
        }
        self._directory = Directory(self._plan, info)
        self._squeezer: Worker | None = None
        self.is_orphaned = False

    def _submit(self, event: e.Event) -> None:
        self._driver.submit(event)

    def _hang_up(self, caller: server.Caller) -> None:
        self._submit(e.HungUp(caller))

    def _read_the_time(self) -> float:
        """Each reading is a sign of life, so that a long piece of work is not taken for silence."""
        if (now := time.monotonic()) >= self._beat_at + watchdog.BEAT_SECONDS / 2:
            self._beat_at = now
            self._beat(watchdog.BEAT)
        return now

    def _beat(self, sign: bytes) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._heartbeat, sign)

    def run(self) -> None:
        loop, is_first = self._loop, self._state.totals["managers"] == 1
        if is_first and (listener := self._directory.new_listener()):  # so that a failure fails the start
            self._server.serve(listener)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        loop.on_signals(_STOPS, lambda number: self._submit(Wakeup(_STOPS[number])))
        loop.watch(self._heartbeat, self._lose_watchdog, select.EPOLLERR)
        self._submit(Wakeup("start"))
        self._serve_without_a_file(self._for_containers, protocol.OWN_SOCKET_PREFIX + self._plan["id"])
        self._serve_without_a_file(self._spare_server, client.spare_address(self._plan["directory"]))
        self._become_ready(loop.now() + _READY_PATIENCE, is_first)
        loop.run()

    def _serve_without_a_file(self, which: server.Server, name: str) -> None:
        try:
            which.serve(server.listen_abstract(name))
        except OSError:  # a predecessor may still hold the name
            self._loop.after(1, lambda: self._serve_without_a_file(which, name))

    def _become_ready(self, deadline: float, is_first: bool) -> None:
        """Another pilot in the slot must shrink its pool before this one can have its share."""
        lacks_its_share = is_first and self._state.budget.waits_for_neighbour
        if (lacks_its_share or self._state.storing_from is not None) and self._loop.now() < deadline:
            self._loop.after(0.005, lambda: self._become_ready(deadline, is_first))
        else:
            self._beat(watchdog.READY)

    def _lose_watchdog(self) -> None:
        """Taking the watchdog's place needs an exec, which would wait for a thread that hangs on the disk."""
        self._loop.unwatch(self._heartbeat)
        self.is_orphaned = True
        self._disk.submit(lambda: self._loop.call_from_thread(self._loop.stop))

    def rank(self, effect: e.Rank) -> None:
        self._ranking.outdate(effect.newcomer)

    def audit(self, effect: e.Audit) -> None:
        if (plan := self._plan)["mode"] == "admin":
            self._system_log.write(effect.event, pilot=plan["id"], uid=plan["uid"], **effect.fields)

    def store(self, effect: e.Store) -> None:
        checkpoint = None
        if effect.entries or self._loop.now() >= self._checkpoint_due:
            checkpoint = self._ledger.read_lasting()
            self._checkpoint_due = self._loop.now() + _CHECKPOINT_SECONDS

        def on_the_disk() -> None:
            with contextlib.suppress(OSError):  # the next second brings another try
                if listener := self._directory.new_listener():
                    self._loop.call_from_thread(lambda: self._server.serve(listener))
            result = self._directory.store(effect.entries, checkpoint)
            self._loop.call_from_thread(lambda: self._driver.report(e.Done(effect, result)))

        self._disk.submit(on_the_disk)

    def squeeze(self, effect: e.Squeeze) -> None:
        def apart() -> None:
            fits = cast(PayloadGroup, effect.payload.group).squeeze(effect.limit)
            self._loop.call_from_thread(lambda: self._driver.report(e.Done(effect, fits)))

        self._squeezer = self._squeezer or Worker()
        self._squeezer.submit(apart)

    def leave(self, effect: e.Leave) -> None:
        self._backend.dismantle()
        self._beat(watchdog.DONE)
        self._disk.submit(
            lambda: self._directory.leave(
                effect.status, self._ledger.read_lasting() if effect.is_dormant else None
            )
        )
        self._disk.wait(_LAST_WRITE_SECONDS)
        for caller in effect.callers:
            caller.reply({"status": effect.status, "unwritten": effect.unwritten})
            caller.close(patience=_LAST_WRITE_SECONDS)
        self.is_orphaned = False
        self._loop.stop()


def _run(plan_fd: int, ledger_fd: int, heartbeat: int) -> int | None:
    """The exit status, or None if the watchdog has gone."""
    try:
        libc.signal_when_orphaned(signal.SIGCONT)  # or a stopped manager would not see its watchdog die
        manager = Manager(plan_fd, ledger_fd, heartbeat)
        manager.run()
        return None if manager.is_orphaned else 0
    except PilotcgError as error:  # a plan, a policy key or a ledger of a later release
        log.error("this manager cannot take over the pilot: %s", error)
        return watchdog.HOPELESS
    except OSError as error:
        log.error("%s", explain(error))
    except Exception:
        log.exception("the manager has crashed")
    return 1


def main() -> int:
    plan_fd, ledger_fd, heartbeat = map(int, sys.argv[1:])
    handler = LogHandler()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s pilotcg: %(message)s", handlers=[handler])
    most_fds = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_fds, 65536), most_fds))
    if (status := _run(plan_fd, ledger_fd, heartbeat)) is None:
        log.warning("the watchdog has gone; this process takes its place")
    handler.worker.wait(1)
    if status is not None:
        os._exit(status)  # without waiting for a thread that hangs
    os.close(heartbeat)
    command = [*boot.command_for("pilotcg.manager.watchdog"), str(plan_fd), str(ledger_fd)]
    os.execv(command[0], command)
