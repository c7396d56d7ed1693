"""Job history as HTCondor and Slurm write it, and pilots traced through it."""

import gzip
import json

import pytest
from support import MIB
from support.histories import BEGAN, Expression, ad, as_json, as_long

from pilotcg.analysis import sample, tally
from pilotcg.analysis.fleet import Fleet
from pilotcg.analysis.reader import Reader

FORMS = {
    "long": as_long,
    "json": as_json,
    "jsonl": lambda ads: "".join(json.dumps(each) + "\n" for each in json.loads(as_json(ads))),
    "windows": lambda ads: "\ufeff" + as_long(ads).replace("\n", "\r\n"),
    "banners": lambda ads: as_long(ads).replace("\n\n", "\n*** Offset = 0 ClusterId = 7\n"),
    "no blank lines": lambda ads: "-- Schedd: submit\n" + as_long(ads).replace("\n\n", "\n"),
    "two schedds": lambda ads: as_json(ads[:1]) + as_json(ads),
}


@pytest.fixture
def read(tmp_path):
    def jobs_in(text):
        (tmp_path / "history").write_bytes(text.encode())
        jobs_in.reader = Reader([str(tmp_path / "history")])
        return list(jobs_in.reader.read_with_history())

    return jobs_in


def figures(job):
    run = sample.run_of_job(job)
    if isinstance(run, str):
        return run
    return run.request / MIB, max(run.uses) / MIB, run.seconds, run.cpu_seconds, run.cpus


@pytest.mark.parametrize("form", FORMS)
def test_each_quirk_of_condor_history(read, form):
    growing, usual = (
        Expression("ifThenElse(MemoryUsage =!= undefined, MemoryUsage, 1)"),
        (4096, 900, 3600, 2880, 1),
    )
    cases = [
        ({"Args": "a\u2028RequestMemory = 1\x0c{"}, usual),
        ({"ResidentSetSize": 1_000_000, "ResidentSetSize_RAW": 900 * 1024}, usual),
        ({"ResidentSetSize": None, "MemoryUsage": 900}, usual),
        ({"RequestMemory": None, "requestmemory": 4000.0}, usual),
        ({"RequestMemory": growing, "MemoryProvisioned": 4000}, (4000, *usual[1:])),
        ({"RequestMemory": growing}, "no_request"),
        ({"RequestCpus": Expression("Wanted"), "CpusProvisioned": 4}, (*usual[:4], 4)),
        ({"NumJobStarts": 3, "RemoteWallClockTime": 9000, "LastRemoteWallClockTime": 3600}, usual),
        (
            {
                "NumJobStarts": 2,
                "JobCurrentStartDate": 400,
                "CompletionDate": 4000,
                "RemoteWallClockTime": 9000,
            },
            usual,
        ),
        ({"NumJobStarts": 2}, "no_duration"),
        ({"seconds": 100, "peak": 1}, (4096, 4000, 100, 80, 1)),
        ({"seconds": 100, "peak": 1, "ChirpPilotcgPeakMemory": 700}, (4096, 700, 100, 80, 1)),
        ({"ResidentSetSize": Expression("undefined")}, "no_peak"),
        ({"peak": 0}, "no_peak"),
        ({"RemoteUserCpu": None}, (4096, 900, 3600, 3600, 1)),
        ({"ExitCode": 143}, "failed"),
        ({"ExitCode": None, "ExitBySignal": True}, "failed"),
        ({"JobStatus": 3}, "interrupted"),
        ({"JobUniverse": 7}, "not_in_a_slot"),
        ({"RequestGPUs": 1}, "gpu"),
        ({"peak": 5000, "MemoryProvisioned": 6000}, (6000, 5000, 3600, 2880, 1)),
        ({"ChirpPilotcgCpuWaitSeconds": 600}, (4096, 900, 3000, 2880, 1)),
    ]
    jobs = read(FORMS[form]([ad(number, **changes) for number, (changes, _) in enumerate(cases)]))
    assert list(map(figures, jobs)) == [expected for _, expected in cases]


@pytest.mark.parametrize("write", [as_long, as_json])
def test_no_ad_is_torn_between_two_blocks(read, write):
    jobs = read(write([ad(number, Padding="x" * (number % 900)) for number in range(4000)]))
    assert len(jobs) == 4000 and set(map(figures, jobs)) == {(4096, 900, 3600, 2880, 1)}


def test_json_that_is_cut_gives_its_whole_ads_and_says_so(read):
    text = as_json([ad(number) for number in range(5)])
    for damaged in (text[:-60], text.replace('"ClusterId": 2,', '"ClusterId": \0')):
        assert sorted(job.ending for job in read(damaged)) == ["succeeded"] * 4 + ["unreadable"]
        assert read.reader.complaints() == ["skipped 1 jobs whose records are cut or damaged"]


