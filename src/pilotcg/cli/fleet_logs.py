"""Reads logs and plain journals into a `Fleet`, with each pilot and each payload counted once."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable
from typing import Literal

import attrs

from pilotcg.decide.fleet import Fleet
from pilotcg.decide.summaries import FromJournal
from pilotcg.errors import Invalid
from pilotcg.wire import logs, protocol, shapes
from pilotcg.wire.documents import JobEntry, PlainEntry


@attrs.define
class _Journalled:
    """A pilot of which only plain journals were found. It may have several."""

    sums: FromJournal
    owners: set[str] = attrs.field(factory=set)


def _without_series(line: bytes) -> bytes:
    """The timeline and the profile come last, and are most of the work of decoding an entry."""
    head, found, _ = line.partition(b',"timeline":')
    return head + b"}" if found and b'"owner":' in head and b'"report":' in head else line


class FleetReader:
    def __init__(self) -> None:
        self.fleet, self.logs = Fleet(), logs.Logs()
        self._repeats = logs.Repeats()
        self._packed_ids: set[str] = set()
        self._journalled: dict[str, _Journalled] = {}

    def read_logs(self, paths: Iterable[str]) -> list[str]:
        """Returns the files with no packed journal. They come last, because a packed one knows more."""
        return [path for path in paths if not self._read(path, takes_entries=not os.path.isfile(path))]

    def read_journals(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._read(path, takes_entries=True)
        for pilot in self._journalled.values():
            self.fleet.add_pilot(pilot.sums.summary(), pilot.owners)

    def _read(self, path: str, *, takes_entries: bool) -> bool:
        """Whether that was all there is to do with it."""
        marked_before, counts = self.logs.marked_lines, collections.Counter[str]()
        try:
            for item in self.logs.read(path):
                if isinstance(item, logs.Packed):
                    self._add_packed(item)
                elif takes_entries and item.strip():
                    counts[self._add_line(item)] += 1
        except OSError:
            self.logs.flaws["unreadable"] += 1
            return True
        self._repeats.end_file()
        is_packed = self.logs.marked_lines > marked_before
        if takes_entries and not is_packed:
            self.fleet.entries_left_out += counts["torn"] * bool(counts["new"])
            if counts["repeated"] or not counts["new"]:
                self.logs.flaws["repeated" if counts["repeated"] else "foreign"] += 1
        return is_packed or takes_entries

    def _add_packed(self, pilot: logs.Packed) -> None:
        owners: set[str] = set()
        for line in pilot.lines:
            try:
                self.fleet.add_job(shapes.parse(JobEntry, protocol.decode(_without_series(line))), owners)
            except Invalid:
                self.fleet.entries_left_out += 1
        self.fleet.add_pilot(pilot.summary, owners)
        self._packed_ids.add(pilot.summary["id"])

    def _add_line(self, line: bytes) -> Literal["new", "repeated", "torn"]:
        if b"{" not in line:
            return "torn"
        try:
            entry = shapes.parse(PlainEntry, protocol.decode(line))
        except Invalid:
            return "torn"
        pilot_id = entry["pool"]["id"]
        if pilot_id in self._packed_ids or self._repeats.includes(
            pilot_id, entry["report"]["id"], entry["ended_at"]
        ):
            return "repeated"
        if pilot_id not in self._journalled:
            self._journalled[pilot_id] = _Journalled(FromJournal(entry))
        self._journalled[pilot_id].sums.add(entry)
        self.fleet.add_job(entry, self._journalled[pilot_id].owners)
        return "new"
