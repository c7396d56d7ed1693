"""Jobs submitted to a 768 MiB glidein at 1.5x, on real HTCondor. The tests share their pilots, in order."""

import subprocess
from pathlib import Path

import pytest
from support import MIB, ROOT, counters, is_alive, wait_for
from support.condor import HELD, IDLE, STATE, WORK, Glidein, Job, condor
from support.glidein import unpack
from support.pilots import Site, steps


def recipe(name):
    return (ROOT / "config" / f"{name}.sub").read_text()


def await_gone(payload):
    wait_for(lambda: not Path(payload["cgroup"]).exists(), "its cgroup to go")
    wait_for(
        lambda: not is_alive(payload["pid"]) and not is_alive(payload["supervisor_pid"]),
        "its processes to go",
    )


def runaway_beside_a_bystander(glidein, tmp_path, lines):
    bystander = Job(f"alloc:20 until:/tmp/{tmp_path.name} say:finished", 128)
    glidein.payload_of(bystander)
    runaway = Job("say:started trap:USR1 alloc:100000", 100, f'+PilotcgWarnSignal = "USR1"\n{lines}')
    ad = runaway.await_event("Job was held").await_status(HELD)
    Path("/tmp", tmp_path.name).touch()
    assert bystander.finished()["ExitCode"] == 0 and bystander.text("out") == "finished\n"
    glidein.assert_alive()
    assert "went over its memory limit of 128 MiB" in ad["HoldReason"]  # the slot's Memory, not the request
    return runaway, ad


def is_vacated(slot):
    """After an OOM kill anywhere in the pilot, HTCondor 23's starter exits without removing its own cgroup."""
    try:
        is_empty = not counters(slot / "cgroup.events")["populated"] and not list(slot.glob("*/"))
        return is_empty and counters(slot / "memory.events")["oom_kill"]
    except FileNotFoundError:
        return True


def assert_removal_leaves_nothing(glidein):
    payload, status = glidein.payload_of(Job("daemon:1 hold", 128)), glidein.status()
    glidein.remove()
    await_gone(payload)
    wait_for(lambda: is_vacated(Path(status["pool"]["cgroup"]).parent), "the slot to be vacated")
    assert not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"])


