"""What needs a cgroup: a 768 MiB glidein at 1.5x in a real site's slot. The tests share their pilots, in order."""

import subprocess
from pathlib import Path

import pytest
from support import MIB, counters, is_alive, wait_for
from support.condor import HELD, STATE, WITHOUT_PUSHES, Glidein, Job, condor, recipe
from support.glidein import unpack
from support.pilots import Site, steps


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
        return Glidein({"warning": {"grace": "2s"}}, config=WITHOUT_PUSHES)

    def test_the_startd_advertises_the_overbooked_memory_and_pilotcgs_state(self, glidein):
        slot = wait_for(lambda: "PilotcgMode" in (slot := glidein.main_slot()) and slot)
        assert (slot["TotalMemory"], slot["PilotcgMode"], slot["PilotcgHealthy"]) == (1152, "delegated", True)
        assert slot["PilotcgPoolAllocation"] == 768

    def test_a_runaway_is_warned_and_killed_and_its_owner_gets_output_and_reason(self, glidein, tmp_path):
        job, ad = runaway_beside_a_bystander(glidein, tmp_path, recipe("hold-with-reason"))
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"], ad["ExitSignal"]) == (3, 102, 9)
        assert (ad["ChirpPilotcgPeakMemory"], ad["ChirpPilotcgWarnings"]) == (128, 1)
        assert job.text("out") == "started\ngot USR1\n" and "ask for more memory" in job.text("err")

    def test_ssh_to_job_lands_in_the_jobs_cgroup(self, glidein):
        job = Job("hold", 128)
        payload = glidein.payload_of(job)
        job.await_event("Job executing")
        visit = condor(
            "condor_ssh_to_job", "-auto-retry", job.id, "cat /proc/self/cgroup", stdin=subprocess.DEVNULL
        )
        assert f"/payload-{payload['id']}/" in visit
        condor("condor_rm", job.id)
        await_gone(payload)

    def test_removing_the_pilot_leaves_nothing(self, glidein):
        assert "Traceback" not in (STATE / "manager.log").read_text()
        assert_removal_leaves_nothing(glidein)


@pytest.mark.parametrize(
    "wanted", ["", pytest.param("delegated", marks=pytest.mark.long)], ids=["auto", "delegated"]
)
def test_observing_leaves_a_startd_its_own_job_limits(wanted):
    """Only a cgroup of the pilot's own, with no process in it, lets the startd make cgroups for its jobs."""
    before = """
        slot=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        mkdir $slot/daemons && for pid in $(cat $slot/cgroup.procs); do echo $pid >$slot/daemons/cgroup.procs; done
        echo +memory +cpu +pids >$slot/cgroup.subtree_control
        echo CREATE_CGROUP_WITHOUT_ROOT = true >condor_config.d/50-limits.config
        exec pilotcg/glidein/pilotcg_setup.sh "$@"
    """
    glidein = Glidein(before=before, PILOTCG_OBSERVE="True", PILOTCG_WANT_MODE=wanted)
    ad = Job("alloc:300 hold", 128).await_event("Job was held").await_status(HELD)
    assert ad["HoldReasonCode"] == 34
    slot = glidein.main_slot()
    assert (slot["PilotcgMode"], slot["PilotcgUnmanagedJobs"][:3]) == (
        ("delegated", "all") if wanted else ("polling", "doc")
    )
    glidein.remove()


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


class TestAuto:
    """A 768 MiB glidein with two cores, on a site that lets it swap."""

    @pytest.fixture
    def glidein(self, swap):
        kind = "pilot/512/1/ = 8 0.01; 3 900 900 900; " + "; ".join(
            " ".join([mib] * 10) for mib in ("30", "0")
        )
        prior = {"memory": 0.1, "cpus": 0.1, "kinds": [kind]}
        policy = {"pool": {"overbook_cpus": "auto", "on_shortage": "pause", "prior": prior}}
        glidein = Glidein(policy, config=WITHOUT_PUSHES, PILOTCG_OVERBOOK="auto")
        (Path(glidein.status()["pool"]["cgroup"]).parent / "memory.swap.max").write_text("max")
        yield glidein
        glidein.remove()

    def test_it_learns_to_run_more_than_its_allocation_and_a_paused_job_starts_only_once(self, glidein):
        Job("alloc:10 sleep:3", 512).await_event("Job terminated")  # it bears the prior out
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
