"""Reads Slurm's job history, as `sacct -P` prints it: a row for each job, and below it one for each step."""

from __future__ import annotations

import csv
import functools
import itertools
import math
import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple, TextIO

from pilotcg.analysis.jobs import Ending, Job, figure
from pilotcg.base.units import KIB, MIB

COMMAND = (
    "sacct -P --allusers --starttime now-7days "
    "--format JobID,User,State,Submit,Start,Elapsed,TotalCPU,AllocCPUS,NNodes,NTasks,ReqMem,MaxRSS,AllocTRES"
)
_SAMPLING_SECONDS = 30
_HEADER = re.compile(r'(?im)^(?=.*\bJobID(?:Raw)?\b) *"?\w+"? *([|\t,;])[\w"|\t,; ]*\r?$')
_TIME = re.compile(r"(?:(?:(\d{1,5})-)?(\d{1,6}):)?(\d\d?):(\d\d(?:\.\d+)?)")
_SIZE = re.compile(r"(\d{1,16}(?:\.\d+)?)([KMGTP]?)([cn]?)")
_ENDINGS: dict[str, Ending] = {
    "COMPLETED": "succeeded",
    "FAILED": "failed",
    "OUT_OF_MEMORY": "memory_limit",
    **dict.fromkeys(("PENDING", "REQUEUED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"), "waiting"),
    **dict.fromkeys(("RUNNING", "SUSPENDED", "RESIZING", "COMPLETING"), "running"),
    **dict.fromkeys(("CANCELLED", "TIMEOUT", "DEADLINE", "REVOKED"), "removed"),
}
_Row = dict[str, str]


def is_table(head: str) -> bool:
    return bool(_HEADER.search("\n".join(head.splitlines()[:10])))


def _rows(file: TextIO) -> Iterator[_Row]:
    """A row whose cells do not match the header's, as when a job's name has the separator in it, is empty."""
    lines = iter(functools.partial(file.readline, MIB), "")
    header = next(filter(None, map(_HEADER.match, lines)), None)
    if not header:
        return
    # sacct itself quotes nothing, but a spreadsheet does.
    is_quoted = header[1] in ",;" or '"' in header[0]
    cells_in = functools.partial(
        csv.reader, delimiter=header[1], quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    )
    names = [name.strip().lower() for name in next(cells_in([header[0]]))]
    for line in lines:
        try:
            cells = [cell.strip() for cell in next(cells_in([line]))]
        except csv.Error:
            cells = ["?"]
        # Files that were joined each have a header.
        if cells and _HEADER.match("|".join(cells).lstrip("\ufeff")):
            names = [name.lstrip("\ufeff").lower() for name in cells]
        elif any(cells):
            yield dict(zip(names, cells)) if len(cells) == len(names) else {}


class _Step(NamedTuple):
    peak: float
    seconds: float
    began: float | None
    is_throughout: bool  # as the batch script is


def _step(row: _Row) -> _Step | None:
    """MaxRSS is that of the step's largest task. The sum over its tasks is better, where the table has it."""
    whole = re.search(r"\bmem=([\w.]+)", row.get("tresusageintot", ""))
    largest = _size(row.get("maxrss", ""), 1)
    peak = _size(whole[1], 1) if whole else largest and largest * (figure(row.get("ntasks")) or 1)
    try:
        began: float | None = datetime.fromisoformat(row.get("start", "") + "+00:00").timestamp()
    except ValueError:
        began = None
    is_throughout = not _id(row).partition(".")[2].isdecimal()
    return None if peak is None else _Step(peak, _elapsed(row) or 0, began, is_throughout)


def _peak(steps: list[_Step], seconds: float | None) -> float:
    """Steps that ran side by side add up. Without their starts, as many of the largest do as their lengths require."""
    base, steps = sum(s.peak for s in steps if s.is_throughout), [s for s in steps if not s.is_throughout]
    if any(step.began is None for step in steps):
        side_by_side = math.ceil(sum(step.seconds for step in steps) / seconds - 0.02) if seconds else 1
        return base + sum(sorted((step.peak for step in steps), reverse=True)[: max(1, side_by_side)])
    changes = [(step.began or 0, step.peak) for step in steps]
    changes += [((step.began or 0) + max(0.5, step.seconds - 1), -step.peak) for step in steps]
    return base + max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def read(file: TextIO) -> Iterator[Job]:
    job: _Row | None = None
    steps: list[_Step] = []
    for row in _rows(file):
        id, is_step, _ = _id(row).partition(".")
        if not is_step or job is None or id != _id(job):
            if job is not None:
                yield _job(job, steps)
            job, steps = {"jobid": id} if is_step else row, []
        steps += filter(None, [_step(row)])
    if job is not None:
        yield _job(job, steps)


def _elapsed(row: _Row) -> float | None:
    return _seconds(row.get("elapsed", "")) or figure(row.get("elapsedraw"))


def _id(row: _Row) -> str:
    return row.get("jobid") or row.get("jobidraw", "")


def _seconds(text: str) -> float | None:
    if not (found := _TIME.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _size(text: str, bare_unit: int, cpus: float = 1) -> float | None:
    """Before Slurm 21.08 a request ends in c, for each core, or n, for each node."""
    if not (found := _SIZE.fullmatch(text)):
        return None
    unit: int = KIB ** ("KMGTP".index(found[2]) + 1) if found[2] else bare_unit
    return float(found[1]) * unit * (cpus if found[3] == "c" else 1)


def _ending(row: _Row) -> Ending | None:
    if row and "state" not in row:
        return None
    return _ENDINGS.get(row.get("state", "").upper().partition(" ")[0], "unreadable")


def _job(row: _Row, steps: list[_Step]) -> Job:
    resources = dict(re.findall(r"(\w+)=([^,]*)", row.get("alloctres") or row.get("reqtres", "")))
    counts = (row.get("alloccpus"), row.get("ncpus"), row.get("reqcpus"), resources.get("cpu"))
    cpus = next(filter(None, map(figure, counts)), None)
    seconds = _elapsed(row)
    request = _size(row.get("reqmem", ""), MIB, cpus or 1) or _size(resources.get("mem", ""), MIB)
    return Job(
        key=hash((_id(row), row.get("cluster"), row.get("submit"), seconds)) if row else None,
        command=COMMAND,
        owner=row.get("user", "")[:200] or None,
        ending=_ending(row),
        request=request,
        limit=request,
        cpus=cpus,
        seconds=seconds,
        cpu_seconds=_seconds(row.get("totalcpu", "")),
        peak=_peak(steps, seconds) if steps else None,
        is_peak_stale=(seconds or 0) < _SAMPLING_SECONDS,
        fits_a_pilot=(figure(row.get("nnodes", resources.get("node"))) or 1) <= 1,
        has_gpus=bool(figure(resources.get("gpu"))),
    )
