"""One structured line in the system's log for each thing that root does for a pilot."""

from __future__ import annotations

import json
import os
import socket
import time

_DAEMON_INFO = 3 * 8 + 6
_BURST, _LINES_PER_SECOND = 60, 2
_LONGEST_VALUE = 400


def format_line(event: str, fields: dict[str, object]) -> str:
    """`event=kill payload="reco"`. Text is a JSON string, so that it cannot pose as a field or a line."""
    pairs = (
        f"{name}={json.dumps(value[:_LONGEST_VALUE] if isinstance(value, str) else value)}"
        for name, value in fields.items()
        if value is not None
    )
    return " ".join([f"event={event}", *pairs])


def is_there() -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        return log.connect_ex("/dev/log") == 0


def send(line: str) -> bool:
    """False if the log is busy, so that the line could be sent again. It never waits."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
            log.sendto(
                f"<{_DAEMON_INFO}>pilotcg[{os.getpid()}]: {line}".encode(), socket.MSG_DONTWAIT, "/dev/log"
            )
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


class SystemLog:
    """Lines beyond its rate are dropped, and counted in the next one. It never waits."""

    def __init__(self) -> None:
        self._allowance, self._counted_at, self._dropped = float(_BURST), time.monotonic(), 0

    def write(self, event: str, **fields: object) -> str | None:
        """The line, unless it was dropped."""
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._counted_at) * _LINES_PER_SECOND)
        self._counted_at = now
        if self._allowance < 1:
            self._dropped += 1
            return None
        line = format_line(event, {**fields, "dropped": self._dropped or None})
        self._allowance, self._dropped = self._allowance - 1, 0
        send(line)
        return line
