"""`launches.py ROUNDS JSON` times each named command in turns, so that drift hits them all alike."""

import json
import subprocess
import sys
import time

rounds, commands = int(sys.argv[1]), json.loads(sys.argv[2])
times = {name: [] for name in commands}
for _ in range(rounds + 2):
    for name, command in commands.items():
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stdin=subprocess.DEVNULL)
        times[name].append(time.perf_counter() - start)
print(json.dumps({name: values[2:] for name, values in times.items()}))  # the first two fill caches
