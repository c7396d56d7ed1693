"""Extra payloads near a glidein's retirement.

From then on it takes no more jobs, and holds all of its cores until its last one ends. So a long payload that starts
late keeps them idle for hours, and a short one that starts just in time gets them for nothing.
"""

from __future__ import annotations

from pilotcg.decide import tuning
from pilotcg.decide.outlook import Newcomer, Outlook
from pilotcg.decide.snapshot import Snapshot


def is_prolonged_by(newcomer: Newcomer, speed: float, outlook: Outlook, pilot: Snapshot) -> bool:
    """Whether it would outlast all the others, and reach far into the drain."""
    if pilot.retires_at is None:
        return False
    drain = pilot.life - pilot.retires_at
    # The operator has chosen the drain to suit the pool's long jobs.
    seconds = newcomer.seconds if newcomer.course else max(newcomer.seconds, tuning.UNKNOWN_OF_DRAIN * drain)
    seconds /= max(speed, tuning.DRAINING_SPEED)
    return pilot.age + seconds > pilot.retires_at + tuning.DRAIN * drain and seconds > outlook.longest_to_go


def has_room_for(newcomer: Newcomer, count: int, outlook: Outlook, pilot: Snapshot) -> bool:
    """Whether payloads that find no idle core now can finish on those that the drain will leave idle."""
    if pilot.retires_at is None or pilot.age < pilot.retires_at - tuning.BEFORE_RETIREMENT * pilot.life:
        return False
    wanted, longest = count * newcomer.busy, outlook.longest_to_go
    return (
        pilot.has_cpu_classes
        and newcomer.course is not None
        and newcomer.seconds < longest
        and outlook.load.busy + wanted <= tuning.MOST_WANTED * pilot.cpus
        and outlook.cpu_seconds_to_go + wanted * newcomer.seconds
        <= tuning.DRAIN_FILLED * pilot.cpus * longest
    )
