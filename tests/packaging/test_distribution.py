"""The wheel, a git URL, the tarball, and the glidein scripts that use it."""

import os
import re
import subprocess
import sys
import tarfile

import psutil
import pytest
from support import MIB, PATIENCE, ROOT, glidein, is_alive, wait_for
from support.programs import CONDA


@pytest.fixture
def node(new_pilot):
    return new_pilot("polling", start=False)


@pytest.fixture(scope="module", autouse=True)
def tarball():
    """scripts/test builds it afresh, for the guests too."""
    if not glidein.TARBALL.exists():
        subprocess.run([ROOT / "scripts/build-tarball", glidein.TARBALL], check=True)


def shape_of(line):
    """Without the figures, which differ from run to run."""
    return re.sub(r"[-\d#.: ]+", " ", line).strip()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_first_steps(node, tmp_path, source):
    """As its reader does, it types each block of commands, and waits for the output that the page shows."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
        )
        (requirement,) = tmp_path.glob("pilotcg-*.whl")
    page = (
        (ROOT / "docs/first-steps.md")
        .read_text()
        .replace("install --quiet .", f"install --quiet {requirement}")
    )
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    with open(screen := tmp_path / "screen", "w") as output:
        variables = {"HOME": tmp_path, "TMPDIR": tmp_path, "PATH": path, "PYTHONPATH": None, "COLUMNS": 100}
        variables["PYTHONUNBUFFERED"] = (
            None  # or print() writes a line in two parts, and the payloads' lines mix
        )
        shell = node.spawn(
            ["bash"], env=variables, stdin=subprocess.PIPE, stdout=output, stderr=output, bufsize=0
        )
    for kind, text in re.findall(r"```(sh|text)\n(.*?)```", page, re.DOTALL):
        if kind == "sh":
            shell.stdin.write(text.encode())
            continue
        shapes = set(map(shape_of, text.splitlines())) - {""}
        try:
            wait_for(
                lambda s=shapes: s <= set(map(shape_of, screen.read_text().splitlines())), text, 3 * PATIENCE
            )
        except AssertionError as error:
            pytest.fail(f"{error}\nThe screen shows:\n{screen.read_text()}")
    shell.communicate(b"command -v pilotcg\n", PATIENCE)
    assert screen.read_text().endswith(f"{tmp_path}/pilotcg-env/bin/pilotcg\n")


def test_the_tarball_is_small_and_serves_every_architecture():
    with tarfile.open(glidein.TARBALL) as archive:
        starts = {archive.extractfile(member).read(4) for member in archive if member.isfile()}
    assert glidein.TARBALL.stat().st_size < 5_000_000 and b"\x7fELF" not in starts


def test_the_tarball_moves_and_a_jobs_environment_cannot_break_it(node):
    glidein.prepare(node.directory)
    (node.directory / "pilotcg").rename(moved := node.directory / "moved here")
    (node.directory / "link").symlink_to(moved / "bin/pilotcg")
    for name in ("json.py", "python3"):
        (node.directory / name).write_text("#!/bin/sh\nexit 99\n")
        (node.directory / name).chmod(0o755)
    hostile = {"PYTHONPATH": str(node.directory), "PYTHONHOME": "/nowhere", "PATH": str(node.directory)}
    node.command = [str(node.directory / "link")]
    run = node.start(env=hostile).run(["/usr/bin/printenv", *hostile], popen={"env": hostile})
    assert run.output.splitlines() == list(hostile.values())
    assert "1 exited" in node.cli("status", env=hostile).stdout


def test_it_runs_on_conda_forges_python(node):
    glidein.prepare(node.directory)
    node.command = [str(node.directory / "pilotcg/bin/pilotcg")]
    node.environment["PILOTCG_PYTHON"] = str(CONDA / "python")
    (node.directory / "a.log").write_text("last words")
    run = node.start().run("trap:USR1 alloc:300:0.003 hold", warn_signal="USR1", salvage=["a.log"])
    assert (run.outcome, run.output) == ("memory_limit", "got USR1\n") and "last words" in run.stderr
    assert os.readlink(f"/proc/{node.status()['manager_pid']}/exe").startswith(str(CONDA))


def set_up(node, **attributes):
    glidein.prepare(
        node.directory, **{"GLIDEIN_STARTUP_PID": os.getpid(), "GLIDEIN_MaxMemMBs": 1000, **attributes}
    )
    node.state_dir = node.directory / "pilotcg-state"
    done = node.call([str(ROOT / "scripts/glidein/pilotcg_setup.sh"), "glidein_config", "client"])
    return (
        done.returncode,
        (node.directory / "otrb_output.xml").read_text(),
        glidein.attributes_of(node.directory),
    )


@pytest.mark.parametrize(
    ("attributes", "memory"),
    [
        ({"GLIDEIN_OVERLOAD_MEMORY": 1.25}, 1000),
        ({"PILOTCG_POLICY": "../../config/pilot.yaml"}, 1250),
        ({"GLIDEIN_OVERLOAD_MEMORY": 1.25, "GLIDEIN_OVERLOAD_ENABLED": "True"}, 1250),
        (
            {"GLIDEIN_OVERLOAD_MEMORY": 1.25, "GLIDEIN_OVERLOAD_ENABLED": "True", "PILOTCG_OVERBOOK": 1.5},
            1500,
        ),
        ({"GLIDEIN_OVERLOAD_MEMORY": 0.8, "GLIDEIN_OVERLOAD_ENABLED": "True"}, 800),
        ({"GLIDEIN_OVERLOAD_MEMORY": 1.25, "GLIDEIN_OVERLOAD_ENABLED": "100%"}, 1250),
        ({"GLIDEIN_OVERLOAD_MEMORY": 1.25, "GLIDEIN_OVERLOAD_ENABLED": "0%"}, 1000),
        ({"PILOTCG_PYTHON": f"/no/python3.6:/bin/false, {sys.executable}", "PILOTCG_ROLLOUT": "100%"}, 1000),
    ],
)
def test_the_glidein_scripts_count_the_factor_once_and_clean_up(node, attributes, memory):
    status, result, config = set_up(node, PILOTCG_JOURNAL_DIR=node.directory / "kept", **attributes)
    assert (status, result, config["PILOTCG_MODE"]) == (
        0,
        f"-ok pilotcg_setup.sh mode polling memory {memory}\n",
        "polling",
    )
    assert f"\nMEMORY = {memory}\n" in (node.directory / "condor_config.d/90-pilotcg.config").read_text()

    job = [
        str(node.directory / "condor_config.d/pilotcg.d/job-wrapper"),
        "printenv",
        "THEIR_WRAPPER_RAN",
        "PILOTCG_MODE",
    ]
    assert (
        node.call(job, env={"_CONDOR_MACHINE_AD": ROOT / "tests/data/machine.ad"}).stdout == "yes\npolling\n"
    )
    manager = node.status()["manager_pid"]
    cleanup = node.directory / ".gwms.d/exec/cleanup/pilotcg_cleanup.sh"
    stderr = node.call([str(cleanup), str(node.directory / "glidein_config")], cwd=cleanup.parent).stderr
    (node.directory / "job.err").write_text(stderr)
    assert "1 exited" in stderr and "1 exited" in node.cli("fleet", "job.err").stdout
    assert not is_alive(manager)
    assert "1 exited" in node.cli("history", "--journal", next((node.directory / "kept").iterdir())).stdout


@pytest.mark.parametrize(
    "obstacle",
    [{"PILOTCG_PYTHON": "/bin/false"}, {"PILOTCG_WANT_MODE": "admin"}, {"PILOTCG_DIR": "/nowhere"}],
)
def test_without_pilotcg_the_glidein_goes_on_and_overbooks_nothing(node, obstacle):
    status, result, config = set_up(
        node, GLIDEIN_OVERLOAD_MEMORY=1.25, GLIDEIN_OVERLOAD_ENABLED="True", **obstacle
    )
    assert (status, result, config["GLIDEIN_OVERLOAD_MEMORY"]) == (0, "-ok pilotcg_setup.sh mode none\n", "1")
    assert not list((node.directory / "condor_config.d").iterdir())
    assert (config["PilotcgMode"], config["GLIDEIN_OVERLOAD_CPUS"]) == ("none", "1")
    assert re.search("no Python 3.9|site service|there is no /nowhere", config["PilotcgProblems"])
    assert "PilotcgProblems S - + N Y -" in (node.directory / "condor_vars.lst").read_text()


def test_the_operator_may_keep_the_overload_without_pilotcg(node):
    _, _, config = set_up(
        node, PILOTCG_DIR="/no'where", PILOTCG_KEEP_OVERLOAD="True", GLIDEIN_OVERLOAD_MEMORY=2
    )
    assert config["GLIDEIN_OVERLOAD_MEMORY"] == "2" and "'" not in config["PilotcgProblems"]


def test_a_glideinwms_without_the_switch_always_overloads(node):
    (node.directory / "signature.sha1").write_text(
        "294d224d3c0c20b661b3b9f86429c3552fe88385  glidein_memory_setup.p1.sh\n"
    )
    assert set_up(node, GLIDEIN_OVERLOAD_MEMORY=1.25)[1].endswith("memory 1250\n")


def test_estimated_memory_is_one_cores_share_of_the_node(node):
    set_up(node, GLIDEIN_MaxMemMBs="", GLIDEIN_MaxMemMBs_Estimate="True")
    pool = node.status()["pool"]
    assert (pool["allocation"] // MIB, pool["cpus"]) == (
        psutil.virtual_memory().total // MIB // os.cpu_count(),
        1,
    )


def test_a_pilot_outside_the_rollout_is_the_baseline(node):
    _, _, config = set_up(
        node, PILOTCG_ROLLOUT="0%", GLIDEIN_OVERLOAD_MEMORY=2, GLIDEIN_OVERLOAD_ENABLED="True"
    )
    assert node.status()["observing"] and config["GLIDEIN_OVERLOAD_MEMORY"] == "1"


def test_the_factor_for_cores_counts_once(node):
    set_up(node, GLIDEIN_CPUS=4, GLIDEIN_OVERLOAD_CPUS=1.5, GLIDEIN_OVERLOAD_ENABLED="True")
    assert (node.status()["pool"]["cpus"], node.status()["pool"]["overbook_cpus"]) == (4, 1.5)
    assert "\nGLIDEIN_CPUS = 6\n" in (node.directory / "condor_config.d/90-pilotcg.config").read_text()


def test_an_attribute_makes_the_glidein_observe(node):
    status, _, _ = set_up(node, PILOTCG_OBSERVE="True", PILOTCG_OVERBOOK=1.5)
    assert status == 0 and node.status()["observing"]
    fragment = (node.directory / "condor_config.d/90-pilotcg.config").read_text()
    assert not re.search("MEMORY|CGROUP|START =|WORKLIFE", fragment)


def test_unless_the_operator_made_it_required(node):
    status, result, _ = set_up(node, PILOTCG_REQUIRED="True", PILOTCG_WANT_MODE="admin")
    assert status == 1 and result.startswith("-error pilotcg_setup.sh WN_Resource")


@pytest.mark.parametrize(
    ("attributes", "lifetime"),
    [
        ({"GLIDEIN_Max_Walltime": 86_400}, 85_900),
        ({"GLIDEIN_Retire_Time": 3600, "GLIDEIN_Job_Max_Time": 7200}, 10_800),
        ({"GLIDEIN_Retire_Time": 3600}, None),
    ],
)
def test_the_lifetime_is_the_glideins(node, attributes, lifetime):
    assert set_up(node, **attributes)[0] == 0 and node.status()["pool"]["lifetime"] == lifetime


FACTORYS = {"GLIDEIN_OVERLOAD_MEMORY": 1.25, "GLIDEIN_OVERLOAD_CPUS": 1.25}


@pytest.mark.parametrize(
    ("enabled", "attributes", "factors", "source"),
    [
        ("False", {}, (1, 1), "factory off"),
        ("False", {"PILOTCG_OVERBOOK": 3, "GLIDEIN_OVERLOAD_MEMORY": "1.0"}, (1, 1), "factory off"),
        ("False", {"PILOTCG_OVERRIDE_FACTORY": "True"}, (2, 1.5), "policy"),
        ("False", FACTORYS, (2, 1.5), "policy"),  # drawn, and not pinned
        ("True", FACTORYS, (2, 1.5), "policy"),
        ("True", {**FACTORYS, "PILOTCG_OVERBOOK": 3}, (3, 1.5), "attribute"),
        ("True", {**FACTORYS, "PILOTCG_POLICY": ""}, (1.25, 1.25), "factory"),
    ],
)
def test_a_factorys_off_holds_and_the_policy_beats_its_factors(node, enabled, attributes, factors, source):
    (policy := node.directory / "policy.yaml").write_text("pool: {overbook: 2, overbook_cpus: 1.5}")
    _, _, config = set_up(
        node, **{"PILOTCG_POLICY": policy, "GLIDEIN_OVERLOAD_ENABLED": enabled, **attributes}
    )
    pool = node.status()["pool"]
    assert ((pool["overbook"], pool["overbook_cpus"]), config["PilotcgOverbookSource"]) == (factors, source)
    assert config["GLIDEIN_OVERLOAD_CPUS"] == ("1.25" if source == "factory" else "1")


@pytest.mark.parametrize("how", [{"PILOTCG_OBSERVE": "True"}, {}], ids=["attribute", "policy"])
def test_observing_keeps_the_pools_factors_where_pilotcg_cannot_start(node, how):
    (policy := node.directory / "policy.yaml").write_text("" if how else "observe: true\n")
    _, _, config = set_up(node, PILOTCG_PYTHON="/bin/false", PILOTCG_POLICY=policy, **FACTORYS, **how)
    assert [config[name] for name in ("PilotcgMode", *FACTORYS)] == ["none", "1.25", "1.25"]
