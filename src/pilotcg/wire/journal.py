"""The journal: one JSON line for each ended payload, in two files of bounded size."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator

from pilotcg.errors import Invalid
from pilotcg.wire import protocol, statedir, upgrade
from pilotcg.wire.documents import Entry

FILE_BYTES = 8 * 1024 * 1024
_LONGEST_ENTRY_BYTES = 32 * 1024


class Journal:
    """Appends entries. Its methods raise OSError if the disk refuses."""

    def __init__(self, directory: str, file_bytes: int = FILE_BYTES) -> None:
        self.path = os.path.join(directory, statedir.JOURNAL)
        self._older_path = os.path.join(directory, statedir.OLDER_JOURNAL)
        self._file_bytes = file_bytes
        self._fd: int | None = None

    def open(self) -> int:
        if self._fd is not None and not os.path.exists(self.path):
            # Deleted under us. The open descriptor still has the entries.
            shutil.copyfile(f"/proc/self/fd/{self._fd}", self.path + ".new")
            os.replace(self.path + ".new", self.path)
            self._close()
        if self._fd is None:
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        return self._fd

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def append(self, entry: Entry) -> None:
        line = protocol.encode(entry)
        if os.fstat(self.open()).st_size + len(line) > self._file_bytes:
            os.replace(self.path, self._older_path)
            self._close()
        fd = self.open()
        size = os.fstat(fd).st_size
        if size and os.pread(fd, 1, size - 1) != b"\n":
            line = b"\n" + line  # so that a torn line stays one bad line
        if os.write(fd, line) < len(line):
            os.ftruncate(fd, size)
            raise OSError("the disk is full")


def files_at(path: str) -> list[str]:
    """The journal files that `path`, a file or a state directory, stands for, oldest first."""
    if not os.path.isdir(path):
        return [path]
    names = (statedir.OLDER_JOURNAL, statedir.JOURNAL)
    return [file for name in names if os.path.exists(file := os.path.join(path, name))]


def last_entries(path: str, count: int) -> list[Entry]:
    """At least that many, if there are."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - (count + 1) * _LONGEST_ENTRY_BYTES))
            return list(filter(None, map(parse, file)))
    except OSError:
        return []


def entries_at(path: str) -> Iterator[Entry]:
    """The entries of one pilot's own journal. For logs and archives, use `analysis.reader`."""
    for name in files_at(path):
        with open(name, "rb") as file:
            yield from filter(None, map(parse, file))


def parse(line: bytes) -> Entry | None:
    try:
        return upgrade.entry(protocol.decode(line))
    except Invalid:
        return None
