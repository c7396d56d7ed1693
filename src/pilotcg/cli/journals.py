"""The journals that a command was given, as a stream."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rich.progress import Progress

from pilotcg.base.text import tell
from pilotcg.errors import PilotcgError
from pilotcg.wire import journal
from pilotcg.wire.documents import Entry


def read_entries(paths: list[str], bar: Progress | None = None) -> Iterator[Entry]:
    files = list(dict.fromkeys(os.path.realpath(file) for path in paths for file in journal.files_at(path)))
    if not files:
        raise PilotcgError(
            f"there is no journal in {', '.join(paths)}. Name a state directory or a journal.jsonl"
        )
    reader, is_empty = journal.Reader(bar.track(files, description="reading") if bar else files), True
    for entry in reader:
        is_empty = False
        yield entry
    if is_empty and reader.skipped > 1:
        raise PilotcgError(f"{', '.join(paths)} is not a pilotcg journal. Name a journal.jsonl")
    if reader.skipped:
        tell(f"skipped {reader.skipped} torn or unreadable journal lines")
