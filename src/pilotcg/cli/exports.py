"""A status or a fleet as Prometheus metrics, and a status as a ClassAd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from pilotcg.base.text import printable
from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.ads import format_ad
from pilotcg.batch.htcondor.startd_ads import pilot_attributes
from pilotcg.wire import sums
from pilotcg.wire.documents import Status
from pilotcg.wire.report import OUTCOMES

if TYPE_CHECKING:
    from pilotcg.analysis.fleet import Fleet
    from pilotcg.analysis.tally import Tally

FLEETS_GROUPING = "site,factor"
Samples = Sequence[tuple[dict[str, str], "float | None"]]

_POOL_SIZES: dict[Literal["allocation", "limit", "bookable", "booked", "used"], str] = {
    "allocation": "Memory that the site granted the pilot",
    "limit": "Use at which payloads are evicted",
    "bookable": "What requests may add up to",
    "booked": "Sum of the running payloads' requests",
    "used": "Memory in the pool that cannot be reclaimed",
}
_PAYLOAD_SIZES: dict[Literal["request", "limit", "used", "cache"], str] = {
    "request": "Memory that the payload asked for",
    "limit": "The payload's own limit",
    "used": "The payload's memory that cannot be reclaimed",
    "cache": "The payload's page cache",
}


def classad(status: Status) -> str:
    payloads = status["payloads"]
    lists: dict[str, object] = {
        "PilotcgPayloadNames": [payload["name"] for payload in payloads],
        "PilotcgPayloadStates": [payload["state"] for payload in payloads],
        "PilotcgPayloadMemoryUsed": [payload["memory"]["used"] // MIB for payload in payloads],
    }
    return format_ad({**pilot_attributes(status), **lists})


def _label(text: str) -> str:
    return printable(text, keep="\n").replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def family(common: dict[str, str], name: str, purpose: str, samples: Samples) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP pilotcg_{name} {purpose}.\n", f"# TYPE pilotcg_{name} {kind}\n"]
    for labels, value in samples:
        if value is not None:
            pairs = ",".join(f'{key}="{_label(text)}"' for key, text in {**common, **labels}.items())
            lines.append(f"pilotcg_{name}{{{pairs}}} {value}\n")
    return "".join(lines)


def prometheus(status: Status) -> str:
    """Every series has a `pilot` label, because one collector reads the files of all a node's pilots."""
    pool, totals = status["pool"], status["totals"]
    payloads = [({"name": p["name"], "id": p["id"]}, p) for p in status["payloads"]]
    states: list[str] = [p["state"] for p in status["payloads"]]
    by_state = [({"state": s}, states.count(s)) for s in ("running", "warned", "stalled", "paused")]
    by_outcome = [({"outcome": str(name)}, totals["outcomes"].get(name, 0)) for name in OUTCOMES]
    cpu_seconds = [(at, p["cpu_seconds"]) for at, p in payloads]
    pressures = [(at, p["pressure"]) for at, p in payloads]
    families: list[tuple[str, str, Samples]] = [
        ("info", "The version and mode", [({"version": status["version"], "mode": status["mode"]}, 1)]),
        ("start_time_seconds", "When the pilot's first manager started", [({}, totals["started_at"])]),
        ("payloads", "Running payloads", by_state),
        ("overbook_ratio", "The memory factor in force", [({}, pool["overbook"])]),
        ("payloads_waiting", "Payloads queued for room", [({}, pool["waiting"])]),
        ("payloads_ended_total", "Ended payloads", by_outcome),
        ("warnings_total", "Warnings sent", [({}, totals["warnings"])]),
        ("evicted_cpu_seconds_total", "CPU time lost to evictions", [({}, totals["cpu_seconds_lost"])]),
        ("manager_restarts_total", "Managers replaced", [({}, totals["managers"] - 1)]),
        ("payload_cpu_seconds_total", "The payload's CPU time", cpu_seconds),
        ("payload_cpu_weight", "The payload's cpu.weight", [(at, p["cpu_weight"]) for at, p in payloads]),
        ("payload_memory_pressure_ratio", "Time spent waiting for memory", pressures),
    ]
    for size, purpose in _PAYLOAD_SIZES.items():
        samples = [(at, p["memory"][size]) for at, p in payloads]
        families.append((f"payload_memory_{size}_bytes", purpose, samples))
    for key, purpose in _POOL_SIZES.items():
        families.append((f"pool_{key}_bytes", purpose, [({}, pool[key])]))
    return "".join(family({"pilot": status["pilot_id"]}, *each) for each in families)


def fleets_prometheus(fleet: Fleet) -> str:
    """All are gauges, since a sum falls when a pilot ends and its ad goes."""
    groups = [
        ({"site": site, "factor": factor}, n) for (site, factor), n in fleet.tallies[FLEETS_GROUPING].items()
    ]
    figures: list[tuple[str, str, Callable[[Tally], float | None]]] = [
        ("pilots", "Pilots", lambda n: n.pilots),
        ("pilots_lost", "Pilots that are known to have died", lambda n: n.pilots_lost),
        ("pilots_unhealthy", "Running pilots that start no jobs", lambda n: n.pilots_unhealthy),
        ("cores", "The pilots' real cores", lambda n: n.cores),
        ("core_seconds", "Core time that the pilots have held", lambda n: n.core_seconds),
        ("cpu_running_seconds", "CPU time of the jobs that still run", lambda n: n.running_cpu_seconds),
        ("cpu_ended_seconds", "CPU time of the jobs that have ended", lambda n: n.ended["cpu_seconds"]),
        (
            "cpu_finished_seconds",
            "CPU time of the jobs that succeeded",
            lambda n: n.ended["cpu_seconds_finished"],
        ),
        ("cpu_evicted_seconds", "CPU time lost to evictions", lambda n: n.ended["cpu_seconds_lost"]),
        ("cpu_killed_seconds", "CPU time lost at a limit", lambda n: n.ended["cpu_seconds_lost_at_limit"]),
        ("slowdown_ratio", "How many times as long jobs took", lambda n: sums.slowdown(n.ended)),
    ]
    families: list[tuple[str, str, Samples]] = [
        (name, purpose, [(at, figure(n)) for at, n in groups]) for name, purpose, figure in figures
    ]
    ended = [({**at, "outcome": o}, count) for at, n in groups for o, count in n.ended["outcomes"].items()]
    found = fleet.comparison()
    gains = [
        ({"bound": "low"}, found.low),
        ({"bound": "estimate"}, found.gain),
        ({"bound": "high"}, found.high),
    ]
    families += [("payloads", "Ended jobs", ended), ("gain_ratio", "The change in work per core-hour", gains)]
    return "".join(family({}, f"fleet_{name}", purpose, samples) for name, purpose, samples in families)
