"""The starter's hook for a job's exit: `exit_hook STATE_DIR WHY`, with the job's ad on standard input.

It tells an observing manager how the job ended, and the job's ad what was measured.
"""

from __future__ import annotations

import os
import sys

from pilotcg.batch.htcondor.ads import Ad
from pilotcg.batch.htcondor.job import HTCondorJob
from pilotcg.errors import PilotcgError
from pilotcg.wire import client
from pilotcg.wire.messages import Finish

_PATIENCE_SECONDS = 5.0


def _ending(id: str, ad: Ad, why: str) -> Finish:
    signal = int(ad.positive_number("ExitSignal") or 9) if ad.is_true("ExitBySignal") else None
    return {
        "op": "finish",
        "id": id,
        "exit_code": None if signal else int(ad.positive_number("ExitCode") or 0),
        "signal": signal,
        "cpu_seconds": sum(ad.positive_number(name) or 0 for name in ("RemoteUserCpu", "RemoteSysCpu")),
        "terminated": why != "exit",
        "salvaged": [],
    }


def main() -> int:
    state_dir, why, ad = sys.argv[1], sys.argv[-1], Ad(os.fsdecode(sys.stdin.buffer.read()))
    job, has_status = HTCondorJob(None, is_certain=True), ad.expression("ExitBySignal")
    try:
        payloads = client.ask(state_dir, {"op": "status"}, _PATIENCE_SECONDS)["status"]["payloads"]
        runs = [p["id"] for p in payloads if job.id and (p["job_id"], p["slot"]) == (job.id, job.slot)]
        if runs and has_status:
            finished = client.ask(state_dir, _ending(runs[-1], ad, why), _PATIENCE_SECONDS)
            if finished["report"]:
                job.publish(finished["report"])
    except PilotcgError:
        pass  # the job is not to suffer for that
    return 0
