"""A job, from its ad in HTCondor's queue or history."""

from __future__ import annotations

import re

from pilotcg.analysis import jobs
from pilotcg.analysis.jobs import Ending, Job, figure
from pilotcg.base.units import KIB, MIB
from pilotcg.wire import label
from pilotcg.wire.report import OUTCOMES

COMMAND = "condor_history -long -limit 100000"
_OFF_THE_WORKER_NODES = (7, 9, 11, 12)  # the scheduler, grid, parallel and local universes
_ENDINGS: dict[float | None, Ending] = {
    1: "waiting",
    2: "running",
    3: "removed",
    5: "removed",
    6: "running",
    7: "running",
}
_LABELS = [f"machineattr{label.ATTRIBUTE.lower()}{number}" for number in range(20)]
_READ = """
    globaljobid clusterid procid qdate owner jobstatus jobuniverse exitcode exitbysignal requestmemory
    memoryprovisioned requestcpus cpusprovisioned memoryusage residentsetsize residentsetsize_raw numjobstarts
    numshadowstarts remotewallclocktime lastremotewallclocktime committedtime completiondate jobcurrentstartdate
    remoteusercpu remotesyscpu cumulativeremoteusercpu cumulativeremotesyscpu chirppilotcgpeakmemory
    chirppilotcgkind chirppilotcgoutcome holdreasoncode holdreasonsubcode lastholdreasoncode lastholdreasonsubcode
    requestgpus gpusprovisioned requestdisk chirppilotcgcpuwaitseconds chirppilotcglostruns numvacatesbyreason
    numvacatesbyreasonpreexecution numshadowexceptions
"""
NAMES = frozenset(_READ.split() + _LABELS)
_Ad = dict[str, object]


def _first(ad: _Ad, *names: str) -> float | None:
    """The first of these attributes that is a plain number above zero."""
    for name in names:
        if name in ad and (number := figure(ad[name])):
            return number
    return None


def _was_held_for_memory(ad: _Ad) -> bool:
    last = "" if _first(ad, "holdreasoncode") else "last"
    return jobs.is_held_for_memory(
        _first(ad, f"{last}holdreasoncode"), _first(ad, f"{last}holdreasonsubcode")
    )


def _starter_errors(ad: _Ad, name: str) -> int:
    found = re.search(r"StarterError\W+(\d{1,4})", str(ad.get(name, "")))
    return int(found[1]) if found else 0


def _counted_losses(ad: _Ad, ending: Ending | None, false_starts: int) -> list[str]:
    """A job that pilotcg sends back is a starter's error to HTCondor, and before 24.11.2 a shadow's exception."""
    if "numvacatesbyreason" in ad:
        errors = _starter_errors(ad, "numvacatesbyreason")
        errors -= _starter_errors(ad, "numvacatesbyreasonpreexecution")
    else:
        errors = int(_first(ad, "numshadowexceptions") or 0) - false_starts
    was_killed_earlier = ending != "memory_limit" and _was_held_for_memory(ad)
    return ["memory_limit"] * was_killed_earlier + ["evicted"] * min(errors, len(_LABELS))


def _ending(ad: _Ad) -> Ending | None:
    ending = _ENDINGS.get(figure(ad.get("jobstatus")))
    was_killed = ad.get("chirppilotcgoutcome") == "memory_limit" and figure(ad.get("exitcode")) != 0
    if (was_killed and ending != "running") or (ending == "removed" and _was_held_for_memory(ad)):
        return "memory_limit"
    if ending:
        return ending
    if _first(ad, "exitcode") or str(ad.get("exitbysignal")).lower() == "true":
        return "failed"
    return "succeeded" if figure(ad.get("exitcode")) == 0 else None


