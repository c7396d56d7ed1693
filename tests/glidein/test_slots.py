"""What a glidein advertises, and which jobs it takes, in each layout of slots."""

import time

import pytest
from support import MIB, wait_for
from support.condor import IDLE, STATE, WITHOUT_PUSHES, WORK, Glidein, Job, ads, condor

from pilotcg.wire import journal

AUTO = {"PILOTCG_OVERBOOK": "auto", "PILOTCG_OVERBOOK_CPUS": "auto", "GLIDEIN_OVERLOAD_ENABLED": "False"}
COUNTED = ("Cpus", "Memory", "TotalSlotCpus", "TotalSlotMemory", "TotalCpus", "TotalMemory")


def figures(glidein):
    """As JSON has them, so an expression would not pass for a number. A frontend cannot evaluate one."""
    slot = glidein.main_slot()
    return tuple(slot[name] for name in COUNTED)


def await_a_cycle():
    """Once this job has run, the negotiator has passed over all that came before it."""
    assert Job("exit:0", 128).finished()["ExitCode"] == 0


class TestPartitionableOnAuto:
    @pytest.fixture(scope="class")
    def glidein(self):
        with Glidein(mib=8192, **AUTO) as glidein:
            yield glidein

    def test_its_ad_shows_what_can_be_booked_now(self, glidein, tmp_path):
        assert figures(glidein) == (2, 8192, 2, 8192, 2, 8192)
        first = Job(f"until:{tmp_path}/end", 4096).await_event("Job executing")
        wait_for(lambda: figures(glidein) == (1, 4096, 2, 8192, 2, 8192), "room for one")
        rest = Job(f"until:{tmp_path}/end", 4096, count=2).await_event("Job executing")
        wait_for(lambda: figures(glidein) == (0, 0, 2, 8192, 2, 8192), "no room")
        assert {slot["TotalCpus"] for slot in glidein.slots()} == {2}
        assert sorted(ad["JobStatus"] for ad in ads("condor_q", "-constraint", "JobStatus < 3")) == [1, 2, 2]
        (tmp_path / "end").touch()
        first.finished(), rest.await_event("Job terminated", times=2)


class TestOnceItKnowsAKind:
    """The pilot's life is so short that a few jobs prove their kind."""

    @pytest.fixture(scope="class")
    def glidein(self):
        with Glidein(
            {"htcondor": {"kind": "Task"}}, mib=8192, config=WITHOUT_PUSHES, LAB_SECONDS_TO_DIE=600, **AUTO
        ) as glidein:
            Job("sleep:4", 4096, '+Task = "small"', count=4).await_event("Job terminated", times=4)
            wait_for(
                lambda: (slot := glidein.main_slot())["Cpus"] > 2 and slot["Memory"] > 8500,
                "what it has learnt",
            )
            yield glidein

    def test_that_kind_is_matched_beyond_the_allocation_and_no_other_is(self, glidein, tmp_path):
        wait_for(lambda: len(glidein.slots()) == 1, "the last claim to end")
        Job(f"until:{tmp_path}/end", 4096, '+Task = "small"', count=2).await_event("Job executing", times=2)
        others = [
            Job("exit:0", 8000, '+Task = "small"'),
            Job("exit:0", 4096, '+Task = "small"\n+PilotcgGuaranteed = true'),
        ]
        ad = Job("sleep:1", 4096, '+Task = "small"').finished()
        assert (ad["ChirpPilotcgClass"], ad["ChirpPilotcgKind"]) == ("extra", "small")
        assert [job.ad.get("NumShadowStarts", 0) for job in others] == [0, 0]
        (tmp_path / "end").touch()
        assert others[1].finished()["ChirpPilotcgClass"] == "guaranteed"
        others[0].finished()

    def test_it_still_takes_no_job_wider_or_larger_than_itself(self, glidein):
        """This comes last, since the wide job's place is kept for a while."""
        too_wide, too_large = Job("exit:0", 128, "request_cpus = 3"), Job("exit:0", 8500)
        assert Job("exit:0", 8192, "request_cpus = 2").finished()["ExitCode"] == 0
        assert [job.ad.get("NumShadowStarts", 0) for job in (too_wide, too_large)] == [0, 0]


