"""Priorities, and two glideins whose logs come home. The tests run in order."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB, wait_for
from support.condor import IDLE, WITHOUT_PUSHES, Glidein, Job

from pilotcg.batch.htcondor import expressions
from pilotcg.batch.htcondor.ads import Ad
from pilotcg.errors import Invalid

LOGS = Path("/tmp/logs")
SHORT_JOBS = 15  # `advise` replays from 30 on
REMOTE_UPDATES = "+WantRemoteUpdates = true"


def pilotcg(*arguments):
    return subprocess.check_output([sys.executable, "-m", "pilotcg", *arguments], text=True)


def come_home(glidein, name):
    Job("sleep:0.5", 128, count=SHORT_JOBS).await_event("Job terminated", times=SHORT_JOBS)
    glidein.payload_of(Job("hold", 128))
    LOGS.mkdir(exist_ok=True)
    (LOGS / name).write_text(glidein.shut_down())


def test_htcondor_evaluates_the_priority_and_a_jobs_text_stays_text():
    job = Ad('Owner = "ann"\nGroup = "a\\"]; Owner = \\"$(X) $ENV(HOME)\\"\nSize = Base * 2\nBase = 21\n')
    expected = {
        'ifThenElse(TARGET.Owner == "ann" && size(Group) > 20,\n  MY.Size, 1)': 42,
        'regexp("^\\w+$", owner)': 1,
        'stringListMember(Owner, "bob,ann") * 5': 5,
        "Missing + 1": None,
        "Owner": None,
        "Base / 2.0": 10.5,
        "-1e9": -1_000_000,
    }
    assert {expression: expressions.evaluate(expression, job) for expression in expected} == expected
    assert expressions.check("htcondor.priority", 'splitUserName(AccountingGroup)[0] == "production"') is None
    for bad in ("1 + * 2", "1) || (2", "noSuchFunction(Owner)", '"high"', "Owner = 3"):
        with pytest.raises(Invalid, match=r"htcondor\.priority"):
            expressions.check("htcondor.priority", bad)


class TestFirstGlidein:
    @pytest.fixture(scope="class")
    def glidein(self):
        policy = {"htcondor": {"priority": 'ifThenElse(Kind == "production", 10, 0)'}}
        return Glidein(policy, config=WITHOUT_PUSHES, GLIDEIN_Site="First")

    def test_analysis_yields_blocks_no_sibling_and_returns_as_soon_as_it_fits(self, glidein):
        older = Job("alloc:380 until:/tmp/go-on", 512, REMOTE_UPDATES)
        evicted = glidein.payload_of(older, at_least=380 * MIB)
        assert evicted["priority"] == 0
        production = Job(
            "until:/tmp/grow alloc:380 until:/tmp/shrink free:380 until:/tmp/end", 512, '+Kind = "production"'
        )
        payload = glidein.payload_of(production)
        scores = [
            int(Path(f"/proc/{payload[key]}/oom_score_adj").read_text()) for key in ("pid", "supervisor_pid")
        ]
        assert payload["priority"] == 10 and scores[0] > scores[1]
        sibling = Job("exit:0", 512, REMOTE_UPDATES)  # in the same autocluster, and behind the older one

        Path("/tmp/grow").touch()
        older.await_event("not its fault")
        assert sibling.finished()["ExitCode"] == 0
        assert (older.ad["JobStatus"], older.ad["NumShadowStarts"]) == (IDLE, 1)

        wait_for(lambda: len(glidein.slots()) == 2, "the sibling's slot to go")
        Path("/tmp/go-on").touch()
        Path("/tmp/shrink").touch()  # no job starts or ends, so the startd has no reason of its own to report
        ad = older.finished()
        assert (ad["NumShadowStarts"], ad["ChirpPilotcgEvictions"]) == (2, 1)
        assert ad["ChirpPilotcgCpuSecondsLost"] == round(glidein.report_of(evicted)["cpu_seconds"])
        Path("/tmp/end").touch()
        assert production.finished()["NumShadowStarts"] == 1 and production.ad["ChirpPilotcgEvictions"] == 0

    def test_a_fast_shutdown_is_journalled_as_the_pilots(self, glidein):
        come_home(glidein, "job.1.0.err")
        reports = list(map(json.loads, pilotcg("history", "--json", "--journal", LOGS).splitlines()))
        assert reports[-1]["cause"] == "pilot_stopped"


class TestSecondGlidein:
    @pytest.fixture(scope="class")
    def glidein(self):
        return Glidein(GLIDEIN_Site="Second", PILOTCG_OVERBOOK=1)

    def test_two_glideins_standard_error_answers_fleet_advise_and_history(self, glidein):
        come_home(glidein, "job.2.0.err")
        fleet = json.loads(pilotcg("fleet", "--json", LOGS))
        sites = {row["name"]: row for row in fleet["groups"]}
        assert (sites["First"]["outcomes"]["evicted"], sites["Second"]["modes"]) == (1, {"polling": 1})
        assert 0 < sites["First"]["work_lost"] < 1 and 0 < sites["Second"]["idle"] < 1
        assert [each["owner"] for each in fleet["mismatches"]] == ["pilot"] and fleet["logs_left_out"] == {}
        advice = json.loads(pilotcg("advise", "--json", LOGS))
        assert advice["payloads"] >= 2 * SHORT_JOBS + 3 and bool(advice["forecasts"]) == (
            advice["payloads"] >= 30
        )
        assert f"{fleet['total']['payloads']} payloads" in pilotcg("history", "--journal", LOGS)
