"""Which of Slurm's settings stand in the way of admin mode."""

import re

import pytest

from pilotcg.batch.slurm import settings


@pytest.mark.parametrize(
    ("gather", "signals", "has_special_task", "named"),
    [
        ("jobacct_gather/cgroup", "# SignalChildrenProcesses=yes", False, ["SignalChildrenProcesses"]),
        ("jobacct_gather/cgroup", "signalchildrenprocesses = YES # for pilots", False, []),
        ("jobacct_gather/cgroup", "", True, []),
        ("jobacct_gather/linux", "", True, ["JobAcctGatherType"]),
        ('"linux"', "", False, ["JobAcctGatherType", "SignalChildrenProcesses"]),
    ],
)
def test_what_is_missing_is_named(tmp_path, gather, signals, has_special_task, named):
    (tmp_path / "slurm.conf").write_text("JobAcctGatherType=jobacct_gather/none\nInclude more.conf\n")
    (tmp_path / "more.conf").write_text(f"JobAcctGatherType={gather}\r\n")
    (tmp_path / "cgroup.conf").write_text(signals)
    found = settings.obstacle(str(tmp_path / "slurm.conf"), has_special_task=has_special_task)
    assert re.findall(r"(\w+)=", found or "") == named