def test_of_an_attribute_that_comes_twice_the_last_value_counts(read):
    twice = "ClusterId = {}\nRemoteUserCpu = 1\nRemoteUserCpu = 20\nRemoteSysCpu = 0\n\n"
    jobs = read("".join(as_long([ad(number)])[:-1] + twice.format(number) for number in range(3)))
    assert list(map(figures, jobs)) == [(4096, 900, 3600, 20, 1)] * 3


def test_a_compressed_history_that_is_cut_gives_its_whole_jobs(tmp_path):
    (path := tmp_path / "history.gz").write_bytes(gzip.compress(as_long(map(ad, range(3000))).encode())[:-20])
    jobs = list((reader := Reader([str(path)])).read_with_history())
    assert len(jobs) > 2980 and set(map(figures, jobs)) == {(4096, 900, 3600, 2880, 1)}
    assert reader.flaws["damaged"] == 1


SACCT = """\
JobID|JobName|User|State|Elapsed|TotalCPU|AllocCPUS|NNodes|NTasks|ReqMem|MaxRSS
1|a|ann|COMPLETED|1-00:00:00|12:00:00|2|1||2000Mc|
1.batch|batch||COMPLETED|1-00:00:00|00:00.010|2|1|1|2000Mc|2048K
1.0|b||COMPLETED|23:00:00|11:59:59|2|1|2|2000Mc|0.50G
2_7|a|ann|COMPLETED|01:00:00|30:00.500|4|1||8Gn|
2_7.batch|batch||COMPLETED|01:00:00|30:00.500|4|1|1|8Gn|104857600
JobID|JobName|User|State|Elapsed|TotalCPU|AllocCPUS|NNodes|NTasks|ReqMem|MaxRSS
3|a|bob|CANCELLED by 1000|01:00:00|00:01.000|1|1||1G|
4|a|bob|FAILED|01:00:00|00:01.000|1|1||1G|
5|a|bob|COMPLETED|01:00:00|00:01.000|8|2||1G|
6|a|bob|COMPLETED|01:00:00|00:01.000|1|1||0?|
7|a|bob|COMPLETED|01:00:00|00:01.000|1|1||1G|
8|a|b|bob|COMPLETED|01:00:00|00:01.000|1|1||1G|
"""


@pytest.mark.parametrize("separator", ["|", "\t", ","])
@pytest.mark.parametrize("has_last_separator", [False, True])
def test_each_quirk_of_sacct(read, separator, has_last_separator):
    jobs = read(SACCT.replace("\n", "|" * has_last_separator + "\n").replace("|", separator))
    assert list(map(figures, jobs)) == [
        (4000, 1026, 86_400, 43_200, 2),
        (8192, 100, 3600, 1800.5, 4),
        *("interrupted", "failed", "not_in_a_slot", "no_request", "no_peak", "unreadable"),
    ]


def ran_in(*starts):
    """Each start is a pilot's name, its factor and the time, the earliest first. A pilot has 2 cores for a day."""
    labels = (
        f"{name}|{BEGAN}|86400|2|polling|enforcing|{factor}|1|{BEGAN + at}|North|gate"
        for name, factor, at in starts
    )
    return {f"MachineAttrPilotcgPilot{age}": text for age, text in enumerate(reversed(list(labels)))}


def test_history_shows_which_pilots_died_and_what_they_lost(read):
    second_run = {"NumJobStarts": 2, "LastRemoteWallClockTime": 3600, "CumulativeRemoteUserCpu": 2880 + 900}
    ads = [
        ad(1, **ran_in(("dies", 2, 0))),
        ad(2, **ran_in(("dies", 2, 3600), ("plain", 1, 7200)), **second_run, RemoteWallClockTime=4600),
        ad(
            3,
            **ran_in(("evicts", 2, 0), ("evicts", 2, 3600)),
            **second_run,
            RemoteWallClockTime=4600,
            NumShadowExceptions=1,
        ),
        ad(4, seconds=86_400, JobStatus=1, **ran_in(("retires", 1, 0), ("retires", 1, 0))),
        ad(5, JobStatus=2, **ran_in(("runs", 2, 0))),
        ad(6),
    ]
    found = Fleet("entry")
    for job in read(as_long(ads)):
        found.add(job)
    found.finish()
    plain, overbooked = found.rows("factor").values()
    assert (overbooked.pilots, overbooked.pilots_lost, overbooked.outcomes) == (
        2,
        1,
        {"exited": 2, "evicted": 1, "interrupted": 1},
    )
    assert overbooked.work_per_core_hour == tally.ratio(2 * 2880, 2 * (4600 + 7200))
    assert (overbooked.work_lost, overbooked.idle) == (tally.ratio(900, 2 * (2880 + 900)), None)
    assert (plain.pilots, plain.pilots_lost, plain.outcomes) == (2, 0, {"exited": 1, "interrupted": 1})
    assert (found.still_running, found.traces.unlabelled_jobs, *found.rows("entry")) == (1, 1, ("gate",))


