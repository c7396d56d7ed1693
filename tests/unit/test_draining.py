"""Extra payloads near a glidein's retirement."""

import pytest
from support import MIB

from pilotcg.decide import scheduler
from pilotcg.decide.budget import Budget
from pilotcg.decide.kinds import Habits
from pilotcg.decide.snapshot import Ask, Snapshot, Use
from pilotcg.manager.core import measuring
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.policy.prior import Prior

HOUR = 3600
HOURS = {"short": 1, "long": 5.5}
PRIOR = Prior(
    1,
    1,
    None,
    {kind: Habits.of_one(h * HOUR, h * HOUR, [(0, MIB)], MIB).as_text() for kind, h in HOURS.items()},
)


def obstacle(kind, running, at, retires_at=14 * HOUR, busy=1.0, has_cpu_classes=True):
    """In a pilot of four cores and a day, whose guaranteed payloads have just started."""
    ours = scheduler.Scheduler(Policy(overbook_cpus=AUTO, prior=PRIOR))
    for id, its_kind in enumerate(running):
        ours.book(str(id), Ask(MIB, 1, its_kind), is_extra=False)
    uses, pool = dict.fromkeys(ours.asks, Use(600, MIB, 0, busy)), Budget(999 * MIB, 0, 900 * MIB, 900 * MIB)
    pilot = Snapshot(pool, 4, 0, at * HOUR, 24 * HOUR, lambda: uses, has_cpu_classes, retires_at=retires_at)
    return ours.obstacle(Ask(MIB, 1, kind), pilot)


@pytest.mark.parametrize(
    ("kind", "running", "at", "retires_at", "expected"),
    [
        ("long", "short", 13.9, 14 * HOUR, None),
        ("long", "short", 11.9, 12 * HOUR, None),
        ("long", "short", 15.9, 16 * HOUR, scheduler.TOO_LATE),
        ("long", "short", 12, 16 * HOUR, None),
        ("long", "short", 15.9, None, None),
        ("short", "short", 15.9, 16 * HOUR, None),
        ("?/1/1/", "short", 15.9, 16 * HOUR, scheduler.TOO_LATE),
    ],
)
def test_no_extra_payload_holds_a_retired_glidein_for_itself(kind, running, at, retires_at, expected):
    assert obstacle(kind, [running] * 4, at, retires_at, busy=0.1) == expected


def test_short_payloads_get_the_cores_that_a_long_one_will_leave_idle():
    one_long = ["long", "short", "short", "short"]
    assert obstacle("short", one_long, 13.9) is None
    assert {
        obstacle("short", one_long, 10),
        obstacle("long", one_long, 13.9),
        obstacle("short", ["long"] * 4, 13.9),
        obstacle("short", one_long, 13.9, has_cpu_classes=False),
    } == {scheduler.NONE_IDLE}


@pytest.mark.parametrize(("seconds", "expected"), [(600, 600), (2000, None), (-5, None)])
def test_the_startd_says_when_the_pilot_retires(model, seconds, expected):
    start = model.status["totals"]["started_at"]
    model.ask("watch", is_startd_cron=True, ends_at=start + 1000, retires_at=start + seconds)
    assert measuring.snapshot(model.state).retires_at == expected
