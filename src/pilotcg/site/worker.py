"""Starts one pilot's manager. Carving can wait on the pilot, so it happens in a process of its own."""

from __future__ import annotations

import os
import signal

from pilotcg.backends.kernel import layout
from pilotcg.batch.slurm import relay
from pilotcg.errors import PilotcgError, explain
from pilotcg.linux import files, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.linux.slot import pools_in
from pilotcg.serving.server import Peer
from pilotcg.site import access, pilots, usage
from pilotcg.startup import launch
from pilotcg.wire import messages as m
from pilotcg.wire import protocol


def fork(peer: Peer, request: m.Start, slot: Cgroup, directory: str, lock: int) -> tuple[int, int]:
    """The worker's pid, and the pipe that its answer comes on. It keeps the `lock` too, in case the service ends."""
    answer, workers_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(workers_end, protocol.encode(_work(peer, request, slot, directory, {workers_end, lock})))
        finally:
            os._exit(0)
    os.close(workers_end)
    return pid, answer


def _work(
    peer: Peer, request: m.Start, slot: Cgroup, directory: str, kept_fds: set[int]
) -> m.Found | protocol.Failure:
    try:
        signal.set_wakeup_fd(-1)
        os.environ.pop("NOTIFY_SOCKET", None)
        files.close_all_but({0, 1, 2, *kept_fds})
        _join_pilot(peer, slot)
        user, home = (peer.uid, peer.gid), layout.home_of_a_pool(slot, peer.process.pid)
        plan = launch.make_plan(request, "admin", directory, user, slot, pilots.OWNERSHIP_RECORDS, home)
        relay.ensure(slot)
        pilots.record_pool(directory, plan["pool"] or "")
        usage.begin(directory, Cgroup(plan["pool"] or ""), request.get("job_id"))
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
