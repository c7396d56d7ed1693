"""A pilot's summary and journal, packed into lines of a log that has other things in it.

The lines between BEGIN and END hold base64 of gzip of JSON lines: a `PilotSummary`, then entries.
"""

from __future__ import annotations

import base64
import binascii
import gzip
import io
import zlib
from collections.abc import Sequence

from pilotcg.errors import Invalid
from pilotcg.wire import protocol, shapes
from pilotcg.wire.documents import PilotSummary

MARK = b"pilotcg-journal "
BEGIN, END = b"begin:1", b"end:1"
MOST_PACKED_BYTES = 768 * 1024  # a MiB as text
MOST_UNPACKED_BYTES = 32 * 1024 * 1024
_LINE_BYTES = 750


class TooLarge(Invalid):
    pass


def pack(summary: PilotSummary, entries: Sequence[bytes]) -> bytes:
    """The newest entries that fit. The summary's totals cover the others too."""
    while True:
        ran = sum(summary["outcomes"].values()) - summary["outcomes"].get(
            "refused", 0
        )  # few refusals have an entry
        summary["left_out"] = max(0, ran - sum(b'"outcome":"refused"' not in entry for entry in entries))
        data = gzip.compress(b"".join([protocol.encode(summary), *entries]), compresslevel=6, mtime=0)
        if len(data) <= MOST_PACKED_BYTES:
            break
        entries = entries[len(entries) - int(len(entries) * 0.97 * MOST_PACKED_BYTES / len(data)) :]
    lines = (
        base64.b64encode(data[start : start + _LINE_BYTES]) for start in range(0, len(data), _LINE_BYTES)
    )
    return b"".join(MARK + line + b"\n" for line in (BEGIN, *lines, END))


def unpack(text: bytes) -> tuple[PilotSummary, io.BytesIO]:
    """The summary, and the entries' lines."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(base64.b64decode(text))) as file:
            data = file.read(MOST_UNPACKED_BYTES + 1)
    except (binascii.Error, OSError, EOFError, zlib.error):
        raise Invalid("it is damaged") from None
    if len(data) > MOST_UNPACKED_BYTES:
        raise TooLarge("it unpacks to more than 32 MiB")
    lines = io.BytesIO(data)
    summary = shapes.parse(PilotSummary, protocol.decode(lines.readline()))
    if summary["schema"] != 1 or any(
        value < 0 for value in summary.values() if isinstance(value, (int, float))
    ):
        raise Invalid("its summary is not one that this pilotcg knows")
    return summary, lines
