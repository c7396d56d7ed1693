"""A job that passes its memory ends as it does in the same glidein without pilotcg."""

import tempfile
from pathlib import Path

import pytest
from support import MIB, wait_for
from support.condor import COMPLETED, HELD, STATE, VERSION, Glidein, Job, ads, condor, recipe
from support.pilots import steps

from pilotcg.wire import journal

PROMPT = "POLLING_INTERVAL = 1\nSTARTER_UPDATE_INTERVAL = 2\nSTARTER_INITIAL_UPDATE_INTERVAL = 2\nPID_SNAPSHOT_INTERVAL = 1"
GREEDY = "alloc:150 sleep:12"
# HTCondor's own rules take their time, so this one waits for them unless it has asked for more.
PATIENT = "alloc:150 sleep:$$([RequestMemory>128?4:600])"
SCALES = """
request_memory = ifThenElse(isUndefined(MemoryUsage), 128, max({MemoryUsage * 3 / 2, 128}))
periodic_release = HoldReasonCode == 21 && HoldReasonSubCode == 102
"""


def start_dag():
    directory, (executable, *arguments) = Path(tempfile.mkdtemp(dir="/srv")), steps(PATIENT)
    (directory / "node.sub").write_text(
        f"executable = {executable}\narguments = {' '.join(arguments)}\ntransfer_executable = false\n"
        "request_disk = 20M\nrequest_memory = 128 * ($(attempt) + 1)\nperiodic_remove = JobStatus == 5\nqueue\n"
    )
    (directory / "dag").write_text('JOB big node.sub\nVARS big attempt="$(RETRY)"\nRETRY big 1\n')
    condor("condor_submit_dag", "dag", cwd=directory)
    return directory / "dag.dagman.out"


@pytest.mark.parametrize("before", ["true", None], ids=["plain", "pilotcg"])
def test_the_pools_and_the_owners_rules_work(before):
    # A first attempt must not come into the larger slot of another job's second one.
    with Glidein(mib=2048, config=f"{PROMPT}\nCLAIM_WORKLIFE = 0", before=before, GLIDEIN_CPUS=4):
        dag, scales = start_dag(), Job(PATIENT, 128, SCALES)
        retries = [Job(PATIENT, 128, "retry_request_memory = 256")] if VERSION >= (25, 2, 1) else []
        ad = Job(PATIENT, 128, "transfer_output_files = never-made").await_status(HELD)
        usage = int(condor("condor_q", ad["ClusterId"], "-af", "MemoryUsage"))
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (21, 102) and 128 < usage < 200
        assert ad.get("ChirpPilotcgOutcome") == (None if before else "memory_limit")
        for ad in (job.finished() for job in (scales, *retries)):
            assert (ad["ExitCode"], ad["NumJobStarts"], ad["MemoryProvisioned"]) == (0, 2, 256)
        wait_for(lambda: "EXITING WITH STATUS" in dag.read_text(), "the DAG to end")
        assert "EXITING WITH STATUS 0" in (log := dag.read_text()) and "retry #1" in log, log[-2000:]


class TestHeld:
    @pytest.fixture(scope="class")
    def glidein(self):
        policy = {"htcondor": {"headroom": 'Kind == "watched" ? 1.5 : (Kind == "exempt" ? 0 : undefined)'}}
        with Glidein(policy, mib=2048, config=PROMPT, GLIDEIN_CPUS=4) as glidein:
            yield glidein

    def test_its_owner_gets_the_reason_and_the_salvaged_logs(self, glidein, tmp_path):
        lines = [f'line {number}: "$(X)" \\ é' for number in range(200)]
        (tmp_path / "text").write_text("\n".join(lines))
        (tmp_path / "job").write_text(f"cp {tmp_path}/text job.log; exec {' '.join(steps(GREEDY))}")
        job = Job(["/bin/sh", f"{tmp_path}/job"], 128, '+PilotcgSalvage = "*.log"')
        reason = job.await_status(HELD)["HoldReason"]
        assert "memory limit of 128 MiB" in reason and "ChirpPilotcgSalvage" in reason
        salvaged = condor("condor_q", job.id, "-af", "ChirpPilotcgSalvage")
        assert salvaged.strip().splitlines() == ["job.log:", *lines]

    def test_the_recipes_work_with_output_files_too(self, glidein, tmp_path):
        (tmp_path / "job").write_text(f"{' '.join(steps('alloc:150 sleep:1'))} && touch result")
        lines = "first_memory = 128\ntransfer_output_files = result\n" + recipe("retry-with-more-memory")
        retried, held = (
            Job(["/bin/sh", f"{tmp_path}/job"], 128, lines),
            Job(GREEDY, 128, recipe("hold-with-reason")),
        )
        assert held.await_status(HELD)["HoldReasonCode"] == 3 and "memory limit" in held.text("err")
        assert (retried.finished()["ExitCode"], retried.text("result")) == (0, "")

    def test_a_scaled_request_lasts_into_the_next_run_and_the_old_usage_does_not_outlast_that(self, glidein):
        job = Job("alloc:$$([RequestMemory>128?20:150]) sleep:3", 128, SCALES)
        assert "alloc:20 " in job.finished()["MATCH_EXP_Args"]
        assert int(condor("condor_q", job.id, "-af", "MemoryUsage")) < 100

    def test_headroom_is_each_jobs_own(self, glidein):
        jobs = [Job("hold", 128, f'+Kind = "{kind}"') for kind in ("watched", "exempt", "other")]
        limits = [glidein.payload_of(job)["memory"]["limit"] for job in jobs]
        assert limits == [192 * MIB, None, 128 * MIB]
        condor("condor_rm", *(job.id for job in jobs))

    def test_the_supervisors_memory_gets_no_job_held(self, glidein):
        assert Job("alloc:110 sleep:8", 128).finished()["NumJobStarts"] == 1


def test_with_finish_it_leaves_the_queue_and_its_usage_is_above_its_limit():
    with Glidein({"htcondor": {"on_memory_limit": "finish"}}):
        job = Job(GREEDY, 128)
        assert job.finished()["ExitSignal"] == 9 and "memory limit" in job.text("err")
        assert condor("condor_q", job.id, "-af", "MemoryUsage").strip() == "129"


def test_observing_adds_nothing_to_a_jobs_memory_and_still_learns_how_it_ended():
    seen = []
    for how in ({"before": "true"}, {"PILOTCG_OBSERVE": "True"}):
        with Glidein(config=PROMPT, **how):
            ad = Job("alloc:110 sleep:6 exit:3", 128).finished()
            seen.append(int(condor("condor_q", ad["ClusterId"], "-af", "ResidentSetSize_RAW")))
            if "PILOTCG_OBSERVE" in how:
                assert 110 <= ad["ChirpPilotcgPeakMemory"] < 128
                (entry,) = wait_for(lambda: list(journal.entries_at(str(STATE))), "its journal entry")
                assert entry["report"]["exit_code"] == 3 and entry["report"]["wall_seconds"] >= 6
            assert [each["JobStatus"] for each in ads("condor_q")] == [COMPLETED] and ad["ExitCode"] == 3
    assert abs(seen[0] - seen[1]) < 1024