def fleet_from(jobs):
    found = Fleet()
    for job in jobs:
        found.add(job)
    found.finish()
    return found.total


@pytest.mark.parametrize(
    ("attributes", "first_run"),
    [
        ({"NumVacatesByReason": Expression("[ StartdShutdown = 1 ]")}, "interrupted"),
        ({"NumVacatesByReason": Expression("[ StarterError = 1 ]")}, "evicted"),
        (
            {"NumVacatesByReason": Expression("[ StarterError = 1 ]"), "ChirpPilotcgLostRuns": ""},
            "interrupted",
        ),
        ({"ChirpPilotcgLostRuns": f"{BEGAN}:stalled"}, "stalled"),
        ({"LastHoldReasonCode": 21, "LastHoldReasonSubCode": 102}, "memory_limit"),
        ({"NumJobStarts": 1, "NumShadowExceptions": 1}, None),
    ],
)
def test_only_what_pilotcg_did_counts_against_it(read, attributes, first_run):
    twice = {"NumJobStarts": 2, "NumShadowStarts": 2, "LastRemoteWallClockTime": 3600, **attributes}
    found = fleet_from(read(as_long([ad(1, **ran_in(("a", 2, 0), ("b", 2, 5000)), **twice)])))
    assert found.outcomes == {"exited": 1, **({first_run: 1} if first_run else {})}
    assert found.pilots_lost == (first_run == "interrupted")


@pytest.mark.parametrize(("seconds", "has_died"), [(80_000, False), (60_000, True)])
def test_a_glidein_that_ends_a_little_early_has_not_died(read, seconds, has_died):
    vacated = ad(1, seconds=seconds, JobStatus=1, **ran_in(("a", 2, 0)))
    assert fleet_from(read(as_long([vacated]))).pilots_lost == has_died


def test_a_history_that_is_shorter_than_a_pilots_life_does_not_shrink_its_work(read):
    starts = [(at, 3600) for at in range(0, 72_000, 3600)] + [(at, 24_000) for at in range(0, 72_000, 24_000)]
    ads = [
        ad(n, seconds=seconds, **ran_in(("a", 2, at)))
        for n, (at, seconds) in enumerate(starts)
        if at + seconds > 40_000
    ]
    assert fleet_from(read(as_long(ads))).work_per_core_hour == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("starts", "elapsed", "peak"),
    [
        (None, "1:00:00", 100),
        (None, "1:59:58", 200),
        (("09:00", "10:00"), "1:00:00", 100),
        (("09:00", "09:30"), "1:00:00", 200),
    ],
)
def test_steps_that_ran_side_by_side_add_up(read, starts, elapsed, peak):
    steps = [f"1.{n}|COMPLETED|2026-11-02T{at}:00|{elapsed}||100M\n" for n, at in enumerate(starts or "??")]
    head = (
        "JobID|State|Start|Elapsed|ReqMem|MaxRSS\n1|COMPLETED||2:00:00|1G|\n1.batch|COMPLETED||2:00:00||5M\n"
    )
    assert [job.peak / MIB for job in read(head + "".join(steps))] == [peak + 5]


def test_a_job_that_was_held_for_its_memory_was_killed_at_a_limit(read):
    held = {"JobStatus": 5, "HoldReasonCode": 34}
    ads = [
        ad(1, **held),
        ad(2, JobStatus=3, LastHoldReasonCode=34),
        ad(3, **held, HoldReasonSubCode=104),
        ad(4, LastHoldReasonCode=34),
        ad(5, 6000, JobStatus=3),
        ad(6, JobStatus=5, HoldReasonCode=21, HoldReasonSubCode=102),
    ]
    found, jobs = sample.Sample(sample.Size()), read(as_long(ads))
    assert [job.ending for job in jobs] == [
        "memory_limit",
        "memory_limit",
        "removed",
        "succeeded",
        "removed",
        "memory_limit",
    ]
    for job in jobs:
        found.add(job)
    assert (found.overruns.payloads, found.overruns.headroom) == (4, None)


@pytest.mark.parametrize(("first", "second"), [("long", "json"), ("long", "jsonl"), ("json", "long")])
def test_a_file_that_changes_its_form_is_not_cut_short_in_silence(read, first, second):
    assert len(read(FORMS[first]([ad(number) for number in range(40)]) + FORMS[second]([ad(99)]))) == 40
    assert "mixes -long with JSON" in read.reader.complaints()[1]


def test_joined_tables_each_have_their_own_columns(read):
    jobs = read("JobID|Elapsed|TotalCPU\n1|10:00|05:00\nTotalCPU|JobID|Elapsed\n05:00|2|10:00\n")
    assert [(job.seconds, job.cpu_seconds) for job in jobs] == [(600, 300)] * 2
