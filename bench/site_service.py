"""In the guest: what the site service and its managers cost a node, beside as many ended pilots as it keeps."""

import contextlib
import os
import time
from pathlib import Path

from costs import rollup
from results import Results
from support.pilots import Pilot, Site

from pilotcg.site import pilots

PILOTS, SECONDS = 8, 60


def cpu_share(pids):
    def used():
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9

    before = used()
    time.sleep(SECONDS)
    return round(100 * (used() - before) / SECONDS, 2)


site, results = Site(), Results("site")
for uid in range(1600):
    os.mkdir(f"{pilots.DIRECTORIES}/{5000 + uid // 8}-{uid}")
time.sleep(15)
results.add("ended pilots that are kept, of 1600", len(pilots.directories()))
results.add("service without pilots, % of a core", cpu_share([site.process.pid]))
with contextlib.ExitStack() as stack:
    running = [stack.enter_context(Pilot("admin", mib=200, site=site)).start() for _ in range(PILOTS)]
    keepers = [running[0].status()[key] for key in ("manager_pid", "watchdog_pid")]
    results.add(f"service with {PILOTS} pilots, % of a core", cpu_share([site.process.pid]))
    results.add("one idle manager and watchdog, % of a core", cpu_share(keepers))
    results.add("MiB", {"service": rollup(site.process.pid), "keepers": [rollup(pid) for pid in keepers]})
site.stop()
