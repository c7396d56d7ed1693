"""What jobs meet in a 768 MiB glidein at 1.5x. The tests of a class share their glidein."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB, is_alive, wait_for
from support.condor import HELD, IDLE, STATE, WITHOUT_PUSHES, WORK, Glidein, Job, condor, recipe

# It saves and exits when it is warned, and says which checkpoint each of its runs began from.
CHECKPOINTING = """
import os, signal, sys, time
count = int(open("state").read()) if os.path.exists("state") else 0
def save(*_):
    with open("state", "w") as state:
        state.write(str(count + 1))
    os._exit(85)
signal.signal(signal.SIGUSR1, save)
with open(sys.argv[1] + "/runs", "a") as runs:
    print(count, file=runs)
held = []
while not os.path.exists(sys.argv[1] + "/finish"):
    if len(held) < 330:
        held.append(b"x" * (1 << 20))
    time.sleep(0.005)
"""


def await_gone(payload):
    wait_for(
        lambda: not is_alive(payload["pid"]) and not is_alive(payload["supervisor_pid"]),
        "its processes to go",
    )


class TestOverbooked:
    @pytest.fixture(scope="class")
    def glidein(self):
        with Glidein(
            {"stall": {"after": "3s"}, "warning": {"grace": "2s"}}, config=WITHOUT_PUSHES
        ) as glidein:
            yield glidein
            assert "Traceback" not in (STATE / "manager.log").read_text()

    def test_two_jobs_that_do_not_fit_together_both_finish(self, glidein):
        def busy_slot_accepts():
            return {slot["PilotcgAccepts"] is True for slot in glidein.slots() if slot["Activity"] == "Busy"}

        first = Job("alloc:380 until:/tmp/evicted", 512)
        glidein.payload_of(first, at_least=380 * MIB)
        wait_for(lambda: busy_slot_accepts() == {True}, "an ad that costs the negotiator nothing")
        second = Job("alloc:380 sleep:3", 512).await_event("not its fault")
        significant = wait_for(lambda: second.ad.get("AutoClusterAttrs"))
        assert "evicted" in second.text("log") and "GlobalJobId" not in significant
        assert "EnteredCurrentStatus" not in significant
        wait_for(lambda: second.ad["GlobalJobId"] in glidein.main_slot()["PilotcgBarredJobs"])
        if WITHOUT_PUSHES:  # or a busy slot's next ad is minutes away
            wait_for(lambda: busy_slot_accepts() == {False}, "the bar to hold for a job that preempts, too")
        Path("/tmp/evicted").touch()
        assert (first.finished()["ExitCode"], second.finished()["ExitCode"]) == (0, 0)
        assert "held" not in second.text("log") and glidein.status()["totals"]["outcomes"]["evicted"] == 1
        assert second.ad["NumShadowStarts"] == 2

    def test_the_recipe_that_retries_with_more_memory(self, glidein):
        ad = Job(
            "alloc:150 sleep:3", 128, "first_memory = 128\n" + recipe("retry-with-more-memory")
        ).finished()
        assert (ad["ExitCode"], ad["NumJobStarts"], ad["MemoryProvisioned"]) == (0, 2, 256)

    def test_a_self_checkpointing_job_restarts_although_its_room_was_taken(self, glidein, tmp_path):
        """A payload of the pilot's own waits for the moment at which the job has gone."""
        script = tmp_path / "checkpoints"
        script.write_text(
            f"[ -e state ] || {{ touch state; until [ -e {tmp_path}/go ]; do sleep 0.1; done; exit 85; }}\n"
            "echo restarted $THEIR_WRAPPER_RAN"
        )
        job = Job(
            ["/bin/sh", str(script)], 512, "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state"
        )
        glidein.payload_of(job)
        run = [
            WORK / "pilotcg/bin/pilotcg",
            "run",
            "--state-dir",
            STATE,
            "--memory=1100",
            "--wait=5m",
            "--",
            "cat",
        ]
        with subprocess.Popen(run, stdin=subprocess.PIPE):
            wait_for(lambda: glidein.status()["pool"]["waiting"])
            (tmp_path / "go").touch()
            assert job.finished()["ExitCode"] == 0 and job.text("out") == "restarted yes\n"
        assert job.ad["NumShadowStarts"] == 1

    def test_the_recipe_that_checkpoints_when_evicted(self, glidein, tmp_path):
        """The shortage lasts, so the job restarts in its slot once, and then leaves with its second checkpoint."""
        elder = Job(f"alloc:400 until:{tmp_path}/finish", 512)
        glidein.payload_of(elder, at_least=400 * MIB)
        (tmp_path / "job.py").write_text(CHECKPOINTING)
        job = Job([sys.executable, f"{tmp_path}/job.py", str(tmp_path)], 512, recipe("checkpoint-on-warning"))
        job.await_event("not its fault").await_status(IDLE)
        (tmp_path / "finish").touch()
        assert (job.finished()["ExitCode"], job.ad["NumShadowStarts"]) == (0, 2)
        assert (tmp_path / "runs").read_text().split() == ["0", "1", "2"]
        assert "refused" not in glidein.status()["totals"]["outcomes"]

    def test_ssh_to_job_joins_and_a_soft_kill_and_condor_rm_leave_nothing(self, glidein):
        job = Job("trap:TERM:exit:7 daemon:1 hold", 128)
        payload = glidein.payload_of(job)
        job.await_event("Job executing")
        look = f"{WORK}/pilotcg/bin/pilotcg status --json --state-dir {STATE}"
        visit = condor("condor_ssh_to_job", "-auto-retry", job.id, look, stdin=subprocess.DEVNULL)
        assert f'"parent": "{payload["id"]}"' in visit and f'"booked": {128 * MIB},' in visit

        condor("condor_vacate_job", job.id)
        await_gone(payload)
        assert glidein.report_of(payload)["exit_code"] == 7  # its own handler heard the soft kill
        second = wait_for(lambda: (again := glidein.payload_of(job))["id"] != payload["id"] and again)
        condor("condor_rm", job.id)
        await_gone(second)
        assert glidein.status()["pool"]["booked"] == 0

    def test_a_job_in_d_state_shows_as_stalled_and_the_recipe_moves_it(self, glidein, tmp_path):
        os.mkfifo(fifo := tmp_path / "fifo")
        job = Job(f"block:{fifo}", 128, "+WantIOProxy = true")
        moved = Job(f"block:{fifo}", 128, recipe("rerun-stalled-elsewhere"))
        ad = wait_for(lambda: (ad := job.ad).get("ChirpPilotcgStalled") and ad, "a stall in condor_q")
        wait_for(
            lambda: (ad["RemoteHost"], "stalled")
            in [(s["Name"], s.get("PilotcgState")) for s in glidein.slots()]
        )
        moved.await_event("Job was released")
        open(fifo, "w").close()
        assert job.finished()["ChirpPilotcgStallKind"] == "d_state"
        assert "stalled: thread" in moved.text("log") and moved.await_status(IDLE)["NumJobStarts"] == 1
        Job("exit:0", 128).finished()  # it came later, so the negotiator has passed the other over
        assert (moved.ad["JobStatus"], moved.ad["NumShadowStarts"]) == (IDLE, 1)


def test_the_startd_holds_the_right_job_and_not_again_after_release(tmp_path):
    with Glidein() as glidein:
        bystander = Job(f"until:{tmp_path}/end", 128)
        glidein.payload_of(bystander)
        job = Job("alloc:200 hold", 100)
        ad = job.await_event("Job was held").await_status(HELD)
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (21, 102)
        condor("condor_qedit", job.id, "Args", '"' + ad["Args"].replace("alloc:200 hold", "sleep:6") + '"')
        condor("condor_release", job.id)
        assert job.finished()["ExitCode"] == 0 and job.text("log").count("Job was held") == 1
        (tmp_path / "end").touch()
        assert bystander.finished()["NumShadowStarts"] == 1
