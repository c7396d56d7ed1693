"""`crowd.py SOCKET`: a light stand-in for many supervisors. Each line read is a number of idle payloads to have."""

import os
import resource
import sys

from pilotcg.wire import client, protocol

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
connections = []
for line in sys.stdin:
    while len(connections) < int(line):
        pid = os.posix_spawn(
            "/bin/sleep", ["sleep", "infinity"], {}, file_actions=[(os.POSIX_SPAWN_CLOSE, 1)]
        )
        connections.append(client.Connection(sys.argv[1]))
        request = {"op": "launch", "pid": pid, "name": "idle", "memory": 4 << 20, "cpus": 1, "priority": 0}
        assert "id" in protocol.checked(connections[-1].exchange({**request, "wait": 0, "waited": 0}))
    print("done", flush=True)
