"""The one reader of the files that come home: journals, logs with a packed journal inside, job history, and slots' ads."""

from __future__ import annotations

import array
import collections
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TextIO, Union

from pilotcg.analysis import classads, condor_history, event_log, packed, sacct, unpacking
from pilotcg.analysis.collector import LivePilot
from pilotcg.analysis.jobs import Job
from pilotcg.base.text import tell
from pilotcg.errors import Invalid, PilotcgError, explain
from pilotcg.wire import journal, label, statedir
from pilotcg.wire.documents import Entry, PilotSummary
from pilotcg.wire.label import Label

Flaw = Literal["cut", "damaged", "too_large", "repeated", "foreign", "unreadable"]
ADVICE = "Name a state directory, a journal.jsonl, or a glidein's standard error"
_HISTORY_ADVICE = (
    f"{ADVICE}. Or give an event log, or job history from `{condor_history.COMMAND}` or `{sacct.COMMAND}`"
)
_IN_WORDS = {"too_large": "too large", "foreign": "with nothing of pilotcg's"}
_LONGEST_LINE = 1024 * 1024
_LABEL, _ENTRY = label.IN_LOG.encode(), b'"report"'


class Empty(PilotcgError):
    pass


class Found(NamedTuple):
    """A journal entry and its pilot. Without an entry, this marks the end of a packed journal."""

    entry: Entry | None
    pilot: PilotSummary | None  # None for a line of a plain journal


Record = Union[Found, Job, LivePilot, Label]  # a label says that a pilot started
_HistoryReader = Callable[[TextIO], Iterator[Record]]


def files_under(paths: Iterable[str]) -> list[str]:
    """A state directory stands for its journal, and any other for all the files below it."""
    found: list[str] = []
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            found.append(path)
        for directory, below, names in os.walk(path):
            below.sort()
            others = [] if statedir.LOG in names else [os.path.join(directory, n) for n in sorted(names)]
            found += filter(os.path.isfile, journal.files_at(directory) + others)
    return list({os.path.realpath(path): path for path in found}.values())


class Repeats:
    """Finds the entries that have been read before. Those of earlier files take 8 bytes each."""

    def __init__(self) -> None:
        self._in_this_file: dict[str, set[int]] = {}
        self._earlier: dict[str, array.array[int]] = {}
        self._met_again: set[str] = set()  # pilots that came twice, whose sets are kept

    def includes(self, pilot_id: str, payload_id: str | None, ended_at: float) -> bool:
        if pilot_id not in self._in_this_file:
            if pilot_id in self._earlier:
                self._met_again.add(pilot_id)
            self._in_this_file[pilot_id] = set(self._earlier.pop(pilot_id, ()))
        key, known = hash((payload_id, ended_at)), self._in_this_file[pilot_id]
        is_known = key in known
        known.add(key)
        return is_known

    def end_file(self) -> None:
        for pilot_id in [each for each in self._in_this_file if each not in self._met_again]:
            self._earlier[pilot_id] = array.array("q", self._in_this_file.pop(pilot_id))


def _is_plain_journal(path: str) -> bool:
    """A pipe cannot be looked into, so it is read in its turn."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(1) == b"{"


def _history_reader(head: bytes) -> _HistoryReader | None:
    if packed.MARK in head or _LABEL in head:
        return None
    text = head[:32768].decode("utf-8-sig", errors="replace")
    if event_log.is_log(text):
        return event_log.read
    if classads.is_long(text):
        return classads.read_long
    if classads.is_json(text):
        return classads.read_json
    return sacct.read if sacct.is_table(text) else None


def _factory_entry(path: str) -> str:
    """A glideinWMS factory keeps each entry's logs in a directory that is named after it."""
    return "".join(re.findall(r"(?:^|/)entry_([^/]+)(?<!\.gz)(?<!\.tar)(?=/)", path)[-1:])


