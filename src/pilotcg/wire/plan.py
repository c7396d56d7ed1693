"""Everything that is fixed when a pilot starts. Each of its managers works from the same plan."""

from __future__ import annotations

import os

from pilotcg.wire import protocol

TYPE_CHECKING = False  # the watchdog reads the plan too, and stays small
if TYPE_CHECKING:
    from typing import TypedDict

    from pilotcg.wire.documents import Mode, Settings

    class Plan(TypedDict):
        version: int
        id: str
        mode: Mode
        directory: str  # holds the socket and the journal: the state directory, or root's stand-in for it
        state_dir: str
        settings: Settings
        uid: int
        gid: int
        allocation: int
        claim: int  # how much of the slot this pilot wants, as other pilots in it see
        cpus: float
        oom_floor: int
        pilot: tuple[int, int] | None  # the pid and start time of the process to end with
        is_private: bool
        pilots_job_ad: str | None
        pool: str | None
        pilot_cgroup: str | None  # the child of the slot that the pilot is in, if it is to be braked
        manager_cgroup: str | None
        started_in_slot: bool
        controllers_before: list[str]
        ownership_records: str | None
        owns_payload_brakes: bool
        kill_first: bool  # the site marks the whole pilot if the kernel kills anything in it


VERSION = 2


def read(fd: int) -> Plan:
    """The plan in a memory file, which an earlier release may have written."""
    saved = protocol.decode(os.pread(fd, os.fstat(fd).st_size, 0))
    protocol.require_version("the pilot's plan", saved.setdefault("version", 1), VERSION)
    if saved["version"] == 1:
        saved.update(directory=saved["home"], ownership_records=saved["custody_records"])
        saved.update(pilot_cgroup=None, manager_cgroup=None, kill_first=False)
    plan: Plan = saved
    return plan
