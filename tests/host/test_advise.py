"""advise on a real journal. Comparing it with a real run goes by the clock, so `scripts/bench advice` does that."""

import json

import pytest
from support import ROOT, workload
from support.fleets import entry, log, summary


def test_a_journal_at_1_shows_the_gain_and_the_cost_of_overbooking(new_pilot):
    jobs = workload.make(seed=5, count=40, requests=[64, 96, 128], seconds=(1.5, 2.5))
    pilot = new_pilot("polling", None, "--cpus", "64", mib=768)
    workload.through(pilot, jobs)
    advice = json.loads(pilot.cli("advise", "--json", pilot.state_dir / "journal.jsonl").stdout)
    at = {row["overbook"]: row for row in advice["forecasts"]}

    assert advice["payloads"] == 40 and at[1.0]["evictions"] == 0
    assert at[1.0]["work_lost"] == at[1.0]["lost_at_limit"] > 0  # the two runaways
    assert at[3.0]["evictions"] > 0 and at[3.0]["work_lost"] > 0
    assert at[advice["recommended"]]["payloads_per_hour"] > at[1.0]["payloads_per_hour"]
    assert "Recommended: overbook:" in pilot.cli("advise", pilot.state_dir).stdout


def test_it_replays_pausing_and_draws_a_plot(new_pilot, tmp_path):
    first = json.loads((ROOT / "tests/data/release-0.1.0/journal.jsonl").read_text().splitlines()[0])
    (tmp_path / "journal.jsonl").write_text(
        "".join(json.dumps({**first, "ended_at": n}) + "\n" for n in range(40))
    )
    desk = new_pilot("polling", start=False)
    advice = json.loads(desk.cli("advise", "--json", "--swap", "1G", "--plot", "gain.svg", tmp_path).stdout)
    assert all(
        advice[key]["payloads_per_hour"] > 0 and advice[key]["work_lost"] == 0
        for key in ("auto", "auto_pause")
    )
    drawn = (desk.directory / "gain.svg").read_text()
    assert all(words in drawn for words in ("auto and pause", "recommended", "LineCollection"))
    assert "Name a .svg" in desk.cli("advise", "--plot", "gain.txt", tmp_path, expect=2).stderr


def test_it_begins_with_the_jobs_that_enforcement_would_kill(new_pilot, tmp_path):
    jobs = [entry(n, seconds=3000.0 + 40 * n) for n in range(24)]
    jobs += [
        entry(30 + n, owner, peak=peak)
        for n, (owner, peak) in enumerate([("bob", 2150)] * 8 + [("eve", 2500)] * 4)
    ]
    for job in jobs[24:]:
        job["report"]["would_have"] = "memory_limit"
    (tmp_path / "log").write_bytes(log(summary(1, observing=True), jobs))
    desk = new_pilot("polling", start=False)
    found = json.loads(desk.cli("advise", "--json", tmp_path / "log").stdout)
    over = found["over_request"]
    assert (over["payloads"], over["headroom"], over["cpu_share"]) == (
        12,
        1.3,
        pytest.approx(0.342, abs=1e-3),
    )
    assert [(each["owner"], each["payloads"], each["headroom"]) for each in over["owners"]] == [
        ("bob", 8, 1.1),
        ("eve", 4, 1.3),
    ]
    plain, best = found["forecasts"][0], found["recommendation"]
    assert (
        plain["work"] == pytest.approx(0.66, abs=0.05)
        and plain["work_lost"] - 0.01 < plain["lost_at_limit"] > 0.25
    )
    assert best["policy"]["payload"] == {"headroom": 1.3} and best["forecast"]["lost_at_limit"] == 0
    lines = desk.cli("advise", "--swap", "8G", tmp_path / "log").stdout.splitlines()
    assert "would kill 12 of 36 jobs" in lines[0] and lines[-1] == best["text"]
    names = [line[:30] for line in lines if "+-" in line]
    assert len(set(names)) == len(names) > 10


def test_real_losses_stand_beside_the_forecast_and_overrule_it(new_pilot, tmp_path):
    desk = new_pilot("polling", start=False)

    def advised(share_lost):
        pilot = summary(
            1, overbook="1.5", overbook_cpus="1.5", cpu_seconds=1000, cpu_seconds_lost=1000 * share_lost
        )
        (tmp_path / "log").write_bytes(log(pilot, [entry(n, seconds=3000.0 + 30 * n) for n in range(40)]))
        return json.loads(desk.cli("advise", "--json", tmp_path / "log").stdout)

    assert advised(0)["recommendation"]["forecast"]["work"] > 1.7
    found = advised(0.156)
    (real,) = found["real"]
    assert (real["work_lost"], real["forecast"]["work_lost"], found["slot"]["lifetime"]) == (0.156, 0, 36_000)
    assert found["recommendation"]["policy"]["pool"]["overbook"] == 1.25
    assert "15.6%" in desk.cli("advise", tmp_path / "log").stdout
