"""Gives each pilot a root manager. The managers live in their slots, and outlast this process."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import pwd
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from pilotcg.batch import slurm
from pilotcg.batch.slurm import settings as slurm_settings
from pilotcg.errors import Busy, Denied, PilotcgError
from pilotcg.linux import brakes
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.linux.slot import pilot_of, pools_in
from pilotcg.policy import review
from pilotcg.policy.keys import Policy
from pilotcg.policy.merge import merge
from pilotcg.serving import system_log
from pilotcg.serving.loop import Loop
from pilotcg.serving.server import Caller, Peer, Quota, Route, Server, anyone
from pilotcg.serving.system_log import SystemLog
from pilotcg.serving.timers import log
from pilotcg.site import access, check, pilots, usage, worker
from pilotcg.wire import messages as m
from pilotcg.wire import protocol, statedir
from pilotcg.wire.documents import Settings

_MOST_REQUEST_BYTES = 512 * 1024  # a pilot's policy may have a large prior
CONNECTIONS_PER_USER = 64
REQUESTS_PER_SECOND = 50
PILOTS_PER_USER = 512
PILOTS_PER_SLOT = 16
START_SECONDS = 120
_CUT_SHORT = "the start was cut short"


def _also_to_stderr(line: str | None) -> None:
    """Under systemd that leads to the system's log too, so there it is only for a node without /dev/log."""
    if line and not ("JOURNAL_STREAM" in os.environ and system_log.is_there()):
        log.info("%s", line)


@functools.cache
def _name_of(uid: int) -> str | None:
    """The user's name. It is looked up only once, since a directory service may be slow."""
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return None


