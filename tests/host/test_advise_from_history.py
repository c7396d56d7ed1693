"""`advise` for an operator who has deployed nothing."""

import json
import shlex

import pytest
from support.histories import ad, as_json, as_long

SIZE = ("--memory", "16G", "--cpus", "8")


@pytest.fixture
def desk(new_pilot):
    return new_pilot("polling", start=False)


def queue(**changes):
    return [
        ad(number, **{"peak": 1100 + 9 * number, "seconds": 9000 + 170 * number, **changes})
        for number in range(60)
    ]


def test_the_policy_that_it_writes_starts_a_pilot(new_pilot, desk, tmp_path):
    jobs = [*queue(seconds=4000), ad(98, ExitCode=1), ad(99, RequestMemory=64_000)]
    (tmp_path / "history").write_text(as_json(jobs))
    policy, command = tmp_path / "policy.yaml", shlex.join(desk.command)
    done = desk.shell(
        f"gzip <{tmp_path}/history | {command} advise {shlex.join(SIZE)} --json --write-policy {policy}"
    )
    found = json.loads(done.stdout)
    assert (found["payloads"], found["left_out"]) == (60, {"failed": 1, "too_large": 1})
    assert (found["slot"]["lifetime"], found["assumed"], found["forecasts"][0]["work"]) == (
        86_400,
        {"shape": 60},
        1,
    )
    assert (
        found["auto_warm"]["work"] > found["auto"]["work"] * 0.99 > 1.7 and found["auto"]["slowdown"] <= 1.1
    )
    assert found["recommendation"]["forecast"] == found["auto_warm"]
    status = new_pilot("polling", None, "--config", policy, "--lifetime", "24h", "--memory", "16G").status()
    assert status["pool"]["openings"][1]["kind"].endswith("/4096/1/")
    assert status["policy"]["pool.overbook"] == "auto"


def test_it_advises_against_overbooking_jobs_that_use_what_they_ask_for(desk, tmp_path):
    (tmp_path / "history").write_text(as_long(queue(RequestMemory=2000, peak=1850, RemoteUserCpu=None)))
    lines = desk.cli("advise", *SIZE, "--lifetime", "48h", tmp_path / "history").stdout.splitlines()
    assert lines[-1].startswith("Recommended: do not overbook") and "48.0 h" in lines[2]
    assert "Assumed: 60 of the jobs keep their cores busy, since they have no CPU time." in lines


@pytest.mark.parametrize(
    ("text", "arguments", "status", "words"),
    [
        (
            as_long(queue(ResidentSetSize=None)),
            SIZE,
            1,
            "no peak memory. Write it with: condor_history -long",
        ),
        ("JobID|JobName|State\n1|a|COMPLETED\n", SIZE, 1, "Write it with: sacct -P"),
        (
            "JobID|State|Elapsed|ReqMem|MaxRSS\n1|COMPLETED|10:00|1G|\n",
            SIZE,
            1,
            "`sacct -X` leaves those out",
        ),
        (" ID     OWNER   SUBMITTED\n 1.0  ann  12/1\n", SIZE, 1, "condor_history -long"),
        (as_long(queue()), (), 2, "--memory 16G --cpus 8"),
        (as_long(queue()), (*SIZE, "--write-policy", "history"), 2, "did not write it"),
        (as_long(queue()[:29]), (*SIZE, "--write-policy", "new"), 1, "was not written"),
    ],
    ids=range(7),
)
def test_bad_input_gets_the_fix_and_loses_nothing(desk, text, arguments, status, words):
    (desk.directory / "history").write_text(text)
    assert words in desk.cli("advise", "history", *arguments, expect=status).stderr
    assert (desk.directory / "history").read_text() == text and not (desk.directory / "new").exists()


def test_fleet_names_the_setting_that_history_lacks(desk, tmp_path):
    (tmp_path / "history").write_text(as_long(queue()))
    assert "SYSTEM_JOB_MACHINE_ATTRS" in desk.cli("fleet", tmp_path / "history", expect=1).stderr


def test_a_policy_that_cannot_be_written_leaves_the_old_one(desk):
    (desk.directory / "history").write_text(as_long(queue()[:40]))
    (desk.directory / "policy").write_text(old := "# Written by `pilotcg advise`.\nversion: 1\n")
    command = [*desk.command, "advise", "history", *SIZE, "--write-policy", "policy"]
    done = desk.shell(f"ulimit -f 0; {shlex.join(map(str, command))}")
    assert "cannot write" in done.stderr and (desk.directory / "policy").read_text() == old


def test_gpus_and_disk_are_named_and_the_baseline_too(desk):
    (desk.directory / "history").write_text(as_long([*queue(RequestDisk=2**22)[:40], ad(999, RequestGPUs=1)]))
    text = desk.cli("advise", "history", *SIZE, "--today", "1.25,1.25").stdout
    assert (
        "1 of the jobs need a GPU" in text
        and "GiB of disk" in text
        and "today's work at 1.25 and 1.25" in text
    )