class Reader:
    """Gives each pilot, entry and job once. A flaw costs only the journal that has it, and is counted."""

    def __init__(self, paths: list[str], *, with_series: bool = True) -> None:
        """Without timelines and profiles, packed journals are read several times as fast."""
        # A packed journal knows more than a plain one of the same pilot, so it comes first.
        self.files = sorted(files_under(paths), key=_is_plain_journal)
        self.size = sum(os.path.getsize(path) for path in self.files if os.path.isfile(path))
        self.on_read: Callable[[int], object] = lambda _: None
        self.flaws: collections.Counter[Flaw] = collections.Counter()
        self.torn_lines = self.repeated_jobs = self._damaged_jobs = 0
        self._has_bytes = False
        self._paths, self._with_series = ", ".join(paths), with_series
        self._error = self._last_flaw = self._damaged_file = ""
        self._pilots: set[tuple[str, str, float]] = set()
        self._repeats, self._job_keys = Repeats(), set[int]()

    def read(self, files: Iterable[str]) -> Iterator[Found]:
        """Journals alone. Raises PilotcgError if the files hold nothing but flaws."""
        return (each for each in self._read(files, with_history=False) if isinstance(each, Found))

    def read_with_history(self) -> Iterator[Record]:
        return self._read(self.files, with_history=True)

    def complaints(self) -> list[str]:
        counts = [f"{count} {_IN_WORDS.get(flaw, flaw)}" for flaw, count in self.flaws.items() if count]
        complaints = (
            counts and f"logs left out, in whole or in part: {', '.join(counts)}",
            self._last_flaw,
            self.torn_lines and f"skipped {self.torn_lines} torn or unreadable journal lines",
            self._damaged_jobs and f"skipped {self._damaged_jobs} jobs whose records are cut or damaged",
            self.repeated_jobs and f"skipped {self.repeated_jobs} jobs that had been read before",
        )
        return [each for each in complaints if each and isinstance(each, str)]

    def _note_damage(self, name: str, error: Exception) -> None:
        self.flaws["too_large" if isinstance(error, unpacking.TooLarge) else "damaged"] += 1
        self._last_flaw, self._damaged_file = f"{name} was not read to its end: {error}", name

    def _read(self, files: Iterable[str], *, with_history: bool) -> Iterator[Record]:
        has_found_any = False
        unpacker = unpacking.Unpacker(lambda size: self.on_read(size), self._note_damage)
        for path in files:
            try:
                for name, file in unpacker.files_in(path):
                    self._has_bytes |= bool(head := file.peek())
                    read = _history_reader(head) if with_history else None
                    for record in self._history(name, file, read) if read else self._log(name, file):
                        has_found_any = True
                        yield record
                    self._repeats.end_file()
            except OSError as error:
                self.flaws["unreadable"] += 1
                self._error = explain(error) if error.filename else f"{path}: {error}"
            except unpacking.DAMAGE as error:
                self._note_damage(path, error)
        if not has_found_any:
            self._explain_nothing(_HISTORY_ADVICE if with_history else ADVICE)

    def _explain_nothing(self, advice: str) -> None:
        if self._error:
            raise PilotcgError(f"cannot read the journal {self._error}. {advice}")
        if self._last_flaw:
            raise PilotcgError(self._last_flaw)
        if not self.files:
            raise PilotcgError(f"there is no journal in {self._paths}. {advice}")
        if set(+self.flaws) == {"foreign"}:
            named = "standard input" if self._paths == "-" else self._paths
            if not self._has_bytes:
                raise Empty(f"{named} is empty. {advice}")
            raise PilotcgError(f"{named} is not a pilotcg journal. {advice}")
        if +self.flaws:
            raise PilotcgError(f"found no payload; {self.complaints()[0]}. {advice}")

    def _history(self, name: str, file: io.BufferedReader, read: _HistoryReader) -> Iterator[Record]:
        """Each record is held back until the next, since the last one of a damaged file may lack its end."""
        held: list[Record] = []
        try:
            for record in read(io.TextIOWrapper(file, "utf-8-sig", errors="replace")):
                yield from held
                held = [record] if not isinstance(record, Job) or self._is_new(record) else []
        except Invalid as error:
            self.flaws["cut"] += 1
            self._last_flaw = f"{name} was not read to its end: {error}. Write it again"
        if self._damaged_file != name:
            yield from held

    def _is_new(self, job: Job) -> bool:
        self._damaged_jobs += job.ending == "unreadable"
        if job.key in self._job_keys:
            self.repeated_jobs += 1
            return False
        if job.key is not None:
            self._job_keys.add(job.key)
        return True

    def _log(self, name: str, file: io.BufferedReader) -> Iterator[Record]:
        lines, pieces = collections.Counter[str](), packed.Pieces()
        while block := file.read(_LONGEST_LINE) + file.readline(_LONGEST_LINE):
            if not any(word in block for word in (packed.MARK, _ENTRY, _LABEL)):
                lines["other"] += block.strip().count(b"\n") + bool(block.strip())
                continue
            for line in block.split(b"\n"):
                if line.startswith(b'{"schema"') or not (packed.MARK in line or _LABEL in line):
                    entry = journal.parse(line) if _ENTRY in line else None
                    lines["other"] += not entry and bool(line.strip())
                    yield from self._take(entry, None, lines) if entry else ()
                    continue
                lines["marked"] += 1
                if started := label.parse(line.partition(_LABEL)[2].decode(errors="replace")):
                    yield started._replace(entry=started.entry or _factory_entry(name))
                elif packed.MARK in line and (text := pieces.add(line)) is not None:
                    yield from self._unpack(text, name, lines)
        if self._damaged_file == name:  # it is counted already
            return
        self.flaws["cut"] += pieces.cut + pieces.unfinished
        self.flaws["too_large"] += pieces.too_large
        self.flaws["repeated"] += bool(lines["repeated"])
        if lines["marked"]:  # around a packed journal, other lines are no flaw
            return
        if lines["new"] or lines["repeated"] or (not lines["other"] and name.endswith(statedir.JOURNAL)):
            self.torn_lines += lines["other"]
        else:
            self.flaws["foreign"] += 1

    def _unpack(self, text: bytes, name: str, lines: collections.Counter[str]) -> Iterator[Found]:
        try:
            pilot, entries = packed.unpack(text, with_series=self._with_series)
        except Invalid as error:
            self.flaws["too_large" if isinstance(error, unpacking.TooLarge) else "damaged"] += 1
            return
        if (key := (pilot["id"], pilot["host"], pilot["started_at"])) in self._pilots:
            self.flaws["repeated"] += 1
            return
        self._pilots.add(key)
        pilot["entry"] = pilot["entry"] or _factory_entry(name)
        self.torn_lines += entries.count(None)
        for entry in filter(None, entries):
            yield from self._take(entry, pilot, lines)
        yield Found(None, pilot)

    def _take(
        self, entry: Entry, pilot: PilotSummary | None, lines: collections.Counter[str]
    ) -> Iterator[Found]:
        pilot_id = entry["pool"]["id"]
        is_known = self._repeats.includes(pilot_id, entry["report"]["id"], entry["ended_at"])
        if is_known and (not pilot or pilot["id"] == pilot_id):
            lines["repeated"] += 1
        else:
            lines["new"] += 1
            yield Found(entry, pilot)


def entries_in(reader: Reader) -> Iterator[Entry]:
    """For a command that needs no more than the entries. It says on standard error what was left out."""
    yield from (entry for entry, _ in reader.read(reader.files) if entry)
    tell(*reader.complaints())
