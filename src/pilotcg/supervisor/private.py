"""A manager for one payload, when `run` has none to call."""

from __future__ import annotations

import os

from pilotcg import boot, client, protocol, statedir
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.protocol import Message
from pilotcg.supervisor.request import Request


def ask_helper(request: Request, *, start: bool) -> Message:
    """Policy files and managers need libraries that a supervisor must not carry, so a helper does this."""
    orders = {"start": start, "config": request.config, "memory": request.memory, "pilot_pid": os.getpid()}
    command = [*boot.command_for("pilotcg.cli.private"), protocol.encode(orders).decode()]
    answer, helpers_end = os.pipe()
    to_pipe = [(os.POSIX_SPAWN_DUP2, helpers_end, 1)]
    helper = os.posix_spawn(command[0], command, os.environ, file_actions=to_pipe)
    os.close(helpers_end)
    with open(answer, "rb") as file:
        line = file.read()
    os.waitpid(helper, 0)
    try:
        return protocol.decode(line)
    except Invalid:
        return protocol.failure(PilotcgError("pilotcg's helper failed. Check that its installation is whole"))


def stop(state_dir: str) -> None:
    """Return when nothing of the manager is left."""
    card = statedir.read_card(client.locate(state_dir))
    try:
        client.ask(state_dir, {"op": "stop"})
    except PilotcgError:
        pass
    statedir.await_keepers(card)
