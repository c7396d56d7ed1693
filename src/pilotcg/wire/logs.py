"""Reads the files that come home from pilots: plain journals, and logs with a packed one inside."""

from __future__ import annotations

import array
import collections
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pilotcg.errors import Invalid
from pilotcg.wire import journal, packed, statedir
from pilotcg.wire.documents import PilotSummary

Flaw = Literal["cut", "damaged", "too_large", "repeated", "foreign", "unreadable"]
_LONGEST_LINE = 1024 * 1024


class Packed(NamedTuple):
    summary: PilotSummary
    lines: Iterable[bytes]


def files_under(paths: Iterable[str]) -> list[str]:
    """A state directory stands for its journal, and any other for all the files below it."""
    found: list[str] = []
    for path in paths:
        if not os.path.isdir(path):
            found.append(path)
        for directory, below, names in os.walk(path):
            below.sort()
            others = (
                [] if statedir.LOG in names else [os.path.join(directory, name) for name in sorted(names)]
            )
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


class Logs:
    """A flaw costs only the packed journal that has it. Each pilot is given once."""

    def __init__(self) -> None:
        self.flaws: collections.Counter[Flaw] = collections.Counter()
        self.marked_lines = 0
        self._seen: set[tuple[str, str, float]] = set()

    def read(self, path: str) -> Iterator[Packed | bytes]:
        """Each packed journal, and each line that is no part of one."""
        text: bytearray | None = None
        is_passing_over = False
        with open(path, "rb") as file:
            for line in iter(functools.partial(file.readline, _LONGEST_LINE), b""):
                if packed.MARK not in line or line.startswith(b'{"schema"'):
                    yield line
                    continue
                self.marked_lines += 1
                word = line.partition(packed.MARK)[2].strip()
                if word == packed.BEGIN:
                    self.flaws["cut"] += text is not None
                    text, is_passing_over = bytearray(), False
                elif text is None:
                    self.flaws["cut"] += not is_passing_over
                    is_passing_over = word != packed.END
                elif word == packed.END:
                    yield from self._unpack(bytes(text))
                    text = None
                elif len(text) > 2 * packed.MOST_PACKED_BYTES:
                    self.flaws["too_large"] += 1
                    text, is_passing_over = None, True
                else:
                    text += word
        self.flaws["cut"] += text is not None

    def _unpack(self, text: bytes) -> Iterator[Packed]:
        try:
            summary, lines = packed.unpack(text)
        except Invalid as error:
            self.flaws["too_large" if isinstance(error, packed.TooLarge) else "damaged"] += 1
            return
        if (key := (summary["id"], summary["host"], summary["started_at"])) in self._seen:
            self.flaws["repeated"] += 1
            return
        self._seen.add(key)
        yield Packed(summary, lines)

    def complaint(self) -> str | None:
        counts = [f"{count} {flaw.replace('_', ' ')}" for flaw, count in self.flaws.items() if count]
        return f"logs left out: {', '.join(counts)}" if counts else None
