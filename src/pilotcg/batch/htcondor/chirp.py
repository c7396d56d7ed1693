"""Sets attributes in the job's ad, through the starter's chirp endpoint."""

from __future__ import annotations

import _socket
import _thread
import os
import time

from pilotcg.batch.htcondor.ads import literal

_LONGEST_VALUE_BYTES = 990  # the starter drops a longer delayed value
_BACKGROUND_SECONDS = 30.0


def _argument(value: object) -> bytes:
    while len(literal(value).encode()) > _LONGEST_VALUE_BYTES:
        value = str(value)[: len(str(value)) * 3 // 4]
    return literal(value).replace("\\", "\\\\").replace(" ", "\\ ").encode()


def split_value(text: str) -> list[str]:
    """Pieces that are each short enough for one attribute."""
    parts, size = [""], 0
    for character in text:
        if (size := size + (more := len(literal(character).encode()) - 2)) > _LONGEST_VALUE_BYTES - 2:
            parts, size = [*parts, ""], more
        parts[-1] += character
    return parts


class Chirp:
    def __init__(self, config_path: str, *, at_once: bool) -> None:
        """Reads the endpoint now, before the payload could edit the file."""
        try:
            with open(os.open(config_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                self._endpoint = os.fsdecode(file.read(1024) or b"").split()
        except OSError:
            self._endpoint = []
        self._commands = [b"set_job_attr_delayed", *([b"set_job_attr"] if at_once else [])]
        self._latest: dict[str, object] = {}
        self._in_turn = _thread.allocate_lock()

    def publish_in_background(self, attributes: dict[str, object]) -> None:
        def work() -> None:
            with self._in_turn:
                self.publish(dict(self._latest), _BACKGROUND_SECONDS)

        self._latest.update(attributes)
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:
            pass  # no thread to spare; the last word, at the job's end, needs none

    def publish(self, attributes: dict[str, object], seconds: float) -> bool:
        """Whether the starter took every attribute within `seconds`."""
        self._latest.update(attributes)
        if len(self._endpoint) != 3:
            return False
        host, port, cookie = self._endpoint
        lines = [b"cookie " + cookie.encode(errors="replace")] + [
            b"%s %s %s" % (command, name.encode(), _argument(value))
            for command in self._commands
            for name, value in attributes.items()
        ]
        try:
            return self._exchange(host, int(port), lines, time.monotonic() + seconds) == [b"0"] * len(lines)
        except (OSError, ValueError, OverflowError):
            return False

    @staticmethod
    def _exchange(host: str, port: int, lines: list[bytes], deadline: float) -> list[bytes]:
        family = _socket.AF_INET6 if ":" in host else _socket.AF_INET
        _socket.inet_pton(family, host)  # an address, never a name: a look-up has no time limit
        connection = _socket.socket(family, _socket.SOCK_STREAM)
        try:
            connection.settimeout(deadline - time.monotonic())
            # A job can name the file, but this fails for another machine's address.
            connection.bind((host, 0))
            connection.connect((host, port))
            connection.sendall(b"\n".join(lines) + b"\n", _socket.MSG_NOSIGNAL)
            replies = b""
            while replies.count(b"\n") < len(lines):
                connection.settimeout(deadline - time.monotonic())
                if not (chunk := connection.recv(4096)):
                    break
                replies += chunk
            return replies.split()
        finally:
            connection.close()
