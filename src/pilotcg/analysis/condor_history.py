"""Reads job ads as `condor_history` and `condor_q` print them, with -long, -json or -jsonl."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import TextIO

from pilotcg.analysis.jobs import Ending, Job, figure
from pilotcg.base.units import KIB, MIB
from pilotcg.errors import Invalid
from pilotcg.wire import label

COMMAND = "condor_history -long -limit 100000"
_SAMPLING_SECONDS = 300
_OUT_OF_RESOURCES, _OUT_OF_DISK = 34, 104  # a hold's code, and one of its subcodes
_MIXED = "it mixes -long with JSON"
_LONGEST_AD = 4 * MIB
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
"""
_NAMES = frozenset(_READ.split() + _LABELS)
_Ad = dict[str, object]
_JOB_ATTRIBUTE = r"(?:ClusterId|GlobalJobId|JobStatus|Owner|Request\w+|MemoryUsage|ResidentSetSize|Remote\w+)"
_LONG_LINE = re.compile(r"(?m)^\w+ = ")
_ATTRIBUTE_LINE = re.compile(r"[ \t]*[\w.]+[ \t]*=|\*\*\*")


def is_long(head: str) -> bool:
    """A pilot's log may quote an ad, but most of its lines are of other kinds."""
    lines = [line for line in head.splitlines()[:500] if line.strip()]
    is_mostly_attributes = sum(bool(_ATTRIBUTE_LINE.match(line)) for line in lines) > 0.8 * len(lines)
    return is_mostly_attributes and bool(re.search(rf"(?im)^[ \t]*{_JOB_ATTRIBUTE}[ \t]*=", head))


def is_json(head: str) -> bool:
    begins = re.match(r'(?:[^{\n]*\n){0,9}[\s\[]*\{\s*"', head)
    return bool(begins and re.search(rf'"{_JOB_ATTRIBUTE}"\s*:', head))


def read_long(file: TextIO) -> Iterator[Job]:
    """An ad ends at an empty line, at the banner in a schedd's own history file, or where a name comes again."""
    ad: _Ad = {}
    while block := file.read(MIB) + file.readline(_LONGEST_AD):
        for line in block.removesuffix("\n").split("\n"):
            name, _, value = line.partition("=")
            name = name.strip().lower()
            if ad and (name in ad or not name or name[0] == "*"):
                yield _job(ad)
                ad = {}
            if name == "{" or name[:2] == '{"':
                raise Invalid(_MIXED)
            if name in _NAMES:
                value = value.strip()
                ad[name] = value[1:-1].replace('\\"', '"') if value[:1] == '"' else value
    if ad:
        yield _job(ad)


def read_json(file: TextIO) -> Iterator[Job]:
    """One ad at a time, since the whole list may be gigabytes. Raises Invalid where it is cut or damaged."""
    decode, text, at = json.JSONDecoder().raw_decode, "", 0
    while True:
        between, at = at, text.find("{", at)
        if _LONG_LINE.search(text, between, len(text) if at < 0 else at):
            raise Invalid(_MIXED)
        if at < 0:
            text, at = file.read(MIB), 0
            if not text:
                return
            continue
        try:
            ad, at = decode(text, at)
        except (ValueError, RecursionError):
            more = file.read(MIB) if len(text) - at < _LONGEST_AD else ""
            if not more:
                raise Invalid("its JSON is cut or damaged") from None
            text, at = text[at:] + more, 0
        else:
            yield _job({name.lower(): value for name, value in ad.items()})


def _first(ad: _Ad, *names: str) -> float | None:
    """The first of these attributes that is a plain number above zero."""
    for name in names:
        if name in ad and (number := figure(ad[name])):
            return number
    return None


def _ending(ad: _Ad) -> Ending | None:
    if ad.get("chirppilotcgoutcome") == "memory_limit" and figure(ad.get("exitcode")) != 0:
        return "memory_limit"
    if ending := _ENDINGS.get(figure(ad.get("jobstatus"))):
        code = _first(ad, "holdreasoncode", "lastholdreasoncode")
        is_for_disk = _first(ad, "holdreasonsubcode", "lastholdreasonsubcode") == _OUT_OF_DISK
        return (
            "memory_limit"
            if ending == "removed" and code == _OUT_OF_RESOURCES and not is_for_disk
            else ending
        )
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


def _job(ad: _Ad) -> Job:
    # A request that is an expression no longer gives what the job was matched with, but its slot's size does.
    request = _first(ad, "requestmemory", "memoryprovisioned")
    seconds, cpu_seconds = _last_runs_seconds(ad), _cpu_seconds(ad, "")
    # The schedd copies the newest label along whenever the job goes back to the queue, so one may be there twice.
    labels = {text: label.parse(text) for name in _LABELS if name in ad for text in [str(ad[name])]}
    return Job(
        key=_key(ad),
        command=COMMAND,
        owner=str(ad.get("owner") or "")[:200] or None,
        ending=_ending(ad),
        request=request and request * MIB,
        cpus=_first(ad, "requestcpus", "cpusprovisioned"),
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        peak=_peak(ad),
        is_peak_stale=(seconds or 0) < _SAMPLING_SECONDS and not _first(ad, "chirppilotcgpeakmemory"),
        fits_a_pilot=_first(ad, "jobuniverse") not in _OFF_THE_WORKER_NODES,
        labels=[each for each in reversed(labels.values()) if each],
        is_last_run_labelled=bool(next(iter(labels.values()), None)),
        kind_name=str(ad.get("chirppilotcgkind") or "") or None,
        earlier_seconds=max(0, (_first(ad, "remotewallclocktime") or 0) - (seconds or 0)),
        earlier_cpu_seconds=max(0, (_cpu_seconds(ad, "cumulative") or 0) - (cpu_seconds or 0)),
    )
