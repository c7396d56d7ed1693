"""Observing under a startd: the wrapper names itself to the manager, and then becomes the job.

A supervisor that stayed would count as the job's memory. `batch.htcondor.observed` reports the end in its place.
"""

from __future__ import annotations

import os

from pilotcg.base.text import tell
from pilotcg.batch.base import Job
from pilotcg.errors import PilotcgError
from pilotcg.supervisor import child
from pilotcg.supervisor.request import Request
from pilotcg.wire import client

_PATIENCE_SECONDS = 5.0


def become(request: Request, job: Job) -> int:
    """Returns only if the job cannot be executed."""
    signals = child.Dispositions()
    if request.state_dir and request.memory and not job.joins:
        try:
            client.ask(request.state_dir, request.launch(job, os.getpid()), _PATIENCE_SECONDS)
        except PilotcgError:
            pass  # it runs all the same, unobserved
    signals.restore()
    try:
        child.execute([*filter(None, [request.wrapper]), *request.command], request.environment)
    except child.CannotRun as error:
        tell(str(error))
        return error.exit_code
