"""Reads a pilot's plan from its memory file."""

from __future__ import annotations

import os

from pilotcg.wire import protocol

TYPE_CHECKING = False  # the watchdog reads the plan too, and stays small
if TYPE_CHECKING:
    from pilotcg.wire.documents import Plan

VERSION = 2


def read(fd: int) -> Plan:
    """The plan in a memory file, which an earlier release may have written."""
    saved = protocol.decode(os.pread(fd, os.fstat(fd).st_size, 0))
    protocol.require_version("the pilot's plan", saved.setdefault("version", 1), VERSION)
    if saved["version"] == 1:
        saved.update(directory=saved["home"], ownership_records=saved["custody_records"])
        saved.update(pilot_cgroup=None, manager_cgroup=None, kill_first=False)
    saved.setdefault("lifetime", None)
    saved.setdefault("slot_cpus", None)
    plan: Plan = saved
    return plan
