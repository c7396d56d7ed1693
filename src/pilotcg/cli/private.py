"""The helper behind a `run` that has no manager: `private ORDERS` prints one JSON answer."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile

from pilotcg import grant, policy_file, protocol
from pilotcg.cli import modes
from pilotcg.config import Policy
from pilotcg.errors import PilotcgError, explain
from pilotcg.plan import Wish
from pilotcg.protocol import Message


def _start(wish: Wish) -> str:
    home = None
    try:
        home, _ = modes.start(wish, "auto")
        return home
    finally:
        if home != wish.state_dir:
            for name in os.listdir(wish.state_dir):
                os.unlink(os.path.join(wish.state_dir, name))
            os.rmdir(wish.state_dir)


def main() -> int:
    orders = protocol.decode(sys.argv[1].encode())
    answer: Message = {}
    with contextlib.suppress(KeyboardInterrupt):
        try:
            settings = policy_file.load(orders["config"])
            answer["on_failure"] = Policy.of(settings).on_failure
            if orders["start"]:
                state_dir = tempfile.mkdtemp(prefix="pilotcg-")
                wish = Wish(settings, state_dir, None, grant.cpus(), orders["pilot_pid"], orders["memory"])
                answer["state_dir"] = _start(wish)
        except (PilotcgError, OSError) as error:
            answer.update(protocol.failure(PilotcgError(explain(error))))
        sys.stdout.buffer.write(protocol.encode(answer))
    return 0
