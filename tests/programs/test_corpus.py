"""Real programs, with and without pilotcg. Add one whenever you think of a way in which it could differ."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support import MIB, wait_for
from support.pilots import Pilot, steps
from support.programs import CONDA, apptainer

from pilotcg.linux import proc

SOURCES = Path(__file__).with_name("sources")
PYTHON = "/usr/bin/python3"


class Program(NamedTuple):
    """It says `up` when it is ready, and ends after it finds the file `go`."""

    script: str
    hears: dict[str, list[str]]  # by signal: who must get it. Each says `heard` once.


def waiter(then=""):
    return f"{PYTHON} {SOURCES}/waiter.py {then}"


WAIT = "until [ -e go ]; do sleep 0.05; done"
CORPUS = {
    "a JVM": Program("exec java -cp $BUILT Waiter", {"USR1": [], "USR2": [], "TERM": []}),
    "a JVM that asked": Program("java -cp $BUILT Waiter USR1; echo $?", {"USR1": ["java"]}),
    "a JVM under a script that asked": Program(
        "trap 'echo heard' USR2; java -cp $BUILT Waiter & until wait; do :; done", {"USR2": ["bash"]}
    ),
    "Node": Program(f"node {SOURCES}/waiter.js", {"USR1": [], "USR2": []}),
    "Node that asked": Program(f"node {SOURCES}/waiter.js SIGUSR2; :", {"USR2": ["node"]}),
    "MPI": Program("mpiexec -n 2 $BUILT/ranks", {"USR1": ["ranks", "ranks"], "USR2": []}),
    "multiprocessing": Program(waiter("USR1 pool"), {"USR1": ["python3"]}),
    "make -j": Program(
        f"make -s -j2 -f {SOURCES}/Makefile WAITER={shlex.quote(waiter('USR1'))}", {"USR1": ["python3"]}
    ),
    "a pipeline": Program(
        f"{{ seq 5; {waiter('USR1')}; }} | stdbuf -oL tr 1-5 a-e", {"USR1": ["python3"], "USR2": []}
    ),
    "a script with an EXIT trap": Program(f"trap 'echo bye' EXIT; echo up; {WAIT}", {"USR1": []}),
    "a script with both traps": Program(
        f"trap 'echo bye' EXIT; trap 'echo heard' INT USR1; echo up; {WAIT}", {"USR1": ["bash"]}
    ),
    "a script with its trap in another file": Program(
        f"echo \"trap 'echo heard' USR1\" >traps\n. \"$PWD\"/traps; trap 'echo bye' EXIT; echo up; {WAIT}",
        {"USR1": ["bash"]},
    ),
    "xz, dd and xargs under a script that asked": Program(
        f"trap 'echo heard' USR1; exec 4>&1; {waiter()} 5>&1 >&4 | xz | xz -d | dd status=none | xargs -r &\n"
        "until wait; do :; done",
        {"USR1": ["bash"]},
    ),
    "sort and make alone": Program(
        f"exec 4>&1; make -s -f {SOURCES}/Makefile WAITER={shlex.quote(waiter())} 5>&1 >&4 | sort",
        {"USR1": [], "TERM": [], "XCPU": []},
    ),
    "timeout": Program(f"timeout 999 {waiter('TERM')}", {"TERM": ["python3"]}),
    "timeout alone": Program(f"timeout 999 {waiter()}", {"TERM": []}),
    "prmon": Program(
        f"{CONDA}/prmon --level critical --interval 1 -- {waiter('USR1')}", {"USR1": ["python3"]}
    ),
    "prmon alone": Program(f"{CONDA}/prmon --level critical --interval 1 -- {waiter()}", {"USR1": []}),
    "an unknown monitor": Program(f"$BUILT/ranks watch {waiter()}", {"USR1": []}),
    "fuse-overlayfs": Program(
        "mkdir -p low mount; echo kept >low/file; exec unshare -m bash -c "
        + shlex.quote(
            f"trap 'echo heard' TERM; fuse-overlayfs -f -o lowerdir=low mount 2>/dev/null & "
            f"until [ -e mount/file ]; do sleep 0.05; done; echo up; {WAIT}; cat mount/file; umount mount; wait"
        ),
        {"TERM": ["bash"]},
    ),
    "an unknown runtime under a script that asked": Program(
        "trap 'echo heard' USR1; $BUILT/ranks quit & until wait; do :; done", {"USR1": ["bash"]}
    ),
    "Apptainer": Program("$APPTAINER python3 /mnt/waiter.py USR1", {"USR1": ["python3"], "USR2": []}),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("built")
    subprocess.run(
        ["javac", "-nowarn", "-d", directory, SOURCES / "Waiter.java"], check=True, capture_output=True
    )
    subprocess.run(["mpicc", "-o", directory / "ranks", SOURCES / "ranks.c"], check=True)
    go = ["go", "build", "-o", directory / "holder", SOURCES / "holder.go"]
    subprocess.run(go, check=True, env={**os.environ, "GOCACHE": str(directory / "cache")})
    return directory


@pytest.fixture(scope="module")
def roomy():
    with Pilot("polling", mib=4096) as pilot:
        yield pilot.start({"warning": {"at": 0.5}})


def setting(pilot, built, directory, is_squashed=False):
    directory.mkdir()
    container = " ".join(apptainer(pilot, f"{directory}:/srv", f"{SOURCES}:/mnt", is_squashed=is_squashed))
    return {"cwd": directory, "env": {"BUILT": built, "APPTAINER": container}, "start_new_session": True}


@pytest.mark.parametrize("name", CORPUS)
def test_it_gives_the_same_output_and_status(roomy, built, tmp_path, name):
    command, results = ["bash", "-c", CORPUS[name].script], []
    for prefix in (
        [],
        [*roomy.command, "run", "--memory", "2G", "--warn-signal", next(iter(CORPUS[name].hears)), "--"],
    ):
        options = setting(roomy, built, tmp_path / str(len(prefix)))
        (options["cwd"] / "go").touch()
        done = roomy.call([*prefix, *command], **options)
        results.append((done.returncode, done.stdout, done.stderr))
    assert results[0] == results[1] and results[0][0] == 0 and "up\n" in results[0][1]


@pytest.mark.parametrize(
    ("name", "signal"), [(name, signal) for name in CORPUS for signal in CORPUS[name].hears]
)
def test_its_warning_reaches_whoever_asked_once_and_harms_nobody(roomy, built, tmp_path, name, signal):
    options, expected = setting(roomy, built, tmp_path / "job"), CORPUS[name].hears[signal]
    ballast = shlex.join(steps("until:grow alloc:520 until:go"))
    script = f"{ballast} >/dev/null & exec bash -c {shlex.quote(CORPUS[name].script)}"
    run = roomy.launch(["sh", "-c", script], 1000, warn_signal=signal, popen=options)
    while (line := run.line()) != "up":
        assert line, run.stderr
    (options["cwd"] / "grow").touch()
    wait_for(lambda: run.status["warnings"])
    for _ in expected:
        run.expect("heard")
    if not expected:  # nothing shows that no signal came, so wait until the supervisor is idle again
        wait_for(lambda: has_caught_up(run))
    (options["cwd"] / "go").touch()
    assert (run.wait().code, "heard" in run.output, run.stderr) == (0, False, "")
    assert [each["name"] for each in run.report["signalled"]] == expected


ASKING = "trap : USR1 USR2; {} & until wait; do :; done".format
HOLDERS = {
    "R": f"Rscript {SOURCES}/holder.R",
    "R under a script that asked": ASKING(f"Rscript {SOURCES}/holder.R"),
    "Go": "$BUILT/holder",
    "workers on shared memory": f"{PYTHON} {SOURCES}/holder.py",
    "Apptainer with a squashfs image": "$APPTAINER python3 /mnt/holder.py",
}
SHARED_BLOCK = 200 * MIB  # what holder.py makes


@pytest.mark.parametrize("name", HOLDERS)
def test_it_gives_the_same_result_at_93_percent_of_its_limit(pilot, built, tmp_path, name):
    command, options = (
        ["bash", "-c", HOLDERS[name]],
        setting(pilot, built, tmp_path / "job", is_squashed=True),
    )
    (options["cwd"] / "go").touch()
    plain = pilot.call(command, **options)
    for signal in ("USR1", "USR2"):
        (options["cwd"] / "go").unlink()
        run = pilot.launch(command, 400, warn_signal=signal, popen=options).expect("up")
        used = use_when_all_is_counted(pilot, run, SHARED_BLOCK if "holder.py" in HOLDERS[name] else 0)
        pilot.cli("resize", run.name, "--memory", used / 0.93 / MIB)
        wait_for(lambda run=run: run.status["warnings"] and has_caught_up(run))
        (options["cwd"] / "go").touch()
        assert (run.wait().code, f"up\n{run.output}", run.stderr) == (0, plain.stdout, plain.stderr)


def use_when_all_is_counted(pilot, run, shared):
    """Polling counts shared memory at its next exact measurement, and perhaps only against the pool.

    What is still uncounted may go to the payload, so it must be small beside the payload's own share.
    """
    processes = psutil.Process(run.process.pid).children(recursive=True)
    held = shared + 0.95 * sum(proc.proportional(each.pid)[0] for each in processes)

    def counted():
        status = pilot.status()
        assert status["pool"]["used"] < 300 * MIB
        return status["pool"]["used"] > max(held, 190 * MIB) and status["payloads"][0]["memory"]["used"]

    return wait_for(counted, f"{held // MIB} MiB to be counted")


def has_caught_up(run):
    return "sigtimedwait" in Path(f"/proc/{run.process.pid}/wchan").read_text()


def test_two_programs_that_asked_both_hear_it(pilot, tmp_path):
    for name in ("outer", "inner"):
        (tmp_path / f"{name}.py").write_text(f"""if True:
            import os, signal, subprocess, sys, time
            signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"{name}\\n"))
            child = sys.argv[1:] and subprocess.Popen(sys.argv[1:])
            while child and not os.path.exists("ready"): time.sleep(0.05)
            open("ready", "w").close()
            held = b"x" * ({260 * (name == "inner")} << 20)
            while not os.path.exists("go"): time.sleep(0.05)
        """)
    command = [PYTHON, "outer.py", PYTHON, "inner.py"]
    run = pilot.launch(command, 295, warn_signal="USR1", popen={"cwd": tmp_path})
    assert {run.line(), run.line()} == {"outer", "inner"}
    (tmp_path / "go").touch()
    assert (run.wait().code, run.output) == (0, "")


def test_the_owner_can_name_who_gets_it(pilot, tmp_path):
    ballast = shlex.join(steps("await alloc:80 until:go"))
    script = f"trap 'echo script' USR1; {waiter('USR1')} & {ballast} <&0 & until wait; do :; done"
    for target, heard in (("main", "script"), ("waiter.py", "heard")):
        (directory := tmp_path / target).mkdir()
        run = pilot.launch(
            ["bash", "-c", script], 95, warn_signal="USR1", warn_target=target, popen={"cwd": directory}
        )
        run.expect("up").go().expect(heard)
        (directory / "go").touch()
        assert (run.wait().code, run.output) == (0, "")
