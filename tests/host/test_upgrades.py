"""Files that an earlier release wrote, and pilots that are running when their files are replaced."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import ROOT, is_alive, wait_for
from support.pilots import PILOTCG, steps

from pilotcg.policy import file as policy_file
from pilotcg.wire import ledger, plan


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def released(request):
    return ROOT / f"tests/data/release-{request.param}"


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return keys_of(value[0], prefix) if value else set()
    if not isinstance(value, dict) or prefix in (
        ".policy",
        ".totals.outcomes",
        ".events",
        ".largest_processes",
    ):
        return set()
    return {
        key
        for name, item in value.items()
        for key in (f"{prefix}.{name}", *keys_of(item, f"{prefix}.{name}"))
    }


def restored(released, name, pilot):
    """A generated file, as it would be had the release been installed where this checkout is."""
    places = {
        "PYTHON": sys.executable,
        "SOURCE": ROOT / "src",
        "LIBRARIES": PILOTCG[4],
        "STATE_DIR": pilot.state_dir,
    }
    text = (released / name).read_text()
    for mark, place in places.items():
        text = text.replace(f"@{mark}@", str(place))
    (path := pilot.directory / name).write_text(text)
    path.chmod(0o755)
    return str(path)


def test_every_field_and_attribute_of_the_release_is_still_there(released, pilot):
    run = pilot.resident(1)
    assert keys_of(json.loads((released / "status.json").read_text())) <= keys_of(pilot.status())
    old, new = ((released / "status.ad").read_text(), pilot.cli("status", "--classad").stdout)
    old = old.replace("PilotcgBarredClaims", "PilotcgBarredJobs")  # it was only for the startd's own START
    assert {line.split()[0] for line in old.splitlines()} <= {line.split()[0] for line in new.splitlines()}
    assert keys_of(json.loads((released / "report.json").read_text())) <= keys_of(run.go().report)


def test_its_policy_files_load(released):
    assert all(policy_file.load(str(path)) for path in released.glob("*.yaml"))
    assert policy_file.load(str(released / "pilot.yaml"))["stall.after"] == "15m"
    assert policy_file.load(str(released / "site.yaml"))["user_writable"] == ["cpu", "io.weight"]


def test_the_prior_the_label_and_the_usage_record_of_0_3_0_open_whole(new_pilot):
    released = ROOT / "tests/data/release-0.3.0"
    pilot = new_pilot("polling", None, "--config", released / "advised.yaml")
    assert pilot.status()["policy"]["pool.prior"].keys() == {"memory", "cpus", "duration"}
    (row,) = json.loads(pilot.cli("fleet", "--json", "--by", "entry,factor", released / "lost.err").stdout)[
        "groups"
    ]
    assert (row["name"], row["pilots_lost"]) == ("gate / memory 1.25, cores 1", 1)
    with open(released / "usage.log") as log:
        assert json.loads(pilot.cli("site", "usage", "--json", stdin=log).stdout)["cpu_seconds"] == 30.5


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
@pytest.mark.parametrize("name", ["journal.jsonl", "glidein.err"])
def test_the_journal_and_the_packed_journal_open_whole(pilot, name, version):
    released = ROOT / f"tests/data/release-{version}"
    written = [json.loads(line)["report"] for line in (released / "journal.jsonl").read_text().splitlines()]
    shown = pilot.cli("history", "--json", "--journal", released / name).stdout
    assert list(map(json.loads, shown.splitlines())) == written
    total = json.loads(pilot.cli("fleet", "--json", released / name).stdout)["total"]
    assert (total["pilots"], total["outcomes"]) == (1, {"exited": 2, "memory_limit": 1})


def test_its_kernelspec_starts_a_kernel(released, pilot):
    with open(restored(released, "kernel.json", pilot)) as file:
        argv = [word.format(connection_file=pilot.directory / "old.json") for word in json.load(file)["argv"]]
    process = pilot.spawn(argv, stdout=subprocess.DEVNULL, env={"IPYTHONDIR": pilot.directory})

    def handles_the_warning():
        pids = [payload["pid"] for payload in pilot.status()["payloads"]]
        with open(f"/proc/{pids[0] if pids else 'self'}/status") as status:
            return pids and int(status.read().split("SigCgt:")[1].split()[0], 16) >> (signal.SIGUSR1 - 1) & 1

    wait_for(handles_the_warning, "the extension to load")
    assert process.poll() is None


@pytest.fixture
def installed(new_pilot, tmp_path):
    """A pilot that runs from a copy of the source, and a function that edits every file of that."""
    shutil.copytree(ROOT / "src/pilotcg", tmp_path / "pilotcg", ignore=shutil.ignore_patterns("__pycache__"))

    def replace(*pairs):
        for path in (tmp_path / "pilotcg").rglob("*.py"):
            text = path.read_text()
            for old, new in pairs:
                text = text.replace(old, new)
            path.write_text(text)
        for cache in list((tmp_path / "pilotcg").rglob("__pycache__")):
            shutil.rmtree(cache)

    command = [word.replace(str(ROOT / "src"), str(tmp_path)) for word in PILOTCG]
    return new_pilot("polling", command=command, start=False), replace


def test_payloads_are_adopted_and_reported_after_an_upgrade_under_them(installed):
    pilot, replace = installed
    (pilot.directory / "a.log").write_text("last words")
    quiet = pilot.start().resident(10, priority=3)
    runaway = pilot.launch(
        "trap:USR1 say:up await alloc:300:0.003 hold",
        warn_signal="USR1",
        on_warning="echo hooked",
        salvage=["a.log"],
    ).expect("up")
    replace(
        ('__version__ = "', '__version__ = "9'),
        ("    reaped_cpu: float", "    brand_new: int = 7\n    reaped_cpu: float"),
        (
            "close_all_but",
            "close_the_rest",
        ),  # a module that an old process loaded now would not fit the others
        ("printable(", "harmless("),
        ("import printable", "import harmless"),
        ("isharmless(", "isprintable("),
    )
    pilot.await_new_manager(pilot.signal_manager(signal.SIGKILL))
    status = pilot.status()
    assert status["version"].startswith("9") and [p["priority"] for p in status["payloads"]] == [3, 0]
    assert (runaway.go().outcome, runaway.output, quiet.go().outcome) == (
        "memory_limit",
        "got USR1\n",
        "exited",
    )
    assert "hooked" in runaway.stderr and "last words" in runaway.stderr
    assert [entry["report"] for entry in pilot.entries()] == [runaway.report, quiet.report]
    assert pilot.run(steps("exit:0")).outcome == "exited"


@pytest.mark.parametrize(("what", "version"), [("ledger", ledger.VERSION), ("plan", plan.VERSION)])
def test_a_manager_that_meets_a_later_format_says_so_once(installed, what, version):
    pilot, replace = installed
    replace((f"\nVERSION = {version}\n", "\nVERSION = 99\n"))
    run, status = pilot.start().resident(1), pilot.status()
    replace(("\nVERSION = 99\n", f"\nVERSION = {version}\n"))
    os.kill(status["manager_pid"], signal.SIGKILL)
    wait_for(lambda: not is_alive(status["watchdog_pid"]), "the watchdog to give up")
    assert pilot.log.count("format version 99") == 1 and ("plan" in what) == ("pilot's plan" in pilot.log)
    assert run.go().outcome == "exited"
