"""What a manager leaves for its successor, in a memory file that the watchdog holds open.

Each record has a page of its own, because a kill cannot tear a write to one page. A page holds
`[key, record]`, and a record its `version`.
"""

from __future__ import annotations

import json
import os

from pilotcg.wire import protocol

TYPE_CHECKING = False  # the watchdog reads the ledger too, and stays small
if TYPE_CHECKING:
    from typing import Any

PAGE_BYTES = 4096
VERSION = 4
_HISTORIES = ("profile", "timeline", "largest", "signalled", "listeners")
_encode = json.JSONEncoder(separators=(",", ":")).encode


def is_lasting(key: str) -> bool:
    """Whether the record is the pilot's, and not a payload's or a journal entry."""
    return key.partition(" ")[0] in ("totals", "learnt", "kind", "barred")


class Ledger:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._page_of: dict[str, int] = {}
        self._free: list[int] = []
        self.inherited: dict[str, dict[str, Any]] = {}
        for page in range(os.fstat(fd).st_size // PAGE_BYTES):
            if text := os.pread(fd, PAGE_BYTES, page * PAGE_BYTES).strip(b" \0"):
                key, record = json.loads(text)
                protocol.require_version("the manager's saved state", record.get("version"), VERSION)
                self._page_of[key], self.inherited[key] = page, record
            else:
                self._free.append(page)

    def read_lasting(self) -> dict[str, dict[str, Any]]:
        pages = [page for key, page in list(self._page_of.items()) if is_lasting(key)]
        return dict(json.loads(os.pread(self._fd, PAGE_BYTES, page * PAGE_BYTES)) for page in pages)

    def save(self, key: str, record: dict[str, Any] | None) -> None:
        """Save a record, or erase it with None.

        If it does not fit its page, the longest of a payload's histories lose items from their middle.
        """
        if record is None:
            if (page := self._page_of.pop(key, None)) is not None:
                self._write(page, "")
                self._free.append(page)
            return
        record = {**record, "version": VERSION}
        while len(text := _encode([key, record])) > PAGE_BYTES:
            lists = (name for name in _HISTORIES if record.get(name))
            longest = max(lists, key=lambda name: len(_encode(record[name])))
            record[longest] = items = list(record[longest])
            del items[len(items) // 2]
        if key not in self._page_of:
            self._page_of[key] = self._free.pop() if self._free else len(self._page_of)
        self._write(self._page_of[key], text)

    def _write(self, page: int, text: str) -> None:
        os.pwrite(self._fd, text.encode().ljust(PAGE_BYTES), page * PAGE_BYTES)
