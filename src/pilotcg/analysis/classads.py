"""Reads the ads of jobs and slots as HTCondor's tools print them, with -long, -json or -jsonl."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import TextIO

from pilotcg.analysis import collector, condor_history, jobs
from pilotcg.analysis.collector import LivePilot
from pilotcg.analysis.jobs import Job
from pilotcg.base.units import MIB
from pilotcg.errors import Invalid

_Ad = dict[str, object]
_MIXED = "it mixes -long with JSON"
_LONGEST_AD = 4 * MIB
_NAMES = condor_history.NAMES | collector.NAMES
_IDENTITY = ("globaljobid", "clusterid", "procid", "name")
_TELLING = r"(?:ClusterId|GlobalJobId|JobStatus|Owner|Request\w+|MemoryUsage|ResidentSetSize|Remote\w+|Pilotcg\w+|MyType)"
_LONG_LINE = re.compile(r"(?m)^\w+ = ")
_ATTRIBUTE_LINE = re.compile(r"[ \t]*[\w.]+[ \t]*=|\*\*\*")


def is_long(head: str) -> bool:
    """A pilot's log may quote an ad, but most of its lines are of other kinds."""
    lines = [line for line in head.splitlines()[:500] if line.strip()]
    is_mostly_attributes = sum(bool(_ATTRIBUTE_LINE.match(line)) for line in lines) > 0.8 * len(lines)
    return is_mostly_attributes and bool(re.search(rf"(?im)^[ \t]*{_TELLING}[ \t]*=", head))


def is_json(head: str) -> bool:
    begins = re.match(r'(?:[^{\n]*\n){0,9}[\s\[]*\{\s*"', head)
    return bool(begins and re.search(rf'"{_TELLING}"\s*:', head))


def _records(ad: _Ad) -> Iterator[Job | LivePilot]:
    if collector.is_slot(ad):
        yield from collector.pilot_in(ad)
    elif ad:
        yield condor_history.job_in(ad)


def _lines(file: TextIO) -> Iterator[str]:
    """Leaves out the ads of a glidein's other slots, which say the same, and are most of a collector's answer."""
    seen: set[str] = set()
    while block := file.read(MIB) + file.readline(_LONGEST_AD):
        first, *others = block.removesuffix("\n").split("\n\n")
        yield from first.split("\n")
        for number, text in enumerate(others, 1):
            yield ""
            if number == len(others) or (stamp := collector.stamp_in(text)) not in seen:
                yield from text.split("\n")
            if number < len(others) and stamp:
                seen.add(stamp)


def read_long(file: TextIO) -> Iterator[Job | LivePilot]:
    """An ad ends at an empty line, or at the banner in a schedd's own history file. Of a name that comes twice, the last
    value counts, unless what follows turns out to be another ad."""
    ad: _Ad = {}
    again: _Ad = {}  # from the first name that came twice
    for line in _lines(file):
        name, _, value = line.partition("=")
        if (name := name.strip().lower()) in _NAMES:
            if name in again and ad.keys().isdisjoint(_IDENTITY):
                yield from _records(ad)
                ad, again = again, {}
            value = value.strip()
            value = value[1:-1].replace('\\"', '"') if value[:1] == '"' else value
            (again if again or name in ad else ad)[name] = value
            if again and name in _IDENTITY and ad.get(name, value) != value:
                yield from _records(ad)
                ad, again = again, {}
        elif not name or name[0] == "*":
            yield from _records({**ad, **again})
            ad, again = {}, {}
        elif name == "{" or name[:2] == '{"':
            raise Invalid(_MIXED)
    yield from _records({**ad, **again})


def read_json(file: TextIO) -> Iterator[Job | LivePilot]:
    """One ad at a time, since the whole list may be gigabytes. After damage it goes on at the next line that opens an ad."""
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
            following = text.find("\n{", at)
            if following < 0 and len(text) - at < _LONGEST_AD and (more := file.read(MIB)):
                text, at = text[at:] + more, 0
                continue
            yield jobs.damaged(condor_history.COMMAND)
            while following < 0 and (text := file.read(MIB)):
                following = text.find("\n{")
            at = max(0, following)
        else:
            yield from _records({name.lower(): value for name, value in ad.items()})
