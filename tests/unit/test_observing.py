"""What an observing manager notes, on the test's clock."""

import pytest
from support import MIB
from support.model import Model

from pilotcg.manager.core import events


def observer(**settings):
    return Model(settings={"observe": "true", "pool.overbook": "2", **settings})


def test_only_the_payload_past_its_request_is_noted_even_if_it_shrinks_again():
    model = observer()
    over, at_it = model.launch(100).use(101), model.launch(100).use(100)
    model.pass_time(1)
    assert (over.payload.facts.would_have, at_it.payload.facts.would_have) == ("memory_limit", None)
    assert (over.use(10).end()["would_have"], at_it.end()["would_have"]) == ("memory_limit", None)
    assert "enforcement would have ended it as memory_limit" in [
        text for _, text in model.disk.entries[0]["timeline"]
    ]


def test_a_last_growth_between_two_looks_is_noted():
    model = observer()
    job = model.launch(100).use(150)
    job.finish(0)
    model.pass_time(1)
    assert job.report["would_have"] == "memory_limit"


def test_a_shortage_names_the_victim_and_spares_it():
    model = observer()
    kept, victim = model.launch(600, priority=1), model.launch(600)
    kept.use(model.limit - 400), victim.use(402)
    model.pass_time(1)
    assert [job.end()["would_have"] for job in (victim, kept)] == ["evicted", None]
    assert [report["outcome"] for report in model.journal()] == ["exited", "exited"]


@pytest.mark.parametrize("is_stopping", [False, True])
def test_its_status_shows_no_overbooking(is_stopping):
    model = observer()
    jobs = [model.launch(800) for _ in range(3)]
    status = model.status
    assert status["pool"]["unbooked"] == -1400 * MIB and status["pool"]["admitting"]
    assert [payload["ends_claim"] for payload in status["payloads"]] == [False] * 3
    assert jobs[2].end()["would_have"] == "refused"
    if is_stopping:
        model.ask("stop")
        model.pass_time(30)
        status = model.done(events.Leave)[0].status
    assert (status["pool"]["bookable"], status["pool"]["overbook"]) == (1000 * MIB, 1)
