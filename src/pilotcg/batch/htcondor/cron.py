"""The startd's `cron STATE_DIR [ENDS_AT RETIRES_AT] [fixed-slots]` publishes the manager's status as it changes."""

from __future__ import annotations

import os
import select
import sys
import time
from typing import Any

from pilotcg.batch.htcondor.observed import ObservedJobs
from pilotcg.batch.htcondor.pushes import Pushes
from pilotcg.batch.htcondor.startd_ads import PUSH_FREE_SLOTS, Publisher
from pilotcg.errors import PilotcgError
from pilotcg.linux.signals import ignore_notices
from pilotcg.wire import client, statedir
from pilotcg.wire.documents import Status
from pilotcg.wire.messages import Watch

FIXED_SLOTS = "fixed-slots"  # the startd has no partitionable slot to overbook
_QUIET_SECONDS = 2.0
_FIGURES_SECONDS = _PATIENCE_SECONDS = 15.0
_SHORTEST_GAP_SECONDS = 0.2


class _Cron:
    def __init__(self, state_dir: str, *arguments: str) -> None:
        self._state_dir, self._startd = state_dir, os.getppid()
        ends_at, retires_at, *_ = (int(word) if word.isdecimal() else 0 for word in (*arguments, "", ""))
        self._watch: Watch = {
            "op": "watch",
            "is_startd_cron": True,
            "has_fixed_slots": FIXED_SLOTS in arguments,
            "ends_at": ends_at,
            "retires_at": retires_at,
        }
        self._publisher, self._pushes, self._observed = Publisher(), Pushes(), ObservedJobs(state_dir)
        self._manager: client.Connection | None = None
        self._is_outdated = False

    def run(self) -> None:
        figures_due = 0.0
        while os.getppid() == self._startd:
            if with_figures := time.monotonic() >= figures_due:
                figures_due = time.monotonic() + _FIGURES_SECONDS
            self._publish_until_change(with_figures=with_figures)

    def _ask(self, tries: int = 2) -> Status | None:
        """The connection is kept, since making another would wait for the state directory if that hangs."""
        try:
            if self._manager is None:
                client.ask(self._state_dir, {"op": "status"}, _PATIENCE_SECONDS)  # waits through a restart
                self._manager = client.Connection(f"{client.locate(self._state_dir)}/{statedir.SOCKET}")
            self._manager.socket.settimeout(_PATIENCE_SECONDS)
            # The watch comes before the status, so that no change falls between the two.
            self._manager.send(self._watch)
            self._manager.send({"op": "status"})
            heard: list[Any] = []
            while not any("status" in message for message in heard):
                heard += self._manager.receive()
        except (OSError, PilotcgError):
            had_one, self._manager = self._manager is not None, None
            return self._ask(tries - 1) if had_one and tries else None
        self._is_outdated = "event" in heard[-1]
        status: Status = next(message["status"] for message in heard if "status" in message)
        return status

    def _publish_until_change(self, *, with_figures: bool) -> None:
        ended, status = self._observed.read_ended(), self._ask()
        if status and status["observing"]:
            self._observed.follow(status, ended)
        must_push = self._pushes.is_due(status, time.monotonic())
        ads = self._publisher.changes(status, with_figures=with_figures)
        sys.stdout.buffer.write((ads + PUSH_FREE_SLOTS if must_push else ads).encode())
        sys.stdout.flush()
        time.sleep(_SHORTEST_GAP_SECONDS if status else _QUIET_SECONDS)
        if self._manager and not self._is_outdated:
            select.select([self._manager.socket.fileno()], [], [], _QUIET_SECONDS)


def main() -> int:
    ignore_notices()
    try:
        _Cron(*sys.argv[1:]).run()
    except (BrokenPipeError, KeyboardInterrupt):
        pass
    return 0
