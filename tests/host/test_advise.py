"""advise on a real journal. Comparing it with a real run goes by the clock, so `scripts/bench advice` does that."""

import json

from support import ROOT, workload


def test_a_journal_at_1_shows_the_gain_and_the_cost_of_overbooking(new_pilot):
    jobs = workload.make(seed=5, count=40, requests=[64, 96, 128], seconds=(1.5, 2.5))
    pilot = new_pilot("polling", None, "--cpus", "64", mib=768)
    workload.through(pilot, jobs)
    advice = json.loads(pilot.cli("advise", "--json", pilot.state_dir / "journal.jsonl").stdout)
    at = {row["overbook"]: row for row in advice["forecasts"]}

    assert advice["payloads"] == 40 and (at[1.0]["evictions"], at[1.0]["work_lost"]) == (0, 0)
    assert at[3.0]["evictions"] > 0 and at[3.0]["work_lost"] > 0
    assert at[advice["recommended"]]["payloads_per_hour"] > at[1.0]["payloads_per_hour"]
    assert "Recommended: overbook:" in pilot.cli("advise", pilot.state_dir).stdout


def test_it_replays_pausing_and_draws_a_plot(new_pilot, tmp_path):
    entry = (ROOT / "tests/data/release-0.1.0/journal.jsonl").read_text().splitlines()[0]
    (tmp_path / "journal.jsonl").write_text(f"{entry}\n" * 40)
    desk = new_pilot("polling", start=False)
    advice = json.loads(desk.cli("advise", "--json", "--swap", "1G", "--plot", "gain.svg", tmp_path).stdout)
    assert all(
        advice[key]["payloads_per_hour"] > 0 and advice[key]["work_lost"] == 0
        for key in ("auto", "auto_pause")
    )
    assert "auto and pause" in (desk.directory / "gain.svg").read_text()
    assert "Name a .svg" in desk.cli("advise", "--plot", "gain.txt", tmp_path, expect=2).stderr