class Service:
    def __init__(self, settings: Settings, load: Callable[[], Settings] | None = None) -> None:
        """`load` reads the policy again, at SIGHUP."""
        self._load = load or (lambda: settings)
        self._loop = Loop()
        self._starting: set[str] = set()  # the directories whose managers are being started
        self._system_log, self._refusals_log = SystemLog(), SystemLog()  # so that refusals crowd out no start
        self._refusals: collections.deque[m.Refusal] = collections.deque(maxlen=50)
        self._revivals = pilots.Revivals()
        self._starts = self._refusal_count = 0
        self._reload_error: str | None = None
        self._adopt(settings)

    def _adopt(self, settings: Settings) -> None:
        self._site = access.SitePolicy(settings)
        for problem in review.clashes(settings) + check.unknown_users(self._site):
            log.warning("%s", problem)
        if obstacle := check.slurms_obstacle(self._site.common):
            log.warning("%s", obstacle)

    def _reload(self) -> None:
        try:
            self._adopt(self._load())
            self._reload_error = None
        except PilotcgError as error:
            self._reload_error = f"{error}. The last good policy stays in force"
        self._audit("reload", error=self._reload_error)

    def _audit(self, event: str, **fields: object) -> None:
        line = (self._refusals_log if event == "refusal" else self._system_log).write(event, **fields)
        _also_to_stderr(line)

    def run(self, listener: socket.socket, on_ready: Callable[[], object] = lambda: None) -> None:
        Server(self._loop, self.routes(), self._admit, most_bytes=_MOST_REQUEST_BYTES).serve(listener)
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self._loop.on_signals(numbers, lambda n: self._reload() if n == signal.SIGHUP else self._loop.stop())
        self._loop.every(1, self._clear_up)
        self._loop.every(10, lambda: pilots.forget_old(self._starting))
        for directory in pilots.directories():
            self._revivals.hold(directory)
        on_ready()
        self._loop.run()

    def _clear_up(self) -> None:
        self._revivals.tend(self._starting)
        for pool in pilots.tend(self._starting, self._write_usage):
            self._audit("stop", pilot=pilot_of(Cgroup(pool)), pool=pool, by="the site service")

    def _write_usage(self, record: dict[str, Any]) -> bool:
        """Log a usage record. Unlike other lines, it is never dropped for the log's rate limit."""
        line = system_log.format_line("usage", usage.fields_of(record, _name_of(record["uid"])))
        if is_taken := system_log.send(line):
            _also_to_stderr(line)
        return is_taken

    def _refuse(self, peer: Peer, error: PilotcgError) -> PilotcgError:
        self._refusals.append({"time": time.time(), "uid": peer.uid, "reason": str(error)})
        self._refusal_count += 1
        self._audit("refusal", uid=peer.uid, reason=str(error))
        return error

    def _admit(self, peer: Peer) -> Quota:
        try:
            if peer.uid != 0:
                self._site.settings_for(peer)
        except Denied as error:
            raise self._refuse(peer, error) from None
        return Quota(peer.uid, CONNECTIONS_PER_USER, REQUESTS_PER_SECOND)

    def routes(self) -> list[Route[Any]]:
        return [
            Route[m.Start](m.Start, self._listed_user_and_slot, self._start),
            Route[m.Probe](m.Probe, self._listed_user_and_slot, self._probe),
            Route[m.Release](m.Release, self._listed_user_and_slot, self._release),
            Route[m.Find](m.Find, anyone, self._find),
            Route[m.AskSite](m.AskSite, self._root_only, self._describe),
        ]

    def _listed_user_and_slot(self, peer: Peer, request: m.Start | m.Probe | m.Release) -> None:
        try:
            self._site.settings_for(peer)
            slot = self._slot_of(peer)
            if request["op"] != "release" and (obstacle := slurm_settings.obstacle_in(slot)):
                raise PilotcgError(obstacle)
        except PilotcgError as error:
            raise self._refuse(peer, error) from None

    def _root_only(self, peer: Peer, request: object) -> None:
        if peer.uid != 0:
            raise Denied("only root may see other users' pilots")

    def _slot_of(self, peer: Peer) -> Cgroup:
        return access.slot_of(peer, self._site.common)

    def _merged(self, peer: Peer, pilots_own: Settings) -> Settings:
        Policy.of(pilots_own)
        return merge(self._site.settings_for(peer), pilots_own)

    def _probe(self, caller: Caller, request: m.Probe) -> m.Probed:
        slot = self._slot_of(caller.peer)
        return {"slot": slot.path, "settings": self._merged(caller.peer, request["settings"])}

    def _describe(self, caller: Caller, request: m.AskSite) -> m.SiteState:
        return {
            "starts": self._starts,
            "refusals": self._refusal_count,
            "recent_refusals": list(self._refusals),
            "reload_error": self._reload_error,
            "obstacle": check.slurms_obstacle(self._site.common),
        }

    def _find(self, caller: Caller, request: m.Find) -> m.Found:
        cgroup = Mounts().cgroup_of(caller.peer.process.pid) or ""
        for directory in pilots.directories(caller.peer.uid):
            info = statedir.read_info(directory)
            is_named = info.get("state_dir") == request["tag"] and statedir.is_tended(info)
            if is_named and is_within(cgroup, slurm.slot_around(Cgroup(info["pool"] or "").parent).path):
                return {"home": directory}
        raise PilotcgError("the site service has no manager for that state directory")

    def _release(self, caller: Caller, request: m.Release) -> m.Released:
        """If a manager's watchdog died with it, bring them back, or else lift the brakes that it left on."""
        if self._revivals.tend(self._starting, caller.peer.uid):
            return {"is_reviving": True}
        slot, callers = self._slot_of(caller.peer), Mounts().cgroup_of(caller.peer.process.pid) or ""
        pools, policy = pools_in(slot), Policy.of(self._site.settings_for(caller.peer))
        tended = pilots.managed_pools()
        for cgroup in slot.children() if pools and tended.isdisjoint(pool.path for pool in pools) else ():
            if is_within(callers, cgroup.path):
                brakes.release_pilot(slot, cgroup)
        for pool in pools:
            if os.stat(pool.path).st_uid == 0 and pool.path not in tended:
                owns_brakes = not policy.user_may_write("memory.high")
                brakes.release_payloads(pool, own_their_brakes=owns_brakes, for_good=True)
        return {"is_reviving": False}

    def _start(self, caller: Caller, request: m.Start) -> None:
        peer, slot = caller.peer, self._slot_of(caller.peer)
        request["settings"] = self._merged(peer, request["settings"])
        pilots.forget_old(self._starting)
        running = sum(
            each in self._starting or pilots.is_running(each) for each in pilots.directories(peer.uid)
        )
        if running >= PILOTS_PER_USER or len(pools_in(slot)) >= PILOTS_PER_SLOT:
            bounds = f"a user may have {PILOTS_PER_USER} pilots, and a slot {PILOTS_PER_SLOT}"
            raise self._refuse(peer, PilotcgError(bounds))
        if sum(f"/{peer.uid}-" in directory for directory in self._starting) >= CONNECTIONS_PER_USER:
            raise Busy("too many pilots are starting. Try again")
        directory, lock = pilots.new_directory(peer.uid, peer.gid)
        caller.keep()
        pid, answer = worker.fork(peer, request, slot, directory, lock)
        self._starting.add(directory)
        deadline = self._loop.after(START_SECONDS, lambda: os.kill(pid, signal.SIGKILL))

        def relay() -> None:
            line = os.read(answer, 1 << 16)
            reply: Any = protocol.decode(line) if line else protocol.failure(PilotcgError(_CUT_SHORT))
            if "error" in reply:
                self._refuse(peer, PilotcgError(reply["error"]))
                caller.send(reply)
            else:
                self._starts += 1
                policy, offered = Policy.of(request["settings"]), slot.words("cgroup.controllers")
                lacking = ", ".join(check.missing_controllers(policy, offered).values())
                pool = Cgroup(statedir.read_info(directory).get("pool") or "")
                self._audit(
                    "start",
                    pilot=pilot_of(pool),
                    uid=peer.uid,
                    slot=slot.path,
                    without_effect=lacking or None,
                )
                self._revivals.hold(directory)  # before the pilot can start a payload
                caller.reply(reply)
                if caller.is_open:
                    pilots.mark_claimed(directory)
            caller.close()
            deadline.cancel()
            self._loop.unwatch(answer)
            os.close(answer)
            os.close(lock)
            self._starting.remove(directory)
            self._loop.after(1, _reap)

        self._loop.watch(answer, relay)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
