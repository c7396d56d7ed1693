"""A pilot's summary and journal, packed into lines of a log that has other things in it.

The lines between BEGIN and END hold base64 of gzip of JSON lines: a `PilotSummary`, then entries.
"""

from __future__ import annotations

import base64
import binascii
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Sequence

from pilotcg.analysis import summaries
from pilotcg.analysis.unpacking import TooLarge
from pilotcg.errors import Invalid
from pilotcg.linux import files
from pilotcg.wire import journal, protocol, statedir, upgrade
from pilotcg.wire.documents import Entry, PilotSummary, Status

MARK = b"pilotcg-journal "
BEGIN, END = b"begin:1", b"end:1"
MOST_PACKED_BYTES = 768 * 1024  # a MiB as text
MOST_UNPACKED_BYTES = 32 * 1024 * 1024
_LINE_BYTES = 750
_DATE_OR_TIME = re.compile(rb"\d+[-/]\d\d[-/]\d+|\d\d:\d\d:\d\d[.,\d]*")


class Pieces:
    """Puts the journals in one log together from its marked lines.

    Several nodes may write to it at once, as under `srun --label`. What stands before the mark tells them apart.
    """

    def __init__(self) -> None:
        self.cut = self.too_large = 0
        self._open: dict[bytes, bytearray | None] = {}  # by writer; None for one that is being passed over

    @property
    def unfinished(self) -> int:
        return sum(text is not None for text in self._open.values())

    def add(self, line: bytes) -> bytes | None:
        """The text for `unpack`, if this line ends a journal."""
        before, _, word = line.partition(MARK)
        writer, word = _DATE_OR_TIME.sub(b"", before).strip(), word.strip()
        if word == BEGIN:
            self.cut += self._open.pop(writer, None) is not None
            self._open[writer] = bytearray()
            return None
        if writer not in self._open and self._open:  # other text ran into the line
            writer = next(reversed(self._open))
        self.cut += writer not in self._open
        text = self._open.setdefault(writer, None)
        if word == END:
            del self._open[writer]
            return None if text is None else bytes(text)
        if text is not None and len(text) > 2 * MOST_PACKED_BYTES:
            self.too_large += 1
            self._open[writer] = None
        elif text is not None:
            text += word
        return None


def pack(summary: PilotSummary, entries: Sequence[bytes]) -> bytes:
    """The newest entries that fit. The summary's totals cover the others too."""
    while True:
        ran = sum(n for outcome, n in summary["outcomes"].items() if outcome != "refused")
        counted = (b'"outcome":"refused"' not in each and b'"nested":true' not in each for each in entries)
        summary["left_out"] = max(0, ran - sum(counted))
        data = gzip.compress(b"".join([protocol.encode(summary), *entries]), compresslevel=6, mtime=0)
        if len(data) <= MOST_PACKED_BYTES:
            break
        entries = entries[len(entries) - int(len(entries) * 0.97 * MOST_PACKED_BYTES / len(data)) :]
    lines = (base64.b64encode(data[at : at + _LINE_BYTES]) for at in range(0, len(data), _LINE_BYTES))
    return b"".join(MARK + line + b"\n" for line in (BEGIN, *lines, END))


def _without_series(line: bytes) -> bytes:
    """The timeline and the profile are most of the work of decoding an entry. Only its pool follows them."""
    start, end = line.find(b',"timeline":'), line.rfind(b',"pool":')
    is_as_written = line.find(b'"report":') < start < end
    return line[:start] + b',"timeline":[],"profile":[]' + line[end:] if is_as_written else line


def unpack(text: bytes, *, with_series: bool) -> tuple[PilotSummary, list[Entry | None]]:
    """The summary and the entries. None stands for a line that cannot be read."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(base64.b64decode(text))) as file:
            data = file.read(MOST_UNPACKED_BYTES + 1)
    except (binascii.Error, OSError, EOFError, zlib.error):
        raise Invalid("it is damaged") from None
    if len(data) > MOST_UNPACKED_BYTES:
        raise TooLarge("it unpacks to more than 32 MiB")
    lines = io.BytesIO(data)
    stored = protocol.decode(lines.readline())
    entries = [journal.parse(line if with_series else _without_series(line)) for line in lines]
    summary = upgrade.summary(stored, list(filter(None, entries)))
    figures = (value for value in summary.values() if isinstance(value, (int, float)))
    if summary["schema"] != 1 or min(figures) < 0:
        raise Invalid("its summary is not one that this pilotcg knows")
    return summary, entries


def _last_status(state_dir: str) -> Status | None:
    """The status that a manager saved when it stopped by itself."""
    with contextlib.suppress(Invalid):
        status: Status = protocol.decode(files.try_read(os.path.join(state_dir, statedir.LAST_STATUS)) or "")
        return status if {"pilot_id", "totals"} <= status.keys() else None
    return None


def _summary_of(entries: list[Entry]) -> PilotSummary:
    found = summaries.FromJournal(entries[0])
    for entry in entries:
        found.add(entry)
    return found.summary()


def of_state_directory(
    state_dir: str, status: Status | None, site: str, factory_entry: str, unwritten: list[Entry]
) -> bytes:
    """The packed journal of this state directory, or nothing if no pilot has used it."""
    entries: list[Entry] = []
    with contextlib.suppress(OSError):  # if the disk fails, the manager's own entries still count
        entries.extend(journal.entries_at(state_dir))
    last_written = entries[-len(unwritten) :]
    entries += [entry for entry in unwritten if entry not in last_written]
    # A state directory that is used again also has earlier pilots' entries, and perhaps their last status.
    pilot_id = status["pilot_id"] if status else entries[-1]["pool"]["id"] if entries else None
    status = status or _last_status(state_dir)
    entries = [entry for entry in entries if entry["pool"]["id"] == pilot_id]
    if status and pilot_id in (None, status["pilot_id"]) and "seconds" in status["totals"]:
        summary = summaries.from_status(status)
    elif entries:  # the manager was killed, or is of an earlier release
        summary = _summary_of(entries)
    else:
        return b""
    summary["site"], summary["host"] = site[:200] or summaries.UNKNOWN, os.uname().nodename
    summary["entry"] = factory_entry[:200]
    return pack(summary, list(map(protocol.encode, entries)))