class TestDelegated:
    @pytest.fixture(scope="class")
    def glidein(self):
        return Glidein({"stall": {"after": "3s"}, "warning": {"grace": "2s"}})

    def test_the_startd_advertises_the_overbooked_memory_and_pilotcgs_state(self, glidein):
        (slot,) = wait_for(glidein.slots)
        assert (slot["TotalMemory"], slot["PilotcgMode"], slot["PilotcgHealthy"]) == (1152, "delegated", True)
        assert slot["PilotcgPoolAllocation"] == 768

    def test_a_runaway_is_warned_and_killed_and_its_owner_gets_output_and_reason(self, glidein, tmp_path):
        job, ad = runaway_beside_a_bystander(glidein, tmp_path, recipe("hold-with-reason"))
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"], ad["ExitSignal"]) == (3, 102, 9)
        assert (ad["ChirpPilotcgPeakMemory"], ad["ChirpPilotcgWarnings"]) == (128, 1)
        assert job.text("out") == "started\ngot USR1\n" and "ask for more memory" in job.text("err")

    @pytest.mark.long
    def test_two_jobs_that_do_not_fit_together_both_finish(self, glidein):
        first = Job("alloc:330 until:/tmp/evicted", 512)
        glidein.payload_of(first, at_least=330 * MIB)
        second = Job("alloc:330", 512).await_event("not its fault")
        assert "evicted" in second.text("log") and "GlobalJobId" not in second.ad["AutoClusterAttrs"]
        wait_for(lambda: second.ad["GlobalJobId"] in glidein.slots()[0]["PilotcgBarredJobs"])
        Path("/tmp/evicted").touch()
        assert (first.finished()["ExitCode"], second.finished()["ExitCode"]) == (0, 0)
        assert "held" not in second.text("log") and glidein.status()["totals"]["outcomes"]["evicted"] == 1

    @pytest.mark.long
    def test_the_recipe_that_retries_with_more_memory(self, glidein):
        ad = Job("alloc:150", 128, "first_memory = 128\n" + recipe("retry-with-more-memory")).finished()
        assert (ad["ExitCode"], ad["NumJobStarts"], ad["MemoryProvisioned"]) == (0, 2, 256)

    @pytest.mark.long
    def test_a_job_in_d_state_shows_as_stalled_and_the_recipe_moves_it(self, glidein, disk):
        subprocess.run(["/sbin/fsfreeze", "-f", disk], check=True)
        try:
            job = Job(f"write:{disk}/stuck:1", 128, "+WantIOProxy = true")
            moved = Job(f"write:{disk}/stuck-too:1", 128, recipe("rerun-stalled-elsewhere"))
            ad = wait_for(lambda: (ad := job.ad).get("ChirpPilotcgStalled") and ad, "a stall in condor_q")
            wait_for(
                lambda: {slot["Name"]: slot.get("PilotcgState") for slot in glidein.slots()}.get(
                    ad["RemoteHost"]
                )
                == "stalled"
            )
            moved.await_event("Job was released")
        finally:
            subprocess.run(["/sbin/fsfreeze", "-u", disk], check=True)
        assert job.finished()["ChirpPilotcgStallKind"] == "d_state"
        assert "stalled: thread" in moved.text("log") and moved.await_status(IDLE)["NumJobStarts"] == 1
        Job("exit:0", 128).finished()  # it came later, so the negotiator has passed the other over
        assert (moved.ad["JobStatus"], moved.ad["NumShadowStarts"]) == (IDLE, 1)
        condor("condor_rm", moved.id)

    @pytest.mark.long
    def test_a_self_checkpointing_job_restarts(self, glidein, tmp_path):
        script = Path("/tmp/checkpoints")
        script.write_text("[ -e state ] || { touch state; exit 85; }; echo restarted $THEIR_WRAPPER_RAN")
        job = Job(
            ["/bin/sh", str(script)], 128, "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state"
        )
        assert job.finished()["ExitCode"] == 0 and job.text("out") == "restarted yes\n"

    @pytest.mark.long
    def test_ssh_to_job_joins_and_a_soft_kill_and_condor_rm_leave_nothing(self, glidein):
        job = Job("trap:TERM:exit:7 daemon:1 hold", 128)
        payload = glidein.payload_of(job)
        job.await_event("Job executing")
        look = f"cat /proc/self/cgroup; {WORK}/pilotcg/bin/pilotcg status --classad --state-dir {STATE}"
        visit = condor("condor_ssh_to_job", "-auto-retry", job.id, look, stdin=subprocess.DEVNULL)
        assert f"/payload-{payload['id']}/" in visit and "PilotcgPoolBooked = 128\n" in visit

        condor("condor_vacate_job", job.id)
        await_gone(payload)
        assert glidein.report_of(payload)["exit_code"] == 7  # its own handler heard the soft kill
        second = wait_for(lambda: (again := glidein.payload_of(job))["id"] != payload["id"] and again)
        condor("condor_rm", job.id)
        await_gone(second)
        assert glidein.status()["pool"]["booked"] == 0

    def test_removing_the_pilot_leaves_nothing(self, glidein):
        assert "Traceback" not in (STATE / "manager.log").read_text()
        assert_removal_leaves_nothing(glidein)


@pytest.mark.long
class TestWholeSlot:
    """The commonest glidein. Its startd rounds a request of 2000 MiB up to 2048."""

    @pytest.fixture(scope="class")
    def glidein(self):
        glidein = Glidein({}, mib=2000)
        yield glidein
        glidein.remove()

    def test_a_job_that_asks_for_the_whole_pilot_and_uses_nine_tenths_finishes(self, glidein):
        assert glidein.status()["pool"]["allocation"] == 2000 * MIB
        job = Job("alloc:1800 sleep:2", 2000)
        assert (job.finished()["ExitCode"], job.ad["NumJobStarts"], job.text("err")) == (0, 1, "")

    def test_a_job_that_the_pilot_cannot_hold_goes_back_once_and_a_larger_request_never_matches(
        self, glidein
    ):
        too_large, greedy = Job("exit:0", 2500), Job("alloc:1980 hold", 2000)
        greedy.await_event("where there is more memory")
        for _ in range(2):  # each of these takes a negotiation cycle that passed the others over
            assert Job("sleep:6", 128).finished()["ExitCode"] == 0
        assert (greedy.ad["JobStatus"], greedy.ad["NumShadowStarts"]) == (IDLE, 1)
        assert too_large.ad.get("NumShadowStarts", 0) == 0
        glidein.assert_alive()


