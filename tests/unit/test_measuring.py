"""What the scheduler is told of a payload's cores."""

import pytest

from pilotcg.manager.core import measuring


@pytest.mark.parametrize("between_looks", [0.1, 0.7])
def test_a_payload_that_never_sleeps_wants_its_whole_core_however_its_waits_change(new_model, between_looks):
    model = new_model(pool_overbook_cpus="auto")
    model.backend.interval = between_looks
    job, wanted = model.launch(10), []
    for speed in [1] * 40 + [0.4] * 15 + [0.9] * 15:
        job.group.cpu_seconds += 0.1 * speed
        job.group.waited += 0.1 * (1 - speed)
        model.pass_time(0.1)
        wanted.append(measuring.snapshot(model.state).uses[job.payload.id].busy)
    assert wanted[30:] == pytest.approx([1] * 40, abs=0.1)


def test_a_payload_that_has_long_slept_does_not_stop_the_overbooking_of_cores(new_model):
    model = new_model(pool_overbook_cpus="auto")
    model.launch(10).group.cpu_seconds = 1
    model.pass_time(2)
    model.backend.interval = 20
    model.pass_time(50)
    assert measuring.snapshot(model.state).can_time_waits


def test_a_pause_is_not_taken_for_idleness(new_model):
    model = new_model(pool_overbook_cpus="auto")
    job = model.launch(10)
    for _ in range(40):
        job.group.cpu_seconds += 1
        model.pass_time(1)
    paused = job.payload.life.paused(0, model.now)
    job.payload.life = paused
    model.pass_time(20)
    job.payload.life = paused.resumed(model.now)
    job.group.cpu_seconds += 1
    model.pass_time(1)
    assert measuring.snapshot(model.state).uses[job.payload.id].busy == pytest.approx(1, abs=0.1)
