"""`idle.py [COUNT]...`: the CPU and memory that pilotcg takes in polling mode, on `auto`, beside payloads that sleep."""

import sys
import time
from pathlib import Path

from costs import rollup
from results import Results
from support.pilots import Pilot

SETTLING_SECONDS, SECONDS = 40, 60


def cpu_seconds(pids):
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def crowd_of(count):
    policy = {"pool": {"overbook": "auto", "overbook_cpus": "auto"}}
    pilot = Pilot("polling", mib=16_384).start(policy, "--cpus", count, "--lifetime", "24h")
    for _ in range(count):
        pilot.launch(["sh", "-c", "echo up; read line"], 12_000 // count).expect("up")
    status = pilot.status()
    return pilot, [
        status["manager_pid"],
        status["watchdog_pid"],
        *(p["supervisor_pid"] for p in status["payloads"]),
    ]


results = Results("idle")
crowds = {count: crowd_of(count) for count in map(int, sys.argv[1:] or (8, 64, 256))}
time.sleep(SETTLING_SECONDS)
before = {count: cpu_seconds(pids) for count, (_, pids) in crowds.items()}
time.sleep(SECONDS)
for count, (_, pids) in crowds.items():
    results.add(
        f"{count} payloads, % of a core", round(100 * (cpu_seconds(pids) - before[count]) / SECONDS, 2)
    )
    keepers, supervisor = sum(rollup(pid)["rss"] for pid in pids[:2]), rollup(pids[2])["private"]
    results.add(f"{count} payloads, MiB", {"manager and watchdog": keepers, "a supervisor": supervisor})
for pilot, _ in crowds.values():
    pilot.close()
