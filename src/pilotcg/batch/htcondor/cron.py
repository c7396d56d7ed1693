"""The startd cron job: `cron STATE_DIR [fixed-slots]` publishes the manager's status whenever it changes."""

from __future__ import annotations

import os
import sys
import time

from pilotcg.batch.htcondor.pushes import Pushes
from pilotcg.batch.htcondor.startd_ads import PUSH_FREE_SLOTS, Publisher
from pilotcg.errors import PilotcgError
from pilotcg.linux.signals import ignore_notices
from pilotcg.wire import client, statedir

FIXED_SLOTS = "fixed-slots"  # the startd has no partitionable slot to overbook
_QUIET_SECONDS = 2.0
_FIGURES_SECONDS = 15.0
_SHORTEST_GAP_SECONDS = 0.2


class _Cron:
    def __init__(self, state_dir: str, *, has_fixed_slots: bool) -> None:
        self._state_dir, self._startd = state_dir, os.getppid()
        self._has_fixed_slots = has_fixed_slots
        self._publisher, self._pushes = Publisher(), Pushes()

    def run(self) -> None:
        figures_due = 0.0
        while os.getppid() == self._startd:
            if with_figures := time.monotonic() >= figures_due:
                figures_due = time.monotonic() + _FIGURES_SECONDS
            self._publish_until_change(with_figures=with_figures)

    def _publish_until_change(self, *, with_figures: bool) -> None:
        status = watch = None
        try:
            watch = client.Connection(
                os.path.join(client.locate(self._state_dir), statedir.SOCKET), _QUIET_SECONDS
            )
            # Before the status, so that no change falls between the two.
            watch.send({"op": "watch", "is_startd_cron": True, "has_fixed_slots": self._has_fixed_slots})
        except OSError:
            pass
        try:
            status = client.ask(self._state_dir, {"op": "status"}, patience=15)["status"]
        except PilotcgError:
            pass
        must_push = self._pushes.is_due(status, time.monotonic())
        ads = self._publisher.changes(status, with_figures=with_figures)
        sys.stdout.buffer.write((ads + PUSH_FREE_SLOTS * must_push).encode())
        sys.stdout.flush()
        time.sleep(_SHORTEST_GAP_SECONDS if status else _QUIET_SECONDS)
        if watch:
            try:
                watch.receive()
            except OSError:
                pass
            watch.close()


def main() -> int:
    ignore_notices()
    try:
        _Cron(sys.argv[1], has_fixed_slots=FIXED_SLOTS in sys.argv[2:]).run()
    except (BrokenPipeError, KeyboardInterrupt):
        pass
    return 0
