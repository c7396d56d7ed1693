"""Keeps users' text from acting on a terminal or a log."""

from __future__ import annotations

import os


def printable(text: str, keep: str = "") -> str:
    """`text` with control characters spelled out, as in `\\n` and `\\x1b`, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def write_stderr(text: str) -> None:
    """A closed or full standard error must never change how a payload ends."""
    data = text.encode(errors="backslashreplace")
    try:
        while data:
            data = data[os.write(2, data) :]
    except OSError:
        pass


def tell(*lines: str) -> None:
    write_stderr("".join(f"pilotcg: {printable(line)}\n" for line in lines))


def label(text: str | None) -> str | None:
    """A job's or a slot's name in the batch system. One that could not be quoted back is dropped."""
    is_plain = text and text.isascii() and text.isprintable() and not set(text) & set(' ,"\\')
    return text if is_plain and len(text or "") <= 200 else None
