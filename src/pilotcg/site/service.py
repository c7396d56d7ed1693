"""Gives each pilot a root manager. The managers live in their slots, and outlast this process."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import time

from pilotcg import config, protocol, statedir
from pilotcg.config import Policy, Settings
from pilotcg.errors import Busy, PilotcgError, explain
from pilotcg.linux import custody, files, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.linux.slot import is_tended, pools_in
from pilotcg.manager import bootstrap
from pilotcg.manager.watchdog import release_payloads
from pilotcg.plan import Wish
from pilotcg.protocol import Message
from pilotcg.serving.fields import Fields
from pilotcg.serving.loop import Loop, log
from pilotcg.serving.server import Client, Peer, Quota, Server
from pilotcg.site import access

RUNTIME = "/run/pilotcg"
HOMES = f"{RUNTIME}/pilots"
CUSTODY = f"{RUNTIME}/slots"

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
        self._starting: dict[str, int] = {}  # home: the worker that is starting its manager

    def run(self, listener: socket.socket) -> None:
        for entry in self._users.unknown:
            log.warning("site.users names %r, which this host does not know", entry)
        if not (self._policy.site_users and self._policy.site_slots):
            log.warning("site.users or site.slots is empty, so every pilot will be refused")
        handlers = {"start": self._start, "probe": self._probe, "find": self._find, "release": self._release}
        Server(self._loop, handlers, self._admit).serve(listener)
        self._loop.on_signals({signal.SIGTERM: self._loop.stop, signal.SIGINT: self._loop.stop})
        self._loop.run()

    def _admit(self, peer: Peer) -> Quota:
        self._users.require(peer)
        return Quota(peer.uid, CONNECTIONS_PER_USER, REQUESTS_PER_SECOND)

    def _merged(self, fields: Fields) -> Settings:
        pilots = fields.settings("settings")
        Policy.of(pilots)
        return config.merge(self._settings, pilots)

    def _probe(self, client: Client, fields: Fields) -> Message:
        return {"slot": access.slot_of(client.peer, self._policy).path, "settings": self._merged(fields)}

    def _find(self, client: Client, fields: Fields) -> Message:
        tag, cgroup = fields.text("tag", 4096), Mounts().cgroup_of(client.peer.process.pid) or ""
        for home in _homes_of(client.peer.uid):
            card = statedir.read_card(home)
            is_its_own = card.get("state_dir") == tag and is_within(cgroup, os.path.dirname(card["pool"]))
            if is_its_own and statedir.is_tended(card):
                return {"home": home}
        raise PilotcgError("the site service has no manager for that state directory")

    def _release(self, client: Client, fields: Fields) -> Message:
        """Lift the brakes that a manager left on, if its watchdog died with it. The limits stay."""
        for pool in pools_in(access.slot_of(client.peer, self._policy)):
            if os.stat(pool.path).st_uid == 0 and not is_tended(pool):
                release_payloads(pool, own_their_brakes=not self._policy.user_may_write("memory.high"))
        return {}

    def _start(self, client: Client, fields: Fields) -> None:
        peer = client.peer
        slot = access.slot_of(peer, self._policy)
        wish = Wish(
            settings=self._merged(fields),
            state_dir=fields.text("state_dir", 4096),
            allocation=fields.integer("allocation") if fields.has("allocation") else None,
            cpus=fields.number("cpus", 0.01, 100_000),
            pilot_pid=fields.pid("pilot_pid") if fields.has("pilot_pid") else None,
            private_request=fields.integer("private_request") if fields.has("private_request") else None,
            pilots_job_ad=fields.optional_text("pilots_job_ad", 4096),
        )
        if self._tidy(peer.uid) >= PILOTS_PER_USER or len(pools_in(slot)) >= PILOTS_PER_SLOT:
            raise PilotcgError(f"a user may have {PILOTS_PER_USER} pilots, and a slot {PILOTS_PER_SLOT}")
        if sum(f"/{peer.uid}-" in home for home in self._starting) >= CONNECTIONS_PER_USER:
            raise Busy("too many pilots are starting. Try again")
        home = f"{HOMES}/{peer.uid}-{time.time_ns()}"
        os.mkdir(home, 0o750)
        os.chown(home, 0, peer.gid)
        client.keep()
        self._fork_worker(client, wish, slot, home)

    def _fork_worker(self, client: Client, wish: Wish, slot: Cgroup, home: str) -> None:
        """Carving can wait on the pilot, so it happens in a process of its own."""
        answer, workers_end = os.pipe()
        if (worker := os.fork()) == 0:
            try:
                os.write(workers_end, protocol.encode(_work(client.peer, wish, slot, home, workers_end)))
            finally:
                os._exit(0)
        os.close(workers_end)
        self._starting[home] = worker
        deadline = self._loop.after(START_SECONDS, lambda: os.kill(worker, signal.SIGKILL))

        def relay() -> None:
            line = os.read(answer, 1 << 16)
            reply = (
                protocol.decode(line) if line else protocol.failure(PilotcgError("the start was cut short"))
            )
            log.info("uid %d in %r: %r", client.peer.uid, slot.path, reply.get("error", "started"))
            client.send(reply)
            client.close()
            deadline.cancel()
            self._loop.unwatch(answer)
            os.close(answer)
            del self._starting[home]
            self._loop.after(1, _reap)

        self._loop.watch(answer, relay)

    def _tidy(self, uid: int) -> int:
        """Keep the journals of the user's last few pilots. Returns how many still run."""
        custody.forget_removed(CUSTODY)
        homes = _homes_of(uid)
        ended = [
            h for h in homes if h not in self._starting and not statedir.is_tended(statedir.read_card(h))
        ]
        for home in ended[:-ENDED_JOURNALS_PER_USER]:
            shutil.rmtree(home, ignore_errors=True)
        return len(homes) - len(ended)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _homes_of(uid: int) -> list[str]:
    return [f"{HOMES}/{name}" for name in sorted(files.try_list(HOMES)) if name.startswith(f"{uid}-")]


def _work(peer: Peer, wish: Wish, slot: Cgroup, home: str, answer: int) -> Message:
    try:
        signal.set_wakeup_fd(-1)
        files.close_all_but({0, 1, 2, answer})
        _join_pilot(peer, slot)
        plan = bootstrap.make_plan(wish, "admin", home, (peer.uid, peer.gid), slot, custody_records=CUSTODY)
        bootstrap.launch(plan)
    except PilotcgError as error:
        return protocol.failure(error)
    except OSError as error:
        return protocol.failure(PilotcgError(f"cannot carve {slot.path}: {explain(error)}"))
    return {"ok": True, "home": home}


def _join_pilot(peer: Peer, slot: Cgroup) -> None:
    """The manager is charged to the pilot, and the batch system's clean-up ends it with the rest."""
    files.try_write("/proc/self/oom_score_adj", max(0, proc.oom_score(peer.process.pid)))
    for _ in range(10):  # another pilot's start may be moving the caller
        path = Mounts().cgroup_of(peer.process.pid) or ""
        is_in_a_pool = any(is_within(path, pool.path) for pool in pools_in(slot))
        if not peer.process.is_alive() or not is_within(path, slot.path) or is_in_a_pool:
            break
        if Cgroup(path).try_write("cgroup.procs", os.getpid()):
            return
    raise PilotcgError("the caller has left its slot")
