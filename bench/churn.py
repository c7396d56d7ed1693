"""`churn.py STATE_DIR NAME...`: a light stand-in for supervisors, which starts and ends payloads in pairs.

They come as a startd's do, and only one fits the allocation. In every other pair the extra one outlasts it, and moves up.
"""

import os
import signal
import sys

from pilotcg.wire import client

state_dir, *names = sys.argv[1:]


def start(name):
    pid = os.posix_spawn("/bin/sleep", ["sleep", "infinity"], {})
    demand = {"name": name, "memory": 170 << 20, "cpus": 1, "priority": 9, "is_claimed": True}
    return pid, client.ask(state_dir, {"op": "launch", "pid": pid, **demand}, patience=600)["id"]


def end(pid, id):
    os.kill(pid, signal.SIGTERM)
    os.waitpid(pid, 0)
    ending = {"signal": int(signal.SIGTERM), "cpu_seconds": 0, "salvaged": []}
    client.ask(state_dir, {"op": "finish", "id": id, **ending}, patience=600)


for first in range(0, len(names), 2):
    pair = [start(name) for name in names[first : first + 2]]
    for payload in reversed(pair) if first % 4 else pair:
        end(*payload)
