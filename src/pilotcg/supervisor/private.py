"""A manager for one payload, when `run` has none to call."""

from __future__ import annotations

import os

from pilotcg import boot
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.supervisor.request import Request
from pilotcg.wire import client, protocol, statedir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.messages import PrivateAnswer, PrivateOrders


def ask_helper(request: Request, *, start: bool) -> PrivateAnswer:
    """Policy files and managers need libraries that a supervisor must not carry, so a helper does this."""
    orders: PrivateOrders
    orders = {"start": start, "config": request.config, "memory": request.memory, "pilot_pid": os.getpid()}
    command = [*boot.command_for("pilotcg.startup.private"), protocol.encode(orders).decode()]
    answer, helpers_end = os.pipe()
    to_pipe = [(os.POSIX_SPAWN_DUP2, helpers_end, 1)]
    helper = os.posix_spawn(command[0], command, os.environ, file_actions=to_pipe)
    os.close(helpers_end)
    with open(answer, "rb") as file:
        line = file.read()
    os.waitpid(helper, 0)
    try:
        reply: PrivateAnswer = protocol.decode(line)
    except Invalid:
        return {"error": "pilotcg's helper failed. Check that its installation is whole"}
    return reply


def stop(state_dir: str) -> None:
    """Return when nothing of the manager is left."""
    info = statedir.read_info(client.locate(state_dir))
    try:
        client.ask(state_dir, {"op": "stop"})
    except PilotcgError:
        pass
    statedir.await_exit(info)
