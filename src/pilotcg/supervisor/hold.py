"""Has the startd take an ended job off its slot, as it would have without pilotcg.

It can do that only while the job's process, which is this one, still runs. The starter passes chirped attributes on only
with an update, which a hold does not send. A suspension does, so the startd first suspends the job for a moment.
"""

from __future__ import annotations

from pilotcg.batch.base import Job
from pilotcg.errors import PilotcgError
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire import messages as m
    from pilotcg.wire.documents import Report

_UPDATE_SECONDS, _HOLD_SECONDS = 30.0, 60.0
_WHERE_THE_LOGS_ARE = " Its salvaged logs are in its attribute ChirpPilotcgSalvage."


def have_taken_off(job: Job, report: Report, subcode: int, tails: str, link: Link, relay: Relay) -> None:
    """Returns when the startd has signalled this process, or will not."""
    if tails:
        job.note_salvage(tails)
    reason = f"pilotcg: {report['outcome']}: {report['message']}{_WHERE_THE_LOGS_ARE if tails else ''}"
    hold: m.HoldJob = {
        "op": "hold",
        "job_id": job.id,
        "slot": job.slot,
        "reason": reason,
        "subcode": subcode,
        "is_due": False,
    }
    continued, signals = relay.times_continued, relay.signals_received

    def is_signalled() -> bool:
        return relay.signals_received > signals

    try:
        link.call(lambda: hold)
        link.greeting = hold
        link.wait(lambda: relay.times_continued > continued or is_signalled(), _UPDATE_SECONDS)
        if not job.can_be_taken_off(subcode):
            return
        hold["is_due"] = True
        link.call(lambda: hold)
        if link.wait(is_signalled, _HOLD_SECONDS):
            job.note_taken_off()
    except (PilotcgError, OSError):
        pass  # no startd listens, so the job ends as it is
