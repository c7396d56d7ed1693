"""Opens compressed files and archives, within a limit on what they unpack to."""

from __future__ import annotations

import bz2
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
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile)
_DEEPEST = 4  # such as a .gz in a .tar.gz
_BLOCK = 256 * 1024
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


class TooLarge(Invalid):
    pass


class _Metered(io.RawIOBase):
    """Reads whole blocks, even from a pipe, so that a look ahead sees enough to tell what a file is."""

    def __init__(self, file: IO[bytes], count: Callable[[int], object]) -> None:
        self._file, self._count = file, count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        self._count(len(data))
        buffer[: len(data)] = data
        return len(data)


class _Unpacker:
    def __init__(self, on_read: Callable[[int], object]) -> None:
        self._on_read, self._packed, self._unpacked = on_read, 0, [0] * _DEEPEST

    def count_packed(self, size: int) -> None:
        self._packed += size
        self._on_read(size)

    def inside(self, name: str, file: Any, depth: int) -> Iterator[tuple[str, io.BufferedReader]]:
        def count(size: int) -> None:
            self._unpacked[depth] += size
            if self._unpacked[depth] > ALWAYS_ALLOWED + MOST_GROWTH * self._packed:
                raise TooLarge(
                    f"{name} unpacks to more than {MOST_GROWTH} times its size plus {ALWAYS_ALLOWED // MIB} MiB, "
                    "which is the limit. If it really is that large, unpack it first"
                )

        if depth == _DEEPEST:
            raise TooLarge(f"{name} is packed more than {_DEEPEST} times over. Unpack it first")
        return self.files_in(name, _Metered(file, count), depth + 1)

    def files_in(self, name: str, raw: _Metered, depth: int) -> Iterator[tuple[str, io.BufferedReader]]:
        file: io.BufferedReader = io.BufferedReader(raw, _BLOCK)
        head = file.peek()[:512]
        if decompress := next(
            (each for magic, each in _DECOMPRESSORS.items() if head.startswith(magic)), None
        ):
            yield from self.inside(name, decompress(file), depth)
        elif head[257:262] == b"ustar":
            with tarfile.open(fileobj=file, mode="r|") as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    yield from self.inside(f"{name}/{member.name}", archive.extractfile(member), depth)
        else:
            yield name, file


def files_in(path: str, on_read: Callable[[int], object]) -> Iterator[tuple[str, io.BufferedReader]]:
    """Each plain file in `path`, with its name. `-` is standard input. `on_read` hears of the bytes read."""
    unpacker = _Unpacker(on_read)
    with open(0, "rb", closefd=False) if path == "-" else open(path, "rb") as file:
        if not (file.seekable() and file.peek().startswith(b"PK\3\4")):
            yield from unpacker.files_in(path, _Metered(file, unpacker.count_packed), 0)
            return
        with zipfile.ZipFile(file) as archive:
            for member in (each for each in archive.infolist() if not each.is_dir()):
                try:
                    packed = archive.open(member)
                except RuntimeError as error:  # it has a password, or an unknown compression
                    raise zipfile.BadZipFile(str(error)) from None
                unpacker.count_packed(min(member.compress_size, file.seek(0, io.SEEK_END)))
                yield from unpacker.inside(f"{path}/{member.filename}", packed, 0)
