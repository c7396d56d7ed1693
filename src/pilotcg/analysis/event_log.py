"""Reads HTCondor's event logs, which a submit file's `log` names. They have each job's memory over time."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TextIO

import attrs

from pilotcg.analysis import jobs
from pilotcg.analysis.condor_history import COMMAND
from pilotcg.analysis.jobs import HTCONDORS_SAMPLING_SECONDS, Ending, Job
from pilotcg.base.units import KIB, MIB

_EXECUTED, _TERMINATED, _GREW, _REMOVED, _HELD = "001", "005", "006", "009", "012"
_INTERRUPTIONS = ("004", "007", "024")  # evicted, its shadow failed, and lost
_HEADER = re.compile(
    r"\W*(\d{3}) \((\d+\.\d+)\.\d+\)\s+(?:(\d{4})-)?(\d\d?)[-/](\d\d?)(?:/\d+)?[ T](\d\d?):(\d\d):(\d\d)"
)
_NUMBER = r"\d{1,12}(?:\.\d+)?"
_DURATION = r"(\d{1,5})\s+(\d\d):(\d\d):(\d\d)"
_CPU_TIMES = re.compile(rf"Usr\s+{_DURATION},\s*Sys\s+{_DURATION}\s+-\s+Run Remote")
_RESOURCE = re.compile(rf"(?m)^\s*(\w+)(?: \(\w+\))?\s*:((?:[ \t]+{_NUMBER}\b){{1,3}})")
_MOST_POINTS, _MOST_LINES = 64, 200


def is_log(head: str) -> bool:
    return any(map(_HEADER.match, head.splitlines()[:30]))


def _number(pattern: str, text: str) -> float | None:
    found = re.search(pattern.replace("#", f"({_NUMBER})"), text)
    return float(found[1]) if found else None


def _seconds_between(earlier: re.Match[str], later: re.Match[str]) -> float | None:
    """Older logs name no year. It is taken for a leap year only if one of the two says so."""
    dates = [[int(part or 0) for part in each.groups()[2:]] for each in (earlier, later)]
    (year, *first), (later_year, *last) = dates
    if not (year and later_year):
        is_next_year = last[0] < first[0]
        later_year = 2000 if [2, 29] in (first[:2], last[:2]) else 2002
        year = later_year - is_next_year
    try:
        length = datetime(later_year, *last) - datetime(year, *first)  # type: ignore[arg-type]
    except ValueError:
        return None
    return length.total_seconds() if length >= timedelta() else None


@attrs.define
class _Run:
    began: re.Match[str] | None = None
    slot: str = ""  # the text of the event that began it
    profile: list[tuple[float, float]] = attrs.field(factory=list)
    is_active: bool = True
    held: Job | None = None  # if it is never released

    def note_use(self, event: re.Match[str], text: str) -> None:
        """An event is written only when a sample has changed, so the earlier use lasted until the sample before."""
        age = self.began and _seconds_between(self.began, event)
        kib, mib = (_number(rf"#\s+-\s+{name}", text) or 0 for name in ("ResidentSetSize", "MemoryUsage"))
        used = kib * KIB or mib * MIB
        last_age, last_used = self.profile[-1] if self.profile else (0, 0)
        if age is None or age <= last_age or not used:
            return
        if self.profile and age - HTCONDORS_SAMPLING_SECONDS > last_age + 30:
            self.profile.append((age - HTCONDORS_SAMPLING_SECONDS, last_used))
        self.profile.append((age, used))
        if len(self.profile) > _MOST_POINTS:
            pairs = zip(self.profile[::2], self.profile[1::2])
            self.profile[:-1] = [(age, max(used, before)) for (_, before), (age, used) in pairs]

    def as_job(self, event: re.Match[str], text: str, ending: Ending) -> Job:
        table = {name.lower(): list(map(float, row.split())) for name, row in _RESOURCE.findall(text)}

        def asked(name: str, unit: int = 1) -> float | None:
            """A row has the use, which may be blank, the request and the grant. Newer logs also describe the slot."""
            row = table.get(name.lower(), [])
            return (row[-2] if len(row) > 1 else _number(rf"\b{name} = #", self.slot) or 0) * unit or None

        memory, times = table.get("memory", []), _CPU_TIMES.search(text)
        seconds = table.get("timeexecute", [0])[0] or (self.began and _seconds_between(self.began, event))
        peak = max([used for _, used in self.profile] + [use * MIB for use in memory[-3:-2]], default=None)
        given = memory[-1] * MIB if memory else None
        request = asked("Memory", MIB) or given
        units = (86400, 3600, 60, 1) * 2
        profile = [point for point in self.profile if point[0] < (seconds or 0)]
        return Job(
            key=hash((event[2], event.groups()[3:])),
            command=COMMAND,
            owner=None,
            ending=ending,
            request=request,
            limit=jobs.htcondors_slot(request, given, peak),
            cpus=asked("Cpus"),
            seconds=seconds,
            cpu_seconds=sum(int(part) * unit for part, unit in zip(times.groups(), units)) if times else None,
            peak=peak,
            is_peak_stale=(seconds or 0) < HTCONDORS_SAMPLING_SECONDS,
            has_gpus=bool(asked("GPUs")),
            disk=asked("Disk", KIB),
            profile=[*profile, (seconds, peak)] if profile and seconds and peak else (),
        )


def _events(file: TextIO) -> Iterator[tuple[re.Match[str], str, bool]]:
    """Each event's header and text, and whether the text is whole."""
    header, lines = None, list[str]()
    for line in iter(functools.partial(file.readline, MIB), ""):
        if (following := _HEADER.match(line)) or line.strip() == "...":
            if header:
                yield header, "".join(lines), not following
            header, lines = following, []
        elif len(lines) < _MOST_LINES:
            lines.append(line[:1000])
    if header:
        yield header, "".join(lines), False


def read(file: TextIO) -> Iterator[Job]:
    runs: dict[str, _Run] = {}
    for event, text, is_whole in _events(file):
        code, id = event.groups()[:2]
        if code == _EXECUTED:
            runs[id] = _Run(event, text)
        elif code == _GREW and id in runs and is_whole:
            runs[id].note_use(event, text)
        elif code == _TERMINATED:
            run, ended = runs.pop(id, _Run()), re.search(r"return value (-?\d+)|Abnormal termination", text)
            run = run if run.is_active else _Run()  # the start of its last run is missing
            ending: Ending = "succeeded" if ended and ended[1] == "0" else "failed"
            yield run.as_job(event, text, ending) if is_whole and ended else jobs.damaged(COMMAND)
        elif code == _REMOVED:
            run = runs.pop(id, _Run())
            yield run.held or run.as_job(event, "", "removed")
        elif code in (_HELD, *_INTERRUPTIONS) and (known := runs.get(id)):
            is_for_memory = jobs.is_held_for_memory(_number(r"Code #", text), _number(r"Subcode #", text))
            if known.is_active or not known.held:
                known.held = known.as_job(event, text, "waiting")
            known.held = known.held._replace(ending="memory_limit" if is_for_memory else "waiting")
            known.is_active = False
    for run in runs.values():
        yield run.held or jobs.damaged(COMMAND)._replace(ending="running")
