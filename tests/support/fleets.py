"""Made-up pilots' logs, for tests and the benchmark of `fleet`."""

import json

from pilotcg.analysis import packed
from support import MIB

_CHATTER = b"Sat Dec 26 04:00:00 UTC 2026 Signature OK for main:condor_vars.lst.\n"


def entry(number, owner="ann", outcome="exited", request=2000, peak=500, seconds=3600.0):
    return {
        "schema": 1,
        "ended_at": 1_798_000_000.0 + number,
        "priority": 0,
        "cpus": 1.0,
        "nested": False,
        "owner": owner,
        "report": {
            "id": f"{number}-1",
            "name": f"{number}.0",
            "mode": "delegated",
            "outcome": outcome,
            "message": "",
            "cpu_seconds": seconds / 2,
            "wall_seconds": seconds,
            "memory": {
                "request": request * MIB,
                "job_request": None,
                "limit": request * MIB,
                "peak": peak * MIB,
            },
        },
        "timeline": [],
        "profile": [[0, 0], [seconds, peak * MIB]],
        "pool": {
            "id": "p",
            "allocation": 16000 * MIB,
            "limit": 15200 * MIB,
            "overbook": 1,
            "cpus": 8,
            "admit_below": 0.9,
        },
    }


def summary(number, site="North", overbook="1", work=0.5, **others):
    """Eight cores for ten hours, one of them idle."""
    return {
        "schema": 1,
        "id": f"{number:08x}",
        "site": site,
        "host": "node",
        "mode": "delegated",
        "observing": False,
        "overbook": overbook,
        "overbook_cpus": "1",
        "allocation": 16000 * MIB,
        "cpus": 8,
        "left_out": 0,
        "started_at": 1_798_000_000.0,
        "seconds": 36_000,
        "idle_seconds": 3600,
        "booked_core_seconds": 216_000,
        "booked_mib_seconds": 4e8,
        "used_mib_seconds": 1e8,
        "cpu_seconds": 288_000 * work * 1.25,
        "cpu_seconds_finished": 288_000 * work,
        "cpu_seconds_lost": 288_000 * work * 0.25,
        "outcomes": {"exited": 1},
        **others,
    }


def log_of_lines(pilot, lines, chatter_lines=3):
    return _CHATTER * chatter_lines + packed.pack(pilot, lines) + _CHATTER * chatter_lines


def log(pilot, entries):
    return log_of_lines(pilot, [json.dumps(each, separators=(",", ":")).encode() + b"\n" for each in entries])


def slot(number, factor="auto", site="North", **others):
    """The ad of a glidein that has had eight cores for ten hours."""
    return {
        "MyType": "Machine",
        "Name": f"slot1@glidein_{number}",
        "GLIDEIN_Site": site,
        "PilotcgId": f"{number:08x}",
        "PilotcgMode": "delegated",
        "PilotcgHealthy": True,
        "PilotcgObserving": False,
        "PilotcgPolicyOverbook": factor,
        "PilotcgPolicyOverbookCpus": factor,
        "PilotcgCpus": 8,
        "PilotcgPoolAllocation": 16000,
        "PilotcgStartedAt": 1_798_000_000,
        "PilotcgSeconds": 36_000,
        "PilotcgIdleSeconds": 0,
        "PilotcgBookedCoreSeconds": 288_000,
        "PilotcgBookedMibSeconds": 400_000_000,
        "PilotcgUsedMibSeconds": 100_000_000,
        "PilotcgCpuSeconds": 130_000,
        "PilotcgCpuSecondsFinished": 129_600,
        "PilotcgCpuSecondsLost": 0,
        "PilotcgCpuSecondsLostAtLimit": 0,
        "PilotcgRunningCpuSeconds": 14_400,
        "PilotcgTimedSeconds": 210_000,
        "PilotcgCpuWaitSeconds": 10_000,
        "PilotcgTotalExited": 20,
        **others,
    }
