"""Gives a state directory its one manager."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Literal

from pilotcg.errors import PilotcgError
from pilotcg.linux import files, proc
from pilotcg.linux.slot import locked
from pilotcg.startup import modes
from pilotcg.wire import client, statedir
from pilotcg.wire.documents import Mode
from pilotcg.wire.messages import Start

_OTHER_START_PATIENCE = 180.0


@contextlib.contextmanager
def state_directory(named: str | None) -> Iterator[str]:
    """A writable state directory. If it was created here, and the start fails before writing to it, it is removed again."""
    try:
        path = files.absolute(named or tempfile.mkdtemp(prefix="pilotcg-"))
        os.makedirs(path, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise PilotcgError(
            f"cannot use {named or 'a temporary directory'}: {error.strerror}. Give --state-dir a writable directory"
        ) from None
    try:
        yield path
    except PilotcgError:
        if named is None and not os.listdir(path):
            os.rmdir(path)
        raise


def starter() -> int:
    """The nearest process above this one that is neither a subshell nor passes on the same output, as `timeout` does."""
    pid, output = os.getppid(), proc.link("/proc/self/fd/1")
    while (found := proc.stat(pid)) and found.parent > 1:
        if not (
            found.only_forked or (output.startswith("pipe:") and proc.link(f"/proc/{pid}/fd/1") == output)
        ):
            break
        pid = found.parent
    return pid


def start_or_find(
    request: Start, mode: Mode | Literal["auto"], cgroup: str | None, *, log_to_stderr: bool
) -> tuple[bool, list[str]]:
    """Whether a manager was started, and what an operator should hear about it."""
    state_dir = request["state_dir"]
    with locked(state_dir, _OTHER_START_PATIENCE):
        info = statedir.read_info(client.locate(state_dir))
        if not (statedir.is_tended(info) or (info and client.answers(client.locate(state_dir)))):
            return True, modes.start(request, mode, cgroup, log_to_stderr=log_to_stderr)[1]
    if mode not in ("auto", info["mode"]):
        raise PilotcgError(f"a manager in {info['mode']} mode already runs in {state_dir}. Stop it first")
    return False, [f"a manager already runs in {state_dir}, and keeps the settings that it started with"]
