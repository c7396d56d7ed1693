"""The helper behind a `run` that has no manager: `private ORDERS` prints one JSON answer."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile

from pilotcg import batch
from pilotcg.errors import PilotcgError, explain
from pilotcg.linux import files
from pilotcg.policy import file as policy_file
from pilotcg.policy.keys import Policy
from pilotcg.startup import modes
from pilotcg.wire import messages as m
from pilotcg.wire import protocol
from pilotcg.wire.documents import Settings


def _start(settings: Settings, orders: m.PrivateOrders) -> str:
    state_dir, directory = tempfile.mkdtemp(prefix="pilotcg-"), None
    request: m.Start = {
        "op": "start",
        "settings": settings,
        "state_dir": state_dir,
        "cpus": batch.granted_cpus() or len(os.sched_getaffinity(0)),
        "job_id": batch.job_id(),
        "kill_first": batch.marks_kernel_kills(),
        "pilot_pid": orders["pilot_pid"],
        "private_request": orders["memory"],
    }
    try:
        directory, _ = modes.start(request, "auto")
        return directory
    finally:
        if directory != state_dir:
            shutil.rmtree(state_dir)


def main() -> int:
    files.fill_standard_fds()
    orders: m.PrivateOrders = protocol.decode(sys.argv[1])
    answer: m.PrivateAnswer = {}
    with contextlib.suppress(KeyboardInterrupt):
        try:
            settings = policy_file.load(orders["config"])
            answer["on_failure"] = Policy.of(settings).on_failure
            if orders["start"]:
                answer["state_dir"] = _start(settings, orders)
        except (PilotcgError, OSError) as error:
            answer["error"] = explain(error)
        sys.stdout.buffer.write(protocol.encode(answer))
    return 0
