"""Reads a pilot's plan."""

from __future__ import annotations

import os

from pilotcg.wire import protocol

TYPE_CHECKING = False  # the watchdog reads the plan too, and stays small
if TYPE_CHECKING:
    from pilotcg.wire.documents import Plan

VERSION = 3


def read(fd: int) -> Plan:
    plan: Plan = protocol.decode(os.pread(fd, os.fstat(fd).st_size, 0))
    protocol.require_version("the pilot's plan", plan.get("version"), VERSION)
    return plan