def test_wide_jobs_with_the_best_fair_share_keep_the_allocation_while_small_ones_fill_their_idle_cores(
    tmp_path,
):
    with Glidein(
        mib=2048,
        config="CLAIM_WORKLIFE = 1\n" + WITHOUT_PUSHES,
        GLIDEIN_CPUS=4,
        LAB_SECONDS_TO_DIE=600,
        **AUTO,
    ) as glidein:
        wide = Job("sleep:8", 512, "request_cpus = 4\naccounting_group = wide", count=4).await_event(
            "Job executing"
        )
        condor("condor_userprio", "-setfactor", "wide.pilot@localhost", "1")
        Job(f"until:{tmp_path}/never", 128, "accounting_group = small", count=30)
        wide.await_event("Job terminated", times=4)
        entries = list(journal.entries_at(str(STATE)))
        # A wide job may also run as extra beside another, since these only sleep.
        assert [each["cpus"] for each in entries] == [4] * 4
        assert {each["class"] for each in glidein.status()["payloads"]} == {"extra"}


class TestWholeSlot:
    """The commonest glidein: one core, and so one static slot."""

    @pytest.fixture(scope="class")
    def glidein(self):
        with Glidein(mib=2000, GLIDEIN_CPUS=1, **AUTO) as glidein:
            yield glidein

    def test_a_job_that_asks_for_the_whole_pilot_and_uses_nine_tenths_finishes(self, glidein):
        assert glidein.status()["pool"]["allocation"] == 2000 * MIB
        job = Job("alloc:1800 sleep:2", 2000)
        assert (job.finished()["ExitCode"], job.ad["NumJobStarts"], job.text("err")) == (0, 1, "")

    def test_a_job_that_the_pilot_cannot_hold_goes_back_once_and_a_larger_request_never_matches(
        self, glidein
    ):
        too_large, greedy = Job("exit:0", 2500), Job("alloc:1960 hold", 2000)
        greedy.await_event("where there is more memory")
        await_a_cycle(), await_a_cycle()
        assert (greedy.ad["JobStatus"], greedy.ad["NumShadowStarts"]) == (IDLE, 1)
        assert too_large.ad.get("NumShadowStarts", 0) == 0


@pytest.mark.parametrize(
    ("attributes", "slots", "memory", "says_why"),
    [
        (AUTO, 2, 512, True),
        ({"PILOTCG_OVERBOOK": 1.5}, 2, 768, False),
        ({"GLIDEIN_OVERLOAD_MEMORY": 2, "GLIDEIN_OVERLOAD_CPUS": 2}, 4, 512, True),
    ],
    ids=["auto", "fixed factor", "overloaded by glideinWMS"],
)
def test_every_static_slot_runs_jobs(tmp_path, attributes, slots, memory, says_why):
    with Glidein({"payload": {"memory_max": 500}}, mib=1024, SLOTS_LAYOUT="fixed", **attributes) as glidein:
        jobs = Job(f"until:{tmp_path}/end", 128, count=2 * slots).await_event("Job executing", times=slots)
        assert [slot["Memory"] for slot in glidein.slots()] == [memory] * slots
        wait_for(lambda: ("static" in glidein.main_slot().get("PilotcgOverbookReason", "")) == says_why)
        (tmp_path / "end").touch()
        jobs.await_event("Job terminated", times=2 * slots)
        status = glidein.status()
        assert status["totals"]["outcomes"] == {"exited": 2 * slots}
        assert status["pool"]["bookable"] == slots * memory * MIB


@pytest.mark.parametrize("layout", ["fixed", "partitionable"])
def test_a_retired_glidein_ends_only_after_its_last_job(tmp_path, layout):
    often = (
        "UPDATE_INTERVAL = 2\nMASTER_UPDATE_INTERVAL = 2"  # a daemon weighs its shutdown only as it reports
    )
    with Glidein(
        config=often, SLOTS_LAYOUT=layout, PILOTCG_OVERBOOK_CPUS=2, GLIDEIN_Retire_Time=20
    ) as glidein:
        last = Job(f"until:{tmp_path}/last", 128, "rank = SlotID").await_event("Job executing")
        other = Job(f"until:{tmp_path}/other", 128).await_event("Job executing")
        retirement = glidein.main_slot()["GLIDEIN_ToRetire"]
        wait_for(lambda: time.time() > retirement + 1, "retirement")
        (tmp_path / "other").touch()
        other.finished()
        wait_for(lambda: [slot["State"] for slot in glidein.slots()].count("Claimed") == 1)
        (tmp_path / "last").touch()
        assert (last.finished()["ExitCode"], last.ad["NumShadowStarts"]) == (0, 1)
        wait_for(glidein.has_ended, "the glidein to end by itself")
        assert "2 exited" in (WORK / "pilot.err").read_text()
