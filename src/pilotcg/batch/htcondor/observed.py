"""Stands in for the supervisors that observed jobs lack. The cron job calls it.

The manager hears how each job ended from the startd's history, and each job's ad hears its peak while it runs. A starter's
exit hook could do both, but in HTCondor 25.14 any such hook makes the starter exit before it has sent the job's output.
"""

from __future__ import annotations

import contextlib
import os

from pilotcg.batch.htcondor.ads import Ad
from pilotcg.batch.htcondor.chirp import Chirp
from pilotcg.batch.htcondor.job import in_mib
from pilotcg.errors import PilotcgError
from pilotcg.linux import proc
from pilotcg.wire import client
from pilotcg.wire.documents import PayloadStatus, Status
from pilotcg.wire.messages import Finish

HISTORY_VARIABLE = "PILOTCG_STARTD_HISTORY"
_SECONDS_TO_START = 3.0  # a younger job's peak says nothing yet


def _ending(id: str, ad: Ad) -> Finish:
    """A job that was vacated may have no status at all."""
    code = int(ad.positive_number("ExitCode") or 0) % 256 if ad.expression("ExitCode") else None
    has_exited = code is not None and not ad.is_true("ExitBySignal")
    return {
        "op": "finish",
        "id": id,
        "exit_code": code if has_exited else None,
        "signal": None if has_exited else int(ad.positive_number("ExitSignal") or 9),
        "cpu_seconds": sum(ad.positive_number(name) or 0 for name in ("RemoteUserCpu", "RemoteSysCpu")),
        "terminated": not ad.expression("ExitBySignal"),
        "salvaged": [],
    }


class ObservedJobs:
    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._path = state_dir, os.environ.get(HISTORY_VARIABLE, "")
        self._inode = self._offset = 0
        self._told: dict[str, int | None] = {}

    def read_ended(self) -> list[Ad]:
        """Call this before asking for the status that `follow` gets, so that the status knows of these jobs."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self._inode:  # it was rotated
                self._inode, self._offset = inode, 0
            file.seek(self._offset)
            *records, _ = file.read().split(b"\n***")
            self._offset += sum(len(record) + 4 for record in records)
            return [Ad(os.fsdecode(record)) for record in records]
        return []

    def follow(self, status: Status, ended: list[Ad]) -> None:
        for ad in ended:
            started = ad.positive_number("JobPid")
            for payload in status["payloads"]:
                if payload["job_id"] == ad.string("GlobalJobId") and started in (None, payload["pid"]):
                    with contextlib.suppress(PilotcgError):
                        client.ask(self._state_dir, _ending(payload["id"], ad))
        self._told = {each["id"]: self._tell(each) for each in status["payloads"] if each["job_id"]}

    def _tell(self, payload: PayloadStatus) -> int | None:
        peak = in_mib(payload["memory"]["peak"]) if payload["wall_seconds"] >= _SECONDS_TO_START else None
        if peak != self._told.get(payload["id"]):
            variables = dict(entry.partition("=")[::2] for entry in proc.environment(payload["pid"]))
            attributes: dict[str, object] = {
                "ChirpPilotcgPeakMemory": peak,
                "ChirpPilotcgKind": payload["kind"],
                "ChirpPilotcgClass": payload["class"],
            }
            Chirp(variables.get("_CONDOR_CHIRP_CONFIG", ""), at_once=False).publish_in_background(attributes)
        return peak
