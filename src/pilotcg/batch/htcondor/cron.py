"""The startd cron job: `cron STATE_DIR` publishes the manager's status whenever it changes."""

from __future__ import annotations

import os
import sys
import time

from pilotcg.batch.htcondor.startd_ads import Publisher
from pilotcg.errors import PilotcgError
from pilotcg.linux.signals import ignore_notices
from pilotcg.wire import client, statedir

_QUIET_SECONDS = 2.0
_FIGURES_SECONDS = 15.0
_SHORTEST_GAP_SECONDS = 0.2


def _publish_until_change(state_dir: str, publisher: Publisher, *, with_figures: bool) -> None:
    status = watch = None
    try:
        watch = client.Connection(os.path.join(client.locate(state_dir), statedir.SOCKET), _QUIET_SECONDS)
        watch.send({"op": "watch"})  # first, so that no change falls between the two
    except OSError:
        pass
    try:
        status = client.ask(state_dir, {"op": "status"}, patience=15)["status"]
    except PilotcgError:
        pass
    sys.stdout.buffer.write(publisher.changes(status, with_figures=with_figures).encode())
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
    publisher, startd, figures_due = Publisher(), os.getppid(), 0.0
    try:
        while os.getppid() == startd:
            if with_figures := time.monotonic() >= figures_due:
                figures_due = time.monotonic() + _FIGURES_SECONDS
            _publish_until_change(sys.argv[1], publisher, with_figures=with_figures)
    except (BrokenPipeError, KeyboardInterrupt):
        pass
    return 0
