"""What a manager leaves for its successor, in a memory file that the watchdog holds open.

Each record has a page of its own, because a kill cannot tear a write to one page. A page holds
`[key, record]`, and a record its `version`; without one it is version 1.
"""

from __future__ import annotations

import json
import os
from typing import Any

from pilotcg.wire import protocol

PAGE_BYTES = 4096
VERSION = 2


class Ledger:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._page_of: dict[str, int] = {}
        self._free: list[int] = []
        self.inherited: dict[str, dict[str, Any]] = {}
        for page in range(os.fstat(fd).st_size // PAGE_BYTES):
            if text := os.pread(fd, PAGE_BYTES, page * PAGE_BYTES).strip(b" \0"):
                key, record = json.loads(text)
                protocol.require_version(
                    "the manager's saved state", record.setdefault("version", 1), VERSION
                )
                self._page_of[key], self.inherited[key] = page, record
            else:
                self._free.append(page)

    def save(self, key: str, record: dict[str, Any], trim: str) -> None:
        """The lists that `trim` names lose items from their middle, the longest first, until the record fits."""
        record = {**record, "version": VERSION, **{name: list(record[name]) for name in trim.split()}}
        while len(text := json.dumps([key, record], separators=(",", ":"))) > PAGE_BYTES:
            longest = max((record[name] for name in trim.split()), key=lambda items: len(json.dumps(items)))
            del longest[len(longest) // 2]
        if key not in self._page_of:
            self._page_of[key] = self._free.pop() if self._free else len(self._page_of)
        self._write(self._page_of[key], text)

    def erase(self, key: str) -> None:
        if (page := self._page_of.pop(key, None)) is not None:
            self._write(page, "")
            self._free.append(page)

    def _write(self, page: int, text: str) -> None:
        os.pwrite(self._fd, text.encode().ljust(PAGE_BYTES), page * PAGE_BYTES)
