"""`soak.py MODE COUNT`: the fault test at length. Descriptors and memory must stay flat."""

import contextlib
import os
import sys
from pathlib import Path

from results import Results
from support import IN_GUEST
from support.chaos import Chaos
from support.pilots import Pilot, Site
from support.slots import swap_device

from pilotcg.linux.files import counters

POLICY = {"pool": {"overbook": "auto", "on_shortage": "pause"}, "warning": {"grace": "1s"}}
ROUND = 250
# Under emulation a supervisor takes a second to start, so there a light client launches most payloads.
SUPERVISED = 6 if IN_GUEST else ROUND
mode, count = sys.argv[1], int(sys.argv[2])
results = Results(f"soak-{mode}")


def footprint(pid):
    rss = counters(Path(f"/proc/{pid}/status").read_text())["VmRSS"] / 1024
    return {"fds": len(os.listdir(f"/proc/{pid}/fd")), "MiB": round(rss, 1)}


with contextlib.ExitStack() as stack:
    if IN_GUEST:
        stack.enter_context(swap_device())
    pilot = stack.enter_context(Pilot(mode, mib=320, site=Site(POLICY) if mode == "admin" else None))
    if IN_GUEST:
        (pilot.slot.path / "memory.swap.max").write_text("max")
    pilot.start(POLICY)
    chaos, samples = Chaos(pilot, seed=2, large_mib=160), []
    for done in range(ROUND, count + 1, ROUND):
        # A restart would hide a leak, so in the second half only supervisors are struck.
        chaos.spares_the_keepers = done > count / 2
        names = [f"light{number}" for number in range(done - ROUND + SUPERVISED, done)]
        light = pilot.spawn([sys.executable, Path(__file__).with_name("churn.py"), pilot.state_dir, *names])
        chaos.run(payloads=SUPERVISED, at_once=3, blow_every=SUPERVISED // 3)
        assert light.wait() == 0
        chaos.check()
        assert all([report["outcome"] for report in chaos.journal[name]] == ["signaled"] for name in names)
        status = pilot.status()
        samples.append({key: footprint(status[f"{key}_pid"]) for key in ("manager", "watchdog")})
        totals = {key: status["totals"][key] for key in ("managers", "outcomes")}
        reports = [report for each in chaos.journal.values() for report in each]
        pauses, extra = (
            sum(each["pauses"] for each in reports),
            sum(each["class"] == "extra" for each in reports),
        )
        results.add(
            str(done), {**samples[-1], **totals, "blows": len(chaos.blows), "pauses": pauses, "extra": extra}
        )
    assert (pauses and extra) or not IN_GUEST
    first, last = samples[len(samples) * 6 // 10], samples[-1]
    for key in first:
        assert last[key]["fds"] <= first[key]["fds"] + 1 and last[key]["MiB"] <= first[key]["MiB"] + 1, (
            first,
            last,
        )
