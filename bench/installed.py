"""A launch by the `pilotcg` command that pip installs, beside BenchExec's `runexec` from the same environment."""

import json
import subprocess
import sys
from pathlib import Path

from costs import new_pilot, runexec_in_a_cgroup
from results import Results, spread

tools = Path(sys.argv[1]).absolute() / "bin"
commands = {
    "runexec": runexec_in_a_cgroup(str(tools / "runexec")),
    "pilotcg": [str(tools / "pilotcg"), "run", "--memory", "64", "--", "true"],
    "bare interpreter": [str(tools / "python"), "-c", "pass"],
    "interpreter with json": [str(tools / "python"), "-c", "import json"],
}
with new_pilot([str(tools / "pilotcg")]) as pilot:
    timer = [sys.executable, Path(__file__).with_name("launches.py"), "30", json.dumps(commands)]
    times = json.loads(pilot.spawn(timer, stdout=subprocess.PIPE, env={"PYTHONPATH": None}).communicate()[0])
ratios = {name: spread([a / b for a, b in zip(each, times["runexec"])]) for name, each in times.items()}
Results("installed").add("launch, over runexec's", ratios)
