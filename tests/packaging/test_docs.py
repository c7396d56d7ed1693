"""What the manual shows, against what pilotcg does. test_distribution.py runs the first steps."""

import ast
import re
import sys

from support import MIB, ROOT
from support.pilots import steps


def test_each_message_on_the_page_for_trouble_is_one_that_pilotcg_has():
    nodes = (node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    texts += [
        (ROOT / "scripts" / name).read_text() for name in ("glidein/pilotcg_setup.sh", "tarball-launcher")
    ]
    rows = re.findall(r"^\| (.*?) \|.*\|.*\|$", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quoted = [words for row in rows for words in re.findall(r"`(.*?)`", row) if words.count(" ") > 1]
    assert len(quoted) > 80 and [words for words in quoted if not any(words in text for text in texts)] == []


def example(language, words):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/job-owners.md").read_text(), re.DOTALL)
    return next(block for block in blocks if words in block)


def test_the_job_owners_script_keeps_the_status_of_a_program_that_ends_during_its_trap(pilot):
    program = " ".join(steps("alloc:180:0.003 until:heard exit:3"))
    trap = "touch heard; while kill -0 $! 2>/dev/null; do sleep 0.1; done"
    script = example("sh", "trap").replace("./fit", program).replace('echo "nearly out of memory" >&2', trap)
    run = pilot.run(["bash", "-c", script], 200, warn_signal="USR1")
    assert (run.code, [each["name"] for each in run.report["signalled"]]) == (3, ["bash"])


def test_the_job_owners_checkpoint_is_saved_under_a_plain_script(pilot):
    work = "import time\nevents, analyse = range(900), lambda _: time.sleep(0.01) or b'x' * 2**19 + b'y'\n"
    (pilot.directory / "fit.py").write_text(work + example("python", "sys.exit(85)"))
    run = pilot.run(
        ["bash", "-c", f"mkdir job; cd job; {sys.executable} ../fit.py; exit $?"], 100, warn_signal="USR1"
    )
    assert run.code == 85, run.stderr
    assert (pilot.directory / "job/state").stat().st_size > 70 * MIB


def test_the_owner_is_told_what_went_wrong_with_a_target_or_a_salvage(pilot):
    (pilot.directory / "a.log").touch()
    flags = {"warn_signal": "USR1", "salvage": ["a.log", "*.log, *.txt"]}
    told = pilot.run("alloc:300:0.01 hold", 64, warn_target="fit", **flags).stderr
    assert all(words in told for words in ("was named fit", "a.log is empty", "repeat --salvage"))
    assert "had no handler" in pilot.run("alloc:300:0.01 hold", 64, warn_target="main", **flags).stderr


def test_a_startd_gets_its_factor_whole_and_no_configuration_in_an_unnamed_directory(new_pilot):
    pilot = new_pilot("polling", {"pool": {"overbook": 1.25}})
    assert "PilotcgOverbook = 1.25\n" in pilot.cli("status", "--classad").stdout
    assert "CONFIG_DIR is empty" in pilot.cli("htcondor", "configure", "", expect=2).stderr
