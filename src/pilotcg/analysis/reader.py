"""The one reader of the files that come home from pilots: plain journals, and logs with a packed one inside."""

from __future__ import annotations

import array
import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from pilotcg.analysis import packed
from pilotcg.base.text import tell
from pilotcg.errors import Invalid, PilotcgError, explain
from pilotcg.wire import journal, statedir
from pilotcg.wire.documents import Entry, PilotSummary

Flaw = Literal["cut", "damaged", "too_large", "repeated", "foreign", "unreadable"]
ADVICE = "Name a state directory, a journal.jsonl, or a glidein's standard error"
_LONGEST_LINE = 1024 * 1024


class Found(NamedTuple):
    """An entry, or without one the end of a packed journal."""

    entry: Entry | None
    pilot: PilotSummary | None  # None for a line of a plain journal


def files_under(paths: Iterable[str]) -> list[str]:
    """A state directory stands for its journal, and any other for all the files below it."""
    found: list[str] = []
    for path in paths:
        if not os.path.isdir(path):
            found.append(path)
        for directory, below, names in os.walk(path):
            below.sort()
            others = [] if statedir.LOG in names else [os.path.join(directory, n) for n in sorted(names)]
            found += filter(os.path.isfile, journal.files_at(directory) + others)
    return list({os.path.realpath(path): path for path in found}.values())


class Repeats:
    """Finds the entries that an earlier file had too, in 8 bytes each."""

    def __init__(self) -> None:
        self._in_this_file: dict[object, array.array[int]] = {}
        self._earlier: dict[object, array.array[int] | set[int]] = {}

    def includes(self, pilot_id: str, payload_id: str | None, ended_at: float) -> bool:
        key, earlier = hash((payload_id, ended_at)), self._earlier.get(pilot_id, ())
        if isinstance(earlier, array.array):  # few pilots are met twice
            earlier = self._earlier[pilot_id] = set(earlier)
        self._in_this_file.setdefault(pilot_id, array.array("q")).append(key)
        return key in earlier

    def end_file(self) -> None:
        for pilot_id, keys in self._in_this_file.items():
            if isinstance(earlier := self._earlier.setdefault(pilot_id, keys), set):
                earlier.update(keys)
        self._in_this_file = {}


def _is_plain_journal(path: str) -> bool:
    """A pipe cannot be looked into, so it is read in its turn."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(1) == b"{"


class Reader:
    """Gives each pilot and each entry once. A flaw costs only the journal that has it, and is counted."""

    def __init__(self, paths: list[str], *, with_series: bool = True) -> None:
        """Without timelines and profiles, packed journals are read several times as fast."""
        # A packed journal knows more than a plain one of the same pilot, so it comes first.
        self.files = sorted(files_under(paths), key=_is_plain_journal)
        self.flaws: collections.Counter[Flaw] = collections.Counter()
        self.torn_lines = 0
        self._paths, self._with_series, self._error = ", ".join(paths), with_series, ""
        self._pilots: set[tuple[str, str, float]] = set()
        self._repeats, self._entries = Repeats(), 0

    def read(self, files: Iterable[str]) -> Iterator[Found]:
        """`files` is `self.files`, or a progress bar over them. Raises PilotcgError if they hold nothing but flaws."""
        for path in files:
            try:
                yield from self._read_file(path)
            except OSError as error:
                self.flaws["unreadable"] += 1
                self._error = explain(error)
            self._repeats.end_file()
        if self._entries or self._pilots:
            return
        if self._error:
            raise PilotcgError(f"cannot read the journal {self._error}. {ADVICE}")
        if not self.files:
            raise PilotcgError(f"there is no journal in {self._paths}. {ADVICE}")
        if self.flaws["foreign"] == len(self.files):
            raise PilotcgError(f"{self._paths} is not a pilotcg journal. {ADVICE}")
        if +self.flaws:
            raise PilotcgError(f"found no payload; {self.complaints()[0]}. {ADVICE}")

    def complaints(self) -> list[str]:
        counts = [f"{count} {flaw.replace('_', ' ')}" for flaw, count in self.flaws.items() if count]
        logs = [f"logs left out: {', '.join(counts)}"] if counts else []
        torn = [f"skipped {self.torn_lines} torn or unreadable journal lines"] if self.torn_lines else []
        return logs + torn

    def _read_file(self, path: str) -> Iterator[Found]:
        text: bytearray | None = None  # of the packed journal that is being read
        lines, is_passing_over = collections.Counter[str](), False
        with open(path, "rb") as file:
            for line in iter(functools.partial(file.readline, _LONGEST_LINE), b""):
                if packed.MARK not in line or line.startswith(b'{"schema"'):
                    yield from self._take(line, None, lines)
                    continue
                lines["marked"] += 1
                word = line.partition(packed.MARK)[2].strip()
                if word == packed.BEGIN:
                    self.flaws["cut"] += text is not None
                    text, is_passing_over = bytearray(), False
                elif text is None:
                    self.flaws["cut"] += not is_passing_over
                    is_passing_over = word != packed.END
                elif word == packed.END:
                    yield from self._unpack(bytes(text), lines)
                    text = None
                elif len(text) > 2 * packed.MOST_PACKED_BYTES:
                    self.flaws["too_large"] += 1
                    text, is_passing_over = None, True
                else:
                    text += word
        self.flaws["cut"] += text is not None
        self.flaws["repeated"] += bool(lines["repeated"])
        if lines["marked"]:  # around a packed journal, other lines are no flaw
            return
        if lines["new"] or lines["repeated"] or (not lines["other"] and path.endswith(statedir.JOURNAL)):
            self.torn_lines += lines["other"]
        else:
            self.flaws["foreign"] += 1

    def _unpack(self, text: bytes, lines: collections.Counter[str]) -> Iterator[Found]:
        try:
            pilot, entries = packed.unpack(text)
        except Invalid as error:
            self.flaws["too_large" if isinstance(error, packed.TooLarge) else "damaged"] += 1
            return
        if (key := (pilot["id"], pilot["host"], pilot["started_at"])) in self._pilots:
            self.flaws["repeated"] += 1
            return
        self._pilots.add(key)
        for line in entries:
            yield from self._take(line if self._with_series else _without_series(line), pilot, lines)
        yield Found(None, pilot)

    def _take(
        self, line: bytes, pilot: PilotSummary | None, lines: collections.Counter[str]
    ) -> Iterator[Found]:
        if not (entry := journal.parse(line) if b"{" in line else None):
            self.torn_lines += pilot is not None
            lines["other"] += bool(line.strip())
            return
        is_known = self._repeats.includes(entry["pool"]["id"], entry["report"]["id"], entry["ended_at"])
        if is_known and not pilot:
            lines["repeated"] += 1
        else:
            lines["new"] += 1
            self._entries += 1
            yield Found(entry, pilot)


def _without_series(line: bytes) -> bytes:
    """The timeline and the profile are most of the work of decoding an entry. Only its pool follows them."""
    start, end = line.find(b',"timeline":'), line.rfind(b',"pool":')
    is_as_written = line.find(b'"report":') < start < end
    return line[:start] + b',"timeline":[],"profile":[]' + line[end:] if is_as_written else line


def entries_in(paths: list[str], track: Callable[[list[str]], Iterable[str]] = iter) -> Iterator[Entry]:
    """For a command that needs no more than the entries. It says on standard error what was left out."""
    reader = Reader(paths)
    yield from (entry for entry, _ in reader.read(track(reader.files)) if entry)
    tell(*reader.complaints())
