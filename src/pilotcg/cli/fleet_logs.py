"""Reads logs and plain journals into a `Fleet`, with each pilot and each payload counted once."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable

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
    spans: list[tuple[float, float]] = attrs.field(factory=list)  # of the files that have been read


class FleetReader:
    def __init__(self) -> None:
        self.fleet, self.logs = Fleet(), logs.Logs()
        self._packed_ids: set[str] = set()
        self._journalled: dict[str, _Journalled] = {}

    def read_logs(self, paths: Iterable[str]) -> list[str]:
        """Returns the files with no packed journal. They come last, because a packed one knows more."""
        others = []
        for path in paths:
            marked_before = self.logs.marked_lines
            try:
                for item in self.logs.read(path):
                    if isinstance(item, logs.Packed):
                        self._add_packed(item)
            except OSError:
                self.logs.flaws["unreadable"] += 1
            else:
                others += [path] * (self.logs.marked_lines == marked_before)
        return others

    def _add_packed(self, pilot: logs.Packed) -> None:
        owners: set[str] = set()
        for line in pilot.lines:
            try:
                self.fleet.add_job(shapes.parse(JobEntry, protocol.decode(line)), owners)
            except Invalid:
                self.fleet.entries_left_out += 1
        self.fleet.add_pilot(pilot.summary, owners)
        self._packed_ids.add(pilot.summary["id"])

    def read_journals(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                self._add_journal(line for line in self.logs.read(path) if isinstance(line, bytes))
            except OSError:
                self.logs.flaws["unreadable"] += 1
        for pilot in self._journalled.values():
            self.fleet.add_pilot(pilot.sums.summary(), pilot.owners)

    def _add_journal(self, lines: Iterable[bytes]) -> None:
        counts = collections.Counter[str]()
        spans: dict[str, tuple[float, float]] = {}
        for line in filter(bytes.strip, lines):
            kind = "torn"
            with contextlib.suppress(Invalid):
                if b"{" in line:
                    kind = self._add_entry(shapes.parse(PlainEntry, protocol.decode(line)), spans)
            counts[kind] += 1
        for pilot_id, span in spans.items():
            self._journalled[pilot_id].spans.append(span)
        if counts["new"]:
            self.fleet.entries_left_out += counts["torn"]
        else:
            self.logs.flaws["repeated" if counts["repeated"] else "foreign"] += 1

    def _add_entry(self, entry: PlainEntry, spans: dict[str, tuple[float, float]]) -> str:
        pilot_id, time = entry["pool"]["id"], entry["ended_at"]
        if pilot_id in self._packed_ids:
            return "repeated"
        if pilot_id not in self._journalled:
            self._journalled[pilot_id] = _Journalled(FromJournal(entry))
        pilot = self._journalled[pilot_id]
        if any(first <= time <= last for first, last in pilot.spans):
            return "repeated"
        first, last = spans.get(pilot_id, (time, time))
        spans[pilot_id] = min(first, time), max(last, time)
        pilot.sums.add(entry)
        self.fleet.add_job(entry, pilot.owners)
        return "new"