@pytest.mark.long
class TestAdmin:
    @pytest.fixture(scope="class")
    def glidein(self):
        # The service looks its users up once, as it starts.
        subprocess.run("id pilot || /usr/sbin/useradd -m pilot", shell=True, check=True)
        site = Site(
            {"site": {"users": ["pilot"], "slots": ["/sys/fs/cgroup/htcondor/*"]}},
            [unpack(Path("/opt/pilotcg"))],
        )
        yield Glidein({"htcondor": {"on_memory_limit": "hold"}, "warning": {"grace": "2s"}}, site.socket)
        site.stop()

    def test_the_startd_holds_the_right_job_and_not_again_after_release(self, glidein, tmp_path):
        assert glidein.status()["mode"] == "admin"
        job, ad = runaway_beside_a_bystander(glidein, tmp_path, "")
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (21, 102)
        condor("condor_qedit", job.id, "Args", '"' + ad["Args"].replace("alloc:100000", "sleep:5") + '"')
        condor("condor_release", job.id)
        assert job.finished()["ExitCode"] == 0 and job.text("log").count("Job was held") == 1

    def test_removing_the_pilot_leaves_nothing(self, glidein):
        assert_removal_leaves_nothing(glidein)


def test_a_pilot_with_a_runaway_is_neither_held_nor_requeued():
    """On the site that the classes above have started."""
    pilotcg = unpack(Path("/opt/own"))
    runaway = " ".join(steps("alloc:100000"))
    Path("/tmp/plain-pilot").write_text(
        f'eval "$({pilotcg} start)"; {pilotcg} run --memory 64 -- {runaway}; {pilotcg} stop'
    )
    pilot = Job(["/bin/sh", "/tmp/plain-pilot"], 400, "+IsPilot = true")
    assert (pilot.finished()["ExitCode"], pilot.ad["NumShadowStarts"]) == (0, 1)
    assert "delegated mode" in pilot.text("err") and "went over its memory limit" in pilot.text("err")
    condor("condor_rm", pilot.id)


@pytest.mark.long
class TestAuto:
    """A 768 MiB glidein with two cores, on a site that lets it swap."""

    @pytest.fixture
    def glidein(self, swap):
        policy = {"pool": {"overbook_cpus": "auto", "on_shortage": "pause"}}
        glidein = Glidein(policy, PILOTCG_OVERBOOK="auto")
        (Path(glidein.status()["pool"]["cgroup"]).parent / "memory.swap.max").write_text("max")
        yield glidein
        glidein.remove()

    def test_it_learns_to_run_more_than_its_allocation_and_a_paused_job_starts_only_once(self, glidein):
        Job("sleep:3", 256, count=5).await_event("Job terminated", times=5)
        first = Job("alloc:10 until:/tmp/grow alloc:400 until:/tmp/done", 512)
        glidein.payload_of(first)
        second = Job("alloc:10 until:/tmp/fill alloc:340 until:/tmp/done check", 512)
        glidein.payload_of(second)
        assert glidein.status()["pool"]["booked"] == 1024 * MIB

        Path("/tmp/fill").touch()
        glidein.payload_of(second, at_least=340 * MIB)
        Path("/tmp/grow").touch()
        wait_for(lambda: "paused" in [slot.get("PilotcgState") for slot in glidein.slots()])
        Path("/tmp/done").touch()
        assert (first.finished()["ExitCode"], second.finished()["ExitCode"]) == (0, 0)
        assert (second.ad["NumShadowStarts"], second.text("out")) == (1, "intact\n"), second.text("log")
