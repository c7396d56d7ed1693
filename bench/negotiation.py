"""How long a negotiation cycle takes in a large pool, without pilotcg's glideins and with them."""

import os
import re
import statistics
import time

from results import Results, spread
from support import wait_for
from support.condor import VERSION, Glidein, Job, ads, condor

SLOTS, JOBS, ROUNDS, CYCLES = 2000, 1000, 20, 3
RUNNING = 7  # of a glidein's 8 cores
SITE = """
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 0
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_UPDATE_AFTER_CYCLE = true
NEGOTIATOR_CONSIDER_PREEMPTION = false
MAX_CONCURRENT_UPLOADS_PER_USER = 0
NEGOTIATOR_DEBUG = D_SUB_SECOND
MAX_NEGOTIATOR_LOG = 0
"""
ADDRESS = 'MyAddress = "<127.0.0.1:1>"\nStartdIpAddr = "<127.0.0.1:1>"\n'
REQUEUED = (
    '+LastPublicClaimId = "<127.0.0.1:1>#1798000000#$(Process)#..."\n+LastJobStatus = 2\nrequest_cpus = 2'
)


def busy_glideins_slots(**how):
    """The ads of a glidein that has one free core: its partitionable slot, and then those of its jobs."""
    with Glidein(mib=16000, GLIDEIN_CPUS=RUNNING + 1, config="UPDATE_INTERVAL = 5", **how) as glidein:
        Job("hold", 1024, count=RUNNING).await_event("Job executing", times=RUNNING)
        wait_for(lambda: sum(slot["Activity"] == "Busy" for slot in glidein.slots()) == RUNNING)
        wait_for(lambda: glidein.main_slot().get("PilotcgPayloads", RUNNING) == RUNNING)
        text = condor("condor_status", "-long", "-constraint", "IS_GLIDEIN")
    wait_for(lambda: not ads("condor_q"), "its jobs to leave the queue")
    text = re.sub(
        r"(?m)^(Name|Machine|MyAddress|StartdIpAddr|IS_GLIDEIN|LastHeardFrom|Updates\w+) = .*\n", "", text
    )
    return sorted(text.strip().split("\n\n"), key=lambda ad: "PartitionableSlot = true" not in ad)


def advertise(slots, count):
    """Copies of these, in turn, take the first `count` places in the pool."""
    copies = (
        f'Name = "slot1@n{i}"\nMachine = "n{i}"\n{ADDRESS}{slots[i % len(slots)]}\n\n' for i in range(count)
    )
    condor("condor_advertise", "-tcp", "-multiple", "UPDATE_STARTD_AD", input="".join(copies))
    assert (
        len(ads("condor_status", "-attributes", "Name", "-constraint", 'regexp("^n[0-9]", Machine)')) == SLOTS
    )


def cycles():
    with open("/srv/site/log/NegotiatorLog") as log:
        marks = re.findall(r"(\d+):(\d+):([\d.]+) -+ (Started|Finished) Negotiation", log.read())
    times = [(int(h) * 3600 + int(m) * 60 + float(s), what) for h, m, s, what in marks]
    return [end - start for (start, _), (end, what) in zip(times, times[1:]) if what == "Finished"]


def measure():
    seen = len(cycles()) + 2  # the schedd learns what is significant in the first
    wait_for(lambda: time.sleep(1) or len(cycles()) >= seen + CYCLES, patience=900)
    assert len(set(condor("condor_q", "-af", "AutoClusterId").split())) == 1
    return statistics.median(cycles()[seen : seen + CYCLES])


def main():
    os.environ["SITE_CONFIG"] = SITE
    plain = busy_glideins_slots(before="true")
    ours = busy_glideins_slots(PILOTCG_OVERBOOK="auto", PILOTCG_OVERBOOK_CPUS="auto")
    Job(["/bin/true"], 128, REQUEUED, count=JOBS)
    results = Results("negotiation")
    results.add("HTCondor", ".".join(map(str, VERSION)))
    for pool, slots in {"whole glideins": RUNNING + 1, "partitionable slots only": 1}.items():
        seconds = {0: [], SLOTS // 10: [], SLOTS: []}
        for _ in range(ROUNDS):  # the machine's speed drifts, so only neighbours in time are compared
            for count, found in seconds.items():
                advertise((ours if count else plain)[:slots], count or SLOTS)
                found.append(measure())
        results.add(f"{pool}, seconds without pilotcg", spread(seconds[0]))
        for count in (SLOTS // 10, SLOTS):
            ratios = [mixed / alone for mixed, alone in zip(seconds[count], seconds[0])]
            results.add(f"{pool}, ratio with pilotcg in {count} slots", spread(ratios))


if __name__ == "__main__":
    main()
