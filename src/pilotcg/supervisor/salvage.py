"""Saves a payload's logs. This runs in a side task, since any file operation may hang."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator

from pilotcg.base.text import printable
from pilotcg.base.units import KIB, MIB, format_size
from pilotcg.errors import explain
from pilotcg.linux import files
from pilotcg.linux.mounts import is_within
from pilotcg.wire import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Result(TypedDict, total=False):
        saved: str
        note: str | None
        tail: str


SECONDS = 15.0
MOST_FILES = 100
COPY_BYTES = 256 * MIB  # in all; of a file that does not fit, the end is kept
TAIL_BYTES = 16 * KIB  # of each file
ALL_TAILS_BYTES = 128 * KIB
_MOST_PATH_BYTES = 16 * KIB  # so that the list fits in a request


def _expand(directory: str, parts: list[str]) -> Iterator[str]:
    """One level at a time, because glob's own ** follows links, perhaps into the whole of /cvmfs."""
    first, *rest = parts
    if first == "**":
        rest = rest or ["*"]
    for path in sorted(glob.glob(os.path.join(glob.escape(directory), first.replace("**", "*")))):
        if os.path.islink(path):
            continue
        if not rest and os.path.isfile(path):
            yield path
        elif rest and os.path.isdir(path):
            yield from _expand(path, parts if first == "**" else rest)
    if first == "**":
        yield from _expand(directory, rest)


def _matches(pattern: str, target: str | None, within: str | None) -> Iterator[tuple[str, str]]:
    """Each file, with its path below the pattern's fixed part. No link below that part is followed."""
    inside_target = os.path.join(os.path.realpath(target), "") if target else "\0"
    base = os.path.dirname(pattern)
    while glob.has_magic(base):
        base = os.path.dirname(base)
    if not _is_allowed(base, within):
        return
    target_is_above = os.path.realpath(base).startswith(inside_target)
    for path in _expand(base, pattern[len(base) :].lstrip("/").split("/")):
        is_a_copy = not target_is_above and os.path.realpath(path).startswith(inside_target)
        if _is_allowed(path, within) and not is_a_copy:
            yield path, os.path.relpath(path, base or ".")


def _is_allowed(path: str, within: str | None) -> bool:
    return within is None or is_within(os.path.realpath(path), within)


def _open_regular(path: str, within: str | None) -> tuple[int, int]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    status = os.fstat(fd)
    # Checked again on the descriptor, in case a survivor has swapped a directory for a link meanwhile.
    if not (stat.S_ISREG(status.st_mode) and _is_allowed(f"/proc/self/fd/{fd}", within)):
        os.close(fd)
        raise OSError(f"{path} is not a regular file")
    return fd, status.st_size


def _create(directory: str, relative: str, mode: int) -> tuple[int, str]:
    """A new file, never one that is there already, and never through a link."""
    target = os.path.join(directory, relative)
    for parent in _parents(relative):
        if os.path.islink(os.path.join(directory, parent)):
            raise OSError(f"{os.path.join(directory, parent)} is a link")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    attempt = 0
    while True:
        path = f"{target}.{attempt}" if attempt else target
        try:
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), path
        except FileExistsError:
            attempt += 1


def _parents(relative: str) -> list[str]:
    parent = os.path.dirname(relative)
    return [parent, *_parents(parent)] if parent else []


def _copy(source: int, start: int, size: int, directory: str, relative: str) -> str:
    fd, path = _create(directory, relative, stat.S_IMODE(os.fstat(source).st_mode) & 0o666 | 0o600)
    with open(fd, "wb") as target:
        for offset in range(start, size, MIB):
            target.write(os.pread(source, min(MIB, size - offset), offset))
    return path


def _save(
    path: str, relative: str, directory: str | None, within: str | None, allowance: int
) -> tuple[Result, int]:
    source, size = _open_regular(path, within)
    try:
        kept = min(size, allowance if directory else min(allowance, TAIL_BYTES))
        part = f"the last {format_size(kept)} of {path}" if kept < size else path
        if directory:
            copy = _copy(source, size - kept, size, directory, relative)
            return {"saved": copy, "note": f"only {part} was salvaged" if kept < size else None}, kept
        tail = os.pread(source, kept, size - kept).decode(errors="replace").replace("\r\n", "\n")
        return {
            "saved": path,
            "note": f"{part}:" if size else f"{path} is empty",
            "tail": printable(tail, keep="\n\t"),
        }, kept
    finally:
        os.close(source)


def salvage(patterns: list[str], directory: str | None, within: str | None, results: int) -> None:
    """Write one line to `results` for each file as it is done, so that a later hang loses nothing."""
    files.close_all_but({results})
    with open(results, "wb", buffering=0, closefd=False) as output:

        def note(text: str) -> None:
            output.write(protocol.encode({"note": text}))

        if directory:
            try:
                os.makedirs(directory, exist_ok=True)
            except OSError as error:
                note(f"cannot salvage into {explain(error)}")
                directory = None
        result: Result
        allowance, path_bytes = COPY_BYTES if directory else ALL_TAILS_BYTES, 0

        def each_file() -> Iterator[tuple[str, str]]:
            seen = set()
            for pattern in patterns:
                is_found = False
                for path, relative in _matches(pattern, directory, within):
                    is_found = True
                    if (real := os.path.realpath(path)) not in seen:
                        seen.add(real)
                        yield path, relative
                if not is_found:
                    where = " in the job's sandbox" if within else ""
                    hint = ". For several globs, repeat --salvage" if "," in pattern else ""
                    note(f"salvage found no file that matches {pattern[:200]}{where}{hint}")

        for count, (path, relative) in enumerate(each_file()):
            path_bytes += len(protocol.encode({"": os.path.join(directory or path, relative)}))
            if count >= MOST_FILES or allowance <= 0 or path_bytes > _MOST_PATH_BYTES:
                note(f"salvage reached its bounds before {path}")
                return
            try:
                result, spent = _save(path, relative, directory, within, allowance)
            except OSError as error:
                result, spent = {"note": f"cannot salvage {path}: {explain(error)}"}, 0
            output.write(protocol.encode(result))
            allowance -= spent
