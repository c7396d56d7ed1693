"""The packed journal that `stop --print-journal` prints."""

from __future__ import annotations

import contextlib
import os

from pilotcg.analysis import packed, summaries
from pilotcg.errors import Invalid
from pilotcg.linux import files
from pilotcg.wire import journal, protocol, statedir
from pilotcg.wire.documents import Entry, PilotSummary, Status


def _last_status(state_dir: str) -> Status | None:
    """What a manager left that had stopped by itself."""
    with contextlib.suppress(Invalid):
        status: Status = protocol.decode(files.try_read(os.path.join(state_dir, statedir.LAST_STATUS)) or "")
        return status if {"pilot_id", "totals"} <= status.keys() else None
    return None


def _summary_of(entries: list[Entry]) -> PilotSummary:
    found = summaries.FromJournal(entries[0])
    for entry in entries:
        found.add(entry)
    return found.summary()


def packed_journal(state_dir: str, status: Status | None, site: str, unwritten: list[Entry]) -> bytes:
    """Nothing, if no pilot has left a trace."""
    entries: list[Entry] = []
    with contextlib.suppress(OSError):  # whatever became of the disk, what the manager had still comes home
        entries.extend(journal.entries_at(state_dir))
    last_written = entries[-len(unwritten) :]
    entries += [entry for entry in unwritten if entry not in last_written]
    # A state directory that is used again also has earlier pilots' entries, and perhaps their last status.
    pilot_id = status["pilot_id"] if status else entries[-1]["pool"].get("id") if entries else None
    status = status or _last_status(state_dir)
    entries = [entry for entry in entries if entry["pool"].get("id") == pilot_id]
    if status and pilot_id in (None, status["pilot_id"]) and "seconds" in status["totals"]:
        summary = summaries.from_status(status)
    elif entries:  # the manager was killed, or is of an earlier release
        summary = _summary_of(entries)
    else:
        return b""
    summary["site"], summary["host"] = site[:200] or summaries.UNKNOWN, os.uname().nodename
    return packed.pack(summary, list(map(protocol.encode, entries)))