def _last_runs_seconds(ad: _Ad) -> float | None:
    """RemoteWallClockTime adds up all of a job's runs."""
    starts = max(_first(ad, "numshadowstarts") or 0, _first(ad, "numjobstarts") or 0)
    if starts <= 1 and (seconds := _first(ad, "remotewallclocktime")):
        return seconds
    began, ended = _first(ad, "jobcurrentstartdate"), _first(ad, "completiondate")
    between = ended - began if began and ended and ended > began else None
    return _first(ad, "lastremotewallclocktime") or between or _first(ad, "committedtime")


def _peak(ad: _Ad) -> float | None:
    """The schedd rounds ResidentSetSize up by as much as a quarter, and MemoryUsage is usually made from that."""
    sources = (
        ("chirppilotcgpeakmemory", MIB),
        ("residentsetsize_raw", KIB),
        ("memoryusage", MIB),
        ("residentsetsize", KIB),
    )
    for name, unit in sources:
        if size := _first(ad, name):
            return size * unit
    return 0 if any(figure(ad.get(name)) == 0 for name, _ in sources) else None


def _cpu_seconds(ad: _Ad, prefix: str) -> float | None:
    user = figure(ad.get(prefix + "remoteusercpu"))
    return None if user is None else user + (_first(ad, prefix + "remotesyscpu") or 0)


def _key(ad: _Ad) -> int | None:
    if "globaljobid" in ad:
        return hash(str(ad["globaljobid"]))
    numbers = [figure(ad.get(name)) for name in ("clusterid", "procid", "qdate", "completiondate")]
    return None if None in numbers[:2] else hash((*numbers, str(ad.get("owner"))))


def job_in(ad: _Ad) -> Job:
    # A request that is an expression no longer gives what the job was matched with, but its slot's size does.
    request = _first(ad, "requestmemory", "memoryprovisioned")
    seconds, cpu_seconds = _last_runs_seconds(ad), _cpu_seconds(ad, "")
    # The schedd copies the newest label along whenever the job goes back to the queue, so one may be there twice.
    labels = {text: label.parse(text) for name in _LABELS if name in ad for text in [str(ad[name])]}
    ending, peak, given = _ending(ad), _peak(ad), _first(ad, "memoryprovisioned")
    starts = figure(ad.get("numjobstarts"))
    false_starts = 0 if starts is None else max(0, int((_first(ad, "numshadowstarts") or 0) - starts))
    lost_runs = re.findall(r"(\d{1,10}):(\w+)", str(ad.get("chirppilotcglostruns", "")))
    return Job(
        key=_key(ad),
        command=COMMAND,
        owner=str(ad.get("owner") or "")[:200] or None,
        ending=ending,
        request=request and request * MIB,
        limit=jobs.htcondors_slot(request and request * MIB, given and given * MIB, peak),
        cpus=_first(ad, "requestcpus", "cpusprovisioned"),
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        peak=peak,
        is_peak_stale=(seconds or 0) < jobs.HTCONDORS_SAMPLING_SECONDS
        and not _first(ad, "chirppilotcgpeakmemory"),
        fits_a_pilot=_first(ad, "jobuniverse") not in _OFF_THE_WORKER_NODES,
        has_gpus=bool(_first(ad, "requestgpus", "gpusprovisioned")),
        disk=(disk := _first(ad, "requestdisk")) and disk * KIB,
        cpu_wait_seconds=figure(ad.get("chirppilotcgcpuwaitseconds")),
        schedd=str(ad.get("globaljobid", "")).partition("#")[0],
        false_starts=false_starts,
        lost_runs={float(time): outcome for time, outcome in lost_runs if outcome in OUTCOMES},
        counted_losses=() if "chirppilotcglostruns" in ad else _counted_losses(ad, ending, false_starts),
        labels=[each for each in reversed(labels.values()) if each],
        is_last_run_labelled=bool(next(iter(labels.values()), None)),
        kind_name=str(ad.get("chirppilotcgkind") or "") or None,
        earlier_seconds=max(0, (_first(ad, "remotewallclocktime") or 0) - (seconds or 0)),
        earlier_cpu_seconds=max(0, (_cpu_seconds(ad, "cumulative") or 0) - (cpu_seconds or 0)),
    )
