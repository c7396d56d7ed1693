"""What a glidein with pilotcg leaves as it was: autoclusters, resizable jobs, the lifetime and a factory's word."""

import subprocess

import pytest
from support import MIB, wait_for
from support.condor import HELD, IDLE, STATE, VERSION, WORK, Glidein, Job, ads, condor

# As CMS's production jobs have it
RESIZABLE = """
+RequestResizedCpus = (Cpus > 6) ? 6 : ((Cpus < 2) ? 2 : Cpus)
request_cpus = RequestResizedCpus ?: 2
request_memory = 256 * RequestCpus
MY.Requirements = TARGET.Cpus >= RequestCpus && TARGET.Memory >= RequestMemory
"""
PLAINLY_RESIZABLE = "request_cpus = isUndefined(TARGET.Cpus) ? 4 : max({2, min({6, TARGET.Cpus})})"


class TestOverloaded:
    @pytest.fixture(scope="class")
    def glidein(self):
        with Glidein(mib=1024, GLIDEIN_CPUS=4, GLIDEIN_OVERLOAD_CPUS=1.5, LAB_SECONDS_TO_DIE=5000) as glidein:
            yield glidein

    def test_its_lifetime_is_the_one_that_was_drawn(self, glidein):
        lifetime = wait_for(lambda: glidein.status()["pool"]["lifetime"])
        label = condor("condor_status", "-constraint", "IS_GLIDEIN", "-af", "PilotcgPilot").split("|")
        assert 4990 < lifetime < 5030 and abs(int(label[2]) - lifetime) <= 1
        assert glidein.main_slot()["PilotcgOverbookSource"] == "factory"

    def test_its_cron_job_knows_when_it_retires(self, glidein):
        slot = glidein.main_slot()
        arguments = f"cron.* {slot['GLIDEIN_ToDie']} {slot['GLIDEIN_ToRetire']}$"
        wait_for(lambda: subprocess.run(["pgrep", "-f", arguments]).returncode == 0, "the cron job")

    def test_a_resizable_job_takes_the_real_cores(self, glidein):
        for lines, memory in ((RESIZABLE, 1024), (PLAINLY_RESIZABLE, 256)):
            wait_for(lambda: [slot["Cpus"] for slot in glidein.slots()] == [6], "an empty pilot")
            ad = Job("exit:0", 256, lines).finished()
            assert (ad["CpusProvisioned"], ad["MemoryProvisioned"]) == (4, memory)

    def test_a_slot_that_offers_no_more_than_the_real_cores_resizes_no_job_itself(self, glidein):
        def asked_cpus():
            return condor(
                "condor_status", "-constraint", "IS_GLIDEIN && PartitionableSlot", "-af:r", "PilotcgAskedCpus"
            )

        wait_for(lambda: "eval" in asked_cpus(), "an empty pilot")
        first = Job("hold", 128, "request_cpus = 3").await_event("Job executing")
        wait_for(lambda: asked_cpus() == "TARGET.RequestCpus\n", "the plain attribute")
        ad = Job("exit:0", 256, RESIZABLE).finished()
        assert (ad["CpusProvisioned"], ad["MemoryProvisioned"]) == (3, 768)
        condor("condor_rm", first.id)

    def test_requeued_jobs_share_an_autocluster(self, glidein):
        Job("hold", 128, "+Go = true\nrequirements = MY.Go", count=4).await_event("Job executing", times=4)
        condor("condor_qedit", "-constraint", "Go", "Go", "false")
        condor("condor_vacate_job", "-all", "-fast")
        idle = ["condor_q", "-constraint", f"JobStatus == {IDLE}"]
        wait_for(lambda: len(ads(*idle)) == 4)
        Job("exit:0", 128).finished()  # the negotiator has been through them
        # The pool's own memory policy tells jobs apart by what they used.
        clusters = {(ad["AutoClusterId"], ad.get("ResidentSetSize")) for ad in ads(*idle)}
        assert len(clusters) == len({size for _, size in clusters})

    def test_an_evicted_job_hears_first_that_it_was_evicted_and_makes_nothing_of_its_own_significant(
        self, glidein
    ):
        glidein.payload_of(Job("alloc:500 hold", 640), at_least=500 * MIB)
        job = Job("alloc:500 hold", 640).await_event("not its fault")
        assert ("wrapper failed" in job.text("log")) == (VERSION < (25, 14)) and "held" not in job.text("log")
        wait_for(lambda: "LastJobStatus" in job.ad.get("AutoClusterAttrs", ""), "the bar to reach the schedd")
        Job("exit:0", 128).finished()
        assert (job.ad["JobStatus"], job.ad["NumShadowStarts"]) == (IDLE, 1)
        assert {"GlobalJobId", "LastPublicClaimId", "NumShadowStarts"}.isdisjoint(
            job.ad["AutoClusterAttrs"].split(",")
        )

    def test_after_a_stop_its_ad_says_so(self, glidein):
        subprocess.run([WORK / "pilotcg/bin/pilotcg", "stop", "--state-dir", STATE], check=True)
        startd = ["condor_status", "-direct", glidein.main_slot()["MyAddress"], "-af", "PilotcgProblems"]
        wait_for(lambda: "it was stopped" in condor(*startd))


PREFIXED = """
Colour = 7
STARTD.STARTD_ATTRS = $(STARTD_ATTRS) Colour
STARTD.START = $(START) && MY.Colour == 7
STARTD.MEMORY = 100
STARTD.STARTD_CRON_JOBLIST = NOTHING
STARTD.PREEMPT = $(PREEMPT)
STARTD.WANT_HOLD = $(WANT_HOLD)
STARTER.USER_JOB_WRAPPER = $(USER_JOB_WRAPPER)
"""


def test_a_pool_that_sets_its_knobs_under_the_daemons_prefixes_keeps_them_and_gets_pilotcgs():
    with Glidein(mib=1024, config=PREFIXED) as glidein:
        wait_for(lambda: glidein.main_slot().get("PilotcgHealthy"), "the cron job's ad")
        slot = glidein.main_slot()
        assert (slot["Colour"], slot["Memory"]) == (7, 1536)
        assert "Colour" in slot["Start"] and "PilotcgAccepts" in slot["Start"]
        ad = Job("alloc:300 hold", 128).await_status(HELD)
        assert ad["ChirpPilotcgOutcome"] == "memory_limit" and "pilotcg" in ad["HoldReason"]


def test_a_slot_that_is_written_in_terms_of_the_machines_size_keeps_its_memory():
    with Glidein(mib=1024, config="SLOT_TYPE_1 = cpus=$(NUM_CPUS)", PILOTCG_OVERBOOK_CPUS=2) as glidein:
        assert (glidein.main_slot()["Cpus"], glidein.main_slot()["Memory"]) == (4, 1536)
