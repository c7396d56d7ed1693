"""The lasting record of what each pilot used, for a site's accounting.

A batch system may remove a slot the moment that its job ends. So the slot is sampled every second, and the last sample
is kept in the pilot's directory until its record has been written.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from typing import Any

from pilotcg.batch import slurm
from pilotcg.linux import files
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.slot import pilot_of

_FILE = "usage.json"
_STALE_SECONDS = 10
_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')
# A quote in front would make it a part of some user's text.
_IN_A_LOG = re.compile(r'^[^"]*?\bevent=usage (.*)')
_COUNTS = (
    "uid",
    "started",
    "seconds",
    "cpu_seconds",
    "peak_bytes",
    "payload_cpu_seconds",
    "payload_peak_bytes",
)


def _save(directory: str, record: dict[str, Any]) -> None:
    files.replace(f"{directory}/{_FILE}", json.dumps(record).encode(), 0o644)


def begin(directory: str, pool: Cgroup, job_by_the_pilot: str | None = None) -> dict[str, Any]:
    """Only under Slurm can root see for itself which job this is."""
    uid, nanoseconds = map(int, os.path.basename(directory).split("-"))
    job = slurm.job_in(pool.path)
    record = {
        "pilot": pilot_of(pool),
        "host": os.uname().nodename,
        "uid": uid,
        "job": job or job_by_the_pilot,
        "job_named_by": "slurmstepd" if job else job_by_the_pilot and "pilot",
        "slot": slurm.slot_around(pool.parent).path,
        "started": nanoseconds // 10**9,
    }
    _save(directory, record)
    return record


def sample(directory: str, pool: Cgroup) -> dict[str, Any] | None:
    """The record so far. None once it has been written."""
    saved = files.try_read(f"{directory}/{_FILE}")
    record: dict[str, Any] = json.loads(saved) if saved else begin(directory, pool)
    if record.get("is_written"):
        return None
    for prefix, cgroup in (("", Cgroup(record["slot"])), ("payload_", pool)):
        peak = cgroup.number("memory.peak") or cgroup.number("memory.current") or 0
        microseconds = cgroup.counters("cpu.stat").get("usage_usec")
        # HTCondor gives the next job in a slot a cgroup of the same name.
        inode = _inode_of(cgroup)
        if microseconds is not None and inode and record.setdefault(f"{prefix}inode", inode) == inode:
            record[f"{prefix}cpu_seconds"] = round(microseconds / 1e6, 2)
            record[f"{prefix}peak_bytes"] = max(peak, record.get(f"{prefix}peak_bytes", 0))
            record["seconds"] = round(time.time() - record["started"])
    with contextlib.suppress(OSError):  # a full /run must keep no pool alive
        _save(directory, record)
    return record


def _inode_of(cgroup: Cgroup) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(cgroup.path).st_ino
    return None


def fields_of(record: dict[str, Any], user: str | None) -> dict[str, Any]:
    """For the log. A record is not `complete` if the service was away when its slot was removed."""
    is_complete = time.time() < record["started"] + record.get("seconds", 0) + _STALE_SECONDS
    shown = {name: value for name, value in record.items() if name != "payload_inode"}
    return {"user": user, **shown, "complete": is_complete}


def mark_written(directory: str) -> None:
    _save(directory, {"is_written": True})


def in_log(lines: Iterable[str]) -> tuple[list[dict[str, Any]], int]:
    """The records among a log's lines, each once, and the number of damaged ones."""
    records, damaged = {}, 0
    for match in filter(None, map(_IN_A_LOG.search, lines)):
        try:
            record = {name: json.loads(text) for name, text in _FIELD.findall(match[1])}
            is_whole = all(0 <= record.get(name, 0) < 2**63 for name in _COUNTS) and record["started"] < 2**35
        except (ValueError, KeyError, TypeError):
            is_whole = False
        if is_whole and "complete" in record:
            records[str(record.get("pilot")), record["started"]] = record
        else:
            damaged += 1
    return list(records.values()), damaged


def total_cpu_seconds(records: list[dict[str, Any]]) -> float:
    """Pilots that shared a slot each give the whole slot's figure, so that counts once."""
    by_slot: dict[str, float] = {}
    for record in records:
        slot = ascii([record.get(name) for name in ("host", "job", "slot", "inode")])
        by_slot[slot] = max(by_slot.get(slot, 0), record.get("cpu_seconds", 0))
    return sum(by_slot.values())
