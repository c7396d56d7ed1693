"""Opens compressed files and archives, within a limit on what they unpack to."""

from __future__ import annotations

import bz2
import functools
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from pilotcg.base.units import MIB
from pilotcg.errors import Invalid

MOST_GROWTH, ALWAYS_ALLOWED = 300, 64 * MIB
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, OSError)
_DEEPEST = 4  # such as a .gz in a .tar.gz
_BLOCK = 256 * 1024
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_Files = Iterator[tuple[str, io.BufferedReader]]


class TooLarge(Invalid):
    pass


class _Metered(io.RawIOBase):
    """Reads whole blocks, even from a pipe, so that a look ahead sees enough to tell what a file is.

    Damage ends it as if the file ended there, so that what came before still counts.
    """

    def __init__(
        self, file: Any, count: Callable[[int], object], on_damage: Callable[[Exception], None]
    ) -> None:
        self._file, self._count, self._on_damage = file, count, on_damage

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        try:
            while self._file and size < len(buffer) and (data := self._file.read1(len(buffer) - size)):
                self._count(len(data))
                buffer[size : size + len(data)] = data
                size += len(data)
        except (*DAMAGE, TooLarge) as error:
            self._file = None
            self._on_damage(error)
        return size


class Unpacker:
    """`on_read` hears of the bytes read, and `on_damage` of each file that is not read to its end."""

    def __init__(self, on_read: Callable[[int], object], on_damage: Callable[[str, Exception], None]) -> None:
        self._on_read, self._on_damage, self._packed = on_read, on_damage, 0

    def _count_packed(self, size: int) -> None:
        self._packed += size
        self._on_read(size)

    def _inside(self, name: str, file: Any, depth: int, packed_before: int) -> _Files:
        unpacked = 0

        def count(size: int) -> None:
            nonlocal unpacked
            if (unpacked := unpacked + size) > ALWAYS_ALLOWED + MOST_GROWTH * (self._packed - packed_before):
                raise TooLarge(
                    f"it unpacks to more than {MOST_GROWTH} times its size plus {ALWAYS_ALLOWED // MIB} MiB, "
                    "which is the limit. If it really is that large, unpack it first"
                )

        if depth == _DEEPEST:
            self._on_damage(name, TooLarge(f"it is packed more than {_DEEPEST} times over. Unpack it first"))
        else:
            yield from self._files(name, file, count, depth + 1, packed_before)

    def _files(
        self, name: str, raw: Any, count: Callable[[int], object], depth: int, packed_before: int
    ) -> _Files:
        file: io.BufferedReader = io.BufferedReader(
            _Metered(raw, count, functools.partial(self._on_damage, name)), _BLOCK
        )
        head = file.peek()[:512]
        if magic := next(filter(head.startswith, _DECOMPRESSORS), None):
            yield from self._inside(name, _DECOMPRESSORS[magic](file), depth, packed_before)
        elif head[257:262] == b"ustar":
            with tarfile.open(fileobj=file, mode="r|") as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    before = max(packed_before, self._packed - _BLOCK)
                    yield from self._inside(
                        f"{name}/{member.name}", archive.extractfile(member), depth, before
                    )
        else:
            yield name, file

    def files_in(self, path: str) -> _Files:
        """Each plain file in `path`, with its name. `-` is standard input."""
        with open(0, "rb", closefd=False) if path == "-" else open(path, "rb") as file:
            if not (file.seekable() and file.peek().startswith(b"PK\3\4")):
                yield from self._files(path, file, self._count_packed, 0, self._packed)
                return
            with zipfile.ZipFile(file) as archive:
                for member in (each for each in archive.infolist() if not each.is_dir()):
                    name, before = f"{path}/{member.filename}", self._packed
                    self._count_packed(min(member.compress_size, file.seek(0, io.SEEK_END)))
                    try:
                        yield from self._inside(name, archive.open(member), 0, before)
                    except (*DAMAGE, RuntimeError) as error:  # that is a password, or an unknown compression
                        self._on_damage(name, error)
