"""Gives each pilot a root manager. The managers live in their slots, and outlast this process."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import time
from typing import Any

from pilotcg.errors import Busy, PilotcgError, explain
from pilotcg.linux import files, ownership, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.linux.slot import is_tended, pools_in
from pilotcg.manager.watchdog import release_payloads, release_pilot
from pilotcg.policy.keys import Policy
from pilotcg.policy.merge import merge
from pilotcg.serving.loop import Loop
from pilotcg.serving.server import Caller, Peer, Quota, Route, Server, anyone
from pilotcg.serving.timers import log
from pilotcg.site import access
from pilotcg.startup import launch
from pilotcg.wire import messages as m
from pilotcg.wire import protocol, statedir
from pilotcg.wire.documents import Settings

RUNTIME = "/run/pilotcg"
PILOT_DIRECTORIES = f"{RUNTIME}/pilots"
OWNERSHIP_RECORDS = f"{RUNTIME}/slots"

CONNECTIONS_PER_USER = 64
REQUESTS_PER_SECOND = 50
PILOTS_PER_USER = 512
PILOTS_PER_SLOT = 16
ENDED_JOURNALS_PER_USER = 8
START_SECONDS = 120


class Service:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._policy = settings, Policy.of(settings)
        self._users = access.Users(self._policy)
        self._loop = Loop()
        self._starting: dict[str, int] = {}  # directory: the worker that is starting its manager

    def run(self, listener: socket.socket) -> None:
        for entry in self._users.unknown:
            log.warning("site.users names %r, which this host does not know", entry)
        if not (self._policy.site_users and self._policy.site_slots):
            log.warning("site.users or site.slots is empty, so every pilot will be refused")
        Server(self._loop, self.routes(), self._admit).serve(listener)
        self._loop.on_signals({signal.SIGTERM: self._loop.stop, signal.SIGINT: self._loop.stop})
        self._loop.run()

    def _admit(self, peer: Peer) -> Quota:
        self._users.require(peer)
        return Quota(peer.uid, CONNECTIONS_PER_USER, REQUESTS_PER_SECOND)

    def routes(self) -> list[Route[Any]]:
        return [
            Route[m.Start](m.Start, self._in_a_listed_slot, self._start),
            Route[m.Probe](m.Probe, self._in_a_listed_slot, self._probe),
            Route[m.Release](m.Release, self._in_a_listed_slot, self._release),
            Route[m.Find](m.Find, anyone, self._find),
        ]

    def _in_a_listed_slot(self, peer: Peer, request: object) -> None:
        access.slot_of(peer, self._policy)

    def _merged(self, pilots: Settings) -> Settings:
        Policy.of(pilots)
        return merge(self._settings, pilots)

    def _probe(self, client: Caller, request: m.Probe) -> m.Probed:
        return {
            "slot": access.slot_of(client.peer, self._policy).path,
            "settings": self._merged(request["settings"]),
        }

    def _find(self, client: Caller, request: m.Find) -> m.Found:
        cgroup = Mounts().cgroup_of(client.peer.process.pid) or ""
        for directory in _directories_of(client.peer.uid):
            info = statedir.read_info(directory)
            is_its_own = info.get("state_dir") == request["tag"] and is_within(
                cgroup, os.path.dirname(info["pool"] or "")
            )
            if is_its_own and statedir.is_tended(info):
                return {"home": directory}
        raise PilotcgError("the site service has no manager for that state directory")

    def _release(self, client: Caller, request: m.Release) -> m.Done:
        """Lift the brakes that a manager left on, if its watchdog died with it. The limits stay."""
        slot, callers = (
            access.slot_of(client.peer, self._policy),
            Mounts().cgroup_of(client.peer.process.pid) or "",
        )
        pools = pools_in(slot)
        for cgroup in slot.children() if pools and not any(map(is_tended, pools)) else ():
            if is_within(callers, cgroup.path):
                release_pilot(cgroup)
        for pool in pools:
            if os.stat(pool.path).st_uid == 0 and not is_tended(pool):
                release_payloads(pool, own_their_brakes=not self._policy.user_may_write("memory.high"))
        return {}

    def _start(self, client: Caller, request: m.Start) -> None:
        peer = client.peer
        slot = access.slot_of(peer, self._policy)
        request["settings"] = self._merged(request["settings"])
        if self._tidy(peer.uid) >= PILOTS_PER_USER or len(pools_in(slot)) >= PILOTS_PER_SLOT:
            raise PilotcgError(f"a user may have {PILOTS_PER_USER} pilots, and a slot {PILOTS_PER_SLOT}")
        if sum(f"/{peer.uid}-" in directory for directory in self._starting) >= CONNECTIONS_PER_USER:
            raise Busy("too many pilots are starting. Try again")
        directory = f"{PILOT_DIRECTORIES}/{peer.uid}-{time.time_ns()}"
        os.mkdir(directory, 0o750)
        os.chown(directory, 0, peer.gid)
        client.keep()
        self._fork_worker(client, request, slot, directory)

    def _fork_worker(self, client: Caller, request: m.Start, slot: Cgroup, directory: str) -> None:
        """Carving can wait on the pilot, so it happens in a process of its own."""
        answer, workers_end = os.pipe()
        if (worker := os.fork()) == 0:
            try:
                os.write(
                    workers_end, protocol.encode(_work(client.peer, request, slot, directory, workers_end))
                )
            finally:
                os._exit(0)
        os.close(workers_end)
        self._starting[directory] = worker
        deadline = self._loop.after(START_SECONDS, lambda: os.kill(worker, signal.SIGKILL))

        def relay() -> None:
            line = os.read(answer, 1 << 16)
            reply: Any = (
                protocol.decode(line) if line else protocol.failure(PilotcgError("the start was cut short"))
            )
            log.info("uid %d in %r: %r", client.peer.uid, slot.path, reply.get("error", "started"))
            if "error" in reply:
                client.send(reply)
            else:
                client.reply(reply)
            client.close()
            deadline.cancel()
            self._loop.unwatch(answer)
            os.close(answer)
            del self._starting[directory]
            self._loop.after(1, _reap)

        self._loop.watch(answer, relay)

    def _tidy(self, uid: int) -> int:
        """Keep the journals of the user's last few pilots. Returns how many still run."""
        ownership.forget_removed(OWNERSHIP_RECORDS)
        directories = _directories_of(uid)
        ended = [
            h
            for h in directories
            if h not in self._starting and not statedir.is_tended(statedir.read_info(h))
        ]
        for directory in ended[:-ENDED_JOURNALS_PER_USER]:
            shutil.rmtree(directory, ignore_errors=True)
        return len(directories) - len(ended)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _directories_of(uid: int) -> list[str]:
    return [
        f"{PILOT_DIRECTORIES}/{name}"
        for name in sorted(files.try_list(PILOT_DIRECTORIES))
        if name.startswith(f"{uid}-")
    ]


