"""`churn.py STATE_DIR NAME...`: a light stand-in for supervisors, which starts and ends one payload after another."""

import os
import signal
import sys

from pilotcg.wire import client

state_dir, *names = sys.argv[1:]
for name in names:
    pid = os.posix_spawn("/bin/sleep", ["sleep", "infinity"], {})
    demand = {"name": name, "memory": 8 << 20, "cpus": 1, "priority": 9, "wait": 600, "waited": 0}
    admitted = client.ask(state_dir, {"op": "launch", "pid": pid, **demand}, patience=600)
    os.kill(pid, signal.SIGTERM)
    os.waitpid(pid, 0)
    ending = {"signal": int(signal.SIGTERM), "cpu_seconds": 0, "salvaged": []}
    client.ask(state_dir, {"op": "finish", "id": admitted["id"], **ending}, patience=600)
