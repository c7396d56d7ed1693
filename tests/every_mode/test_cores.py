"""With `overbook_cpus: auto`, real payloads wait for a core no longer than the policy allows."""

import os

from support import wait_for
from support.pilots import steps

POLICY = {"pool": {"overbook_cpus": "auto"}}


def on_one_core(text):
    return ["taskset", "-c", str(max(os.sched_getaffinity(0))), *steps(text)]


def test_payloads_that_already_wait_for_their_cores_get_no_company(new_pilot, mode):
    """The pilot was granted three cores, but the machine gives it one."""
    pilot = new_pilot(mode, POLICY, "--cpus", "3", "--lifetime", "96s")
    cpus = pilot.status()["pool"]["cpus"] / 3  # root lets it book only what its slot has
    runs = [pilot.launch(on_one_core("say:up spin"), cpus=cpus).expect("up") for _ in range(3)]
    wait_for(lambda: runs[-1].status["wall_seconds"] > 4 and pilot.status()["pool"]["slowdown"] > 2)
    pool = pilot.status()["pool"]
    assert (pool["overbook_cpus"], pool["lifetime"], pilot.run(["true"]).code) == (1, 96, 75)


def test_a_payload_that_has_its_core_to_itself_and_keeps_it_busy_gets_none_either(new_pilot, mode):
    pilot = new_pilot(mode, POLICY, "--cpus", "1", "--lifetime", "96s")
    run = pilot.launch("say:up spin").expect("up")
    wait_for(lambda: run.status["wall_seconds"] > 4)
    assert pilot.run(["true"]).code == 75


def test_payloads_that_sleep_half_the_time_share_a_core(new_pilot, mode):
    policy = {"pool": {"overbook_cpus": "auto", "slowdown_max": 20}}  # the other tests crowd this machine
    pilot = new_pilot(mode, policy, "--cpus", "1", "--lifetime", "240s")
    pilot.launch("say:up half_asleep").expect("up")
    assert pilot.run(["true"], wait="3m").outcome == "exited"
