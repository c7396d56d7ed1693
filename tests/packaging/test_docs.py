"""What the manual shows, against what pilotcg does. test_distribution.py runs the first steps."""

import ast
import re

from support import ROOT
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


def test_the_job_owners_script_hears_its_warning_and_keeps_its_programs_status(pilot):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/job-owners.md").read_text(), re.DOTALL)[1]
    program = " ".join(steps("alloc:180:0.003 until:heard exit:3"))
    script = script.replace("./fit", program).replace(">&2'", ">heard'")
    run = pilot.run(["bash", "-c", script], 200, warn_signal="USR1")
    assert (run.code, [each["name"] for each in run.report["signalled"]]) == (3, ["bash"])