def _work(peer: Peer, request: m.Start, slot: Cgroup, directory: str, answer: int) -> m.Found | m.Failure:
    try:
        signal.set_wakeup_fd(-1)
        files.close_all_but({0, 1, 2, answer})
        _join_pilot(peer, slot)
        plan = launch.make_plan(
            request, "admin", directory, (peer.uid, peer.gid), slot, ownership_records=OWNERSHIP_RECORDS
        )
        launch.launch(plan)
    except PilotcgError as error:
        return protocol.failure(error)
    except OSError as error:
        return protocol.failure(PilotcgError(f"cannot carve {slot.path}: {explain(error)}"))
    return {"home": directory}


def _join_pilot(peer: Peer, slot: Cgroup) -> None:
    """The manager is charged to the pilot, and the batch system's clean-up ends it with the rest."""
    files.try_write("/proc/self/oom_score_adj", max(0, proc.oom_score(peer.process.pid)))
    for _ in range(10):  # another pilot's start may be moving the caller
        path = Mounts().cgroup_of(peer.process.pid) or ""
        is_in_a_pool = any(is_within(path, pool.path) for pool in pools_in(slot))
        if not peer.process.is_alive() or not is_within(path, slot.path) or is_in_a_pool:
            break
        access.require_roots_cgroups(slot, Cgroup(path))
        if Cgroup(path).try_write("cgroup.procs", os.getpid()):
            return
    raise PilotcgError("the caller has left its slot")
