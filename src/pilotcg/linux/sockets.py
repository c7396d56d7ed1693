"""Unix socket addresses."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LONGEST_ADDRESS = 107


def reach(bind_or_connect: Callable[[str], None], path: str) -> None:
    """Use `path` as an address even if it is too long for one, as paths in job sandboxes often are."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        bind_or_connect(path)
        return
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        bind_or_connect(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
    finally:
        os.close(directory)
