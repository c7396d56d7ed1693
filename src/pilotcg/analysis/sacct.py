"""Reads Slurm's job history, as `sacct -P` prints it: a row for each job, and below it one for each step."""

from __future__ import annotations

import csv
import functools
import re
from collections.abc import Iterator
from typing import TextIO

from pilotcg.analysis.jobs import Ending, Job, figure
from pilotcg.base.units import KIB, MIB
from pilotcg.errors import Invalid

COMMAND = (
    "sacct -P --allusers --starttime now-7days "
    "--format JobID,User,State,Submit,Elapsed,TotalCPU,AllocCPUS,NNodes,NTasks,ReqMem,MaxRSS"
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
    for cells in cells_in(lines):
        cells = [cell.strip() for cell in cells]
        # Files that were joined each have a header.
        if cells and _HEADER.match("|".join(cells).lstrip("\ufeff")):
            names = [name.lstrip("\ufeff").lower() for name in cells]
        elif any(cells):
            yield dict(zip(names, cells)) if len(cells) == len(names) else {}


def read(file: TextIO) -> Iterator[Job]:
    """Raises Invalid where the table is damaged."""
    job: _Row | None = None
    peaks: list[float] = []
    try:
        for row in _rows(file):
            id, is_step, _ = _id(row).partition(".")
            if not is_step or job is None or id != _id(job):
                if job is not None:
                    yield _job(job, peaks)
                job, peaks = {"jobid": id} if is_step else row, []
            if (peak := _size(row.get("maxrss", ""), 1)) is not None:  # that of the step's largest task
                peaks = [max([*peaks, peak * (figure(row.get("ntasks")) or 1)])]
    except csv.Error as error:
        raise Invalid(f"its table is damaged: {error}") from None
    if job is not None:
        yield _job(job, peaks)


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


def _job(row: _Row, peaks: list[float]) -> Job:
    resources = dict(re.findall(r"(\w+)=([^,]*)", row.get("alloctres") or row.get("reqtres", "")))
    counts = (row.get("alloccpus"), row.get("ncpus"), row.get("reqcpus"), resources.get("cpu"))
    cpus = next(filter(None, map(figure, counts)), None)
    seconds = _seconds(row.get("elapsed", "")) or figure(row.get("elapsedraw"))
    return Job(
        key=hash((_id(row), row.get("cluster"), row.get("submit"), seconds)) if row else None,
        command=COMMAND,
        owner=row.get("user", "")[:200] or None,
        ending=_ending(row),
        request=_size(row.get("reqmem", ""), MIB, cpus or 1) or _size(resources.get("mem", ""), MIB),
        cpus=cpus,
        seconds=seconds,
        cpu_seconds=_seconds(row.get("totalcpu", "")),
        peak=max(peaks, default=None),
        is_peak_stale=(seconds or 0) < _SAMPLING_SECONDS,
        fits_a_pilot=(figure(row.get("nnodes", resources.get("node"))) or 1) <= 1,
    )
