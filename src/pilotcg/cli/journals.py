"""The entries in the journals and logs that a command was given, as a stream."""

from __future__ import annotations

from collections.abc import Iterator

from rich.progress import Progress

from pilotcg.base.text import tell
from pilotcg.errors import PilotcgError, explain
from pilotcg.wire import journal, logs
from pilotcg.wire.documents import Entry

_ADVICE = "Name a state directory, a journal.jsonl, or a glidein's standard error"


class _Reader:
    def __init__(self) -> None:
        self.logs, self._repeats, self.torn_lines = logs.Logs(), logs.Repeats(), 0

    def entries(self, path: str) -> Iterator[Entry]:
        marked_before, entries, repeats, others = self.logs.marked_lines, 0, 0, 0
        for item in self.logs.read(path):
            for line in item.lines if isinstance(item, logs.Packed) else [item]:
                if entry := b"{" in line and journal.parse(line):
                    entries += 1
                    if self._repeats.includes(
                        str(entry["pool"].get("id")), entry["report"]["id"], entry["ended_at"]
                    ):
                        repeats += 1
                    else:
                        yield entry
                elif line is not item:
                    self.torn_lines += 1
                elif line.strip():
                    others += 1
        self._repeats.end_file()
        self.logs.flaws["repeated"] += bool(repeats)
        if self.logs.marked_lines == marked_before:  # around a packed journal, other lines are no flaw
            if entries or others <= 1:
                self.torn_lines += others
            else:
                self.logs.flaws["foreign"] += 1


def read_entries(paths: list[str], bar: Progress | None = None) -> Iterator[Entry]:
    if not (files := logs.files_under(paths)):
        raise PilotcgError(f"there is no journal in {', '.join(paths)}. {_ADVICE}")
    reader, is_empty = _Reader(), True
    for path in bar.track(files, description="reading") if bar else files:
        try:
            for entry in reader.entries(path):
                is_empty = False
                yield entry
        except OSError as error:
            raise PilotcgError(f"cannot read the journal {explain(error)}. {_ADVICE}") from None
    if is_empty and reader.logs.flaws["foreign"] == len(files):
        raise PilotcgError(f"{', '.join(paths)} is not a pilotcg journal. {_ADVICE}")
    if complaint := reader.logs.complaint():
        if is_empty:
            raise PilotcgError(f"found no payload; {complaint}. {_ADVICE}")
        tell(complaint)
    if reader.torn_lines:
        tell(f"skipped {reader.torn_lines} torn or unreadable journal lines")
