"""The shipped alert rules, under promtool, on the series that pilotcg really prints."""

import subprocess

import pytest
import yaml
from support import ROOT, fleets
from support.histories import as_long
from support.pilots import PILOTCG

from pilotcg.cli import site_status

PROMTOOL = ROOT / "build/prometheus/usr/bin/promtool"


def assert_fires(tmp_path, rules, series, expected):
    subprocess.run([PROMTOOL, "check", "metrics"], input=series, text=True, check=True)
    samples = [line.rsplit(" ", 1) for line in series.splitlines() if line[0] != "#"]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected]
    test = {
        "interval": "5m",
        "input_series": [{"series": name, "values": f"{value}+0x100"} for name, value in samples],
        "promql_expr_test": [{"expr": f"{query} > bool 0", "eval_time": "7h", "exp_samples": firing}],
    }
    whole = {"rule_files": [str(ROOT / "config/prometheus" / rules)], "tests": [test]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(whole))
    subprocess.run([PROMTOOL, "test", "rules", tmp_path / "test.yml"], check=True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"PilotcgCpuSecondsLost": 9000}, ["PilotcgEvictionsCostTooMuch"]),
        ({"PilotcgTotalMemoryLimit": 3}, ["PilotcgKillsManyJobs"]),
        ({"PilotcgCpuWaitSeconds": 60_000}, ["PilotcgSlowsJobs"]),
        ({"PilotcgHealthy": False}, ["PilotcgPilotsUnhealthy"]),
        ({"PilotcgCpuSecondsFinished": 90_000}, ["PilotcgCostsWork"]),
    ],
)
def test_each_alert_of_a_fleet_fires_alone(tmp_path, changes, expected):
    ads = [fleets.slot(n, site='a "b"\\ c', **changes) for n in range(12)]
    ads += [fleets.slot(n, "1", site='a "b"\\ c') for n in range(20, 32)]
    series = subprocess.check_output([*PILOTCG, "fleet", "--prometheus"], input=as_long(ads), text=True)
    assert_fires(tmp_path, "fleet-alerts.yml", series, expected)


@pytest.mark.parametrize(
    ("is_up", "problems", "expected"),
    [
        (True, [], []),
        (False, ["no answer"], ["PilotcgSiteServiceDown"]),
        (True, ["a typo"], ["PilotcgSiteHasProblems"]),
    ],
)
def test_each_alert_of_a_site_fires_alone(tmp_path, is_up, problems, expected):
    node = {"service": {"starts": 1, "refusals": 0} if is_up else None, "problems": problems, "pilots": []}
    assert_fires(tmp_path, "site-alerts.yml", site_status.prometheus(node), expected)
