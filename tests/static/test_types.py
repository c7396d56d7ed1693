"""A misspelling in anything that crosses a process boundary fails `mypy --strict`."""

import shutil
import subprocess
import sys

from support import ROOT

MISSPELLINGS = [
    ("manager/core/admission.py", 'request["memory"],', 'request["memroy"],'),
    ("manager/access.py", '== "admin"', '== "admn"'),
    ("manager/core/inspector.py", 'kill(state, payload, "stall")', 'kill(state, payload, "stal")'),
    ("manager/core/reporting.py", '"oom_kills":', '"oomkills":'),
    ("supervisor/supervise.py", '["waited"]', '["wated"]'),
    ("supervisor/unattended.py", '"memory_limit", "own_limit"', '"memory_limit", "own_limt"'),
    ("payload.py", 'reply["evicting"]', 'reply["evicted"]'),
    ("pilot.py", '"op": "resize"', '"op": "resise"'),
    ("startup/launch.py", 'plan["directory"]', 'plan["home"]'),
]


def test_each_misspelling_is_found(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    for name, right, wrong in MISSPELLINGS:
        path = tmp_path / "src/pilotcg" / name
        assert right in path.read_text(), name
        path.write_text(path.read_text().replace(right, wrong))
    command = [sys.executable, "-m", "mypy", "--strict", "src"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert [name for name, _, _ in MISSPELLINGS if f"src/pilotcg/{name}:" not in found] == []
