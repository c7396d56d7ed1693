"""How long a negotiation cycle takes in a large pool, without pilotcg's glideins and with them."""

import os
import re
import statistics
import time

from results import Results
from support import wait_for
from support.condor import VERSION, Glidein, Job, ads, condor

SLOTS, JOBS, CYCLES = 2000, 1000, 5
SITE = """
NEGOTIATOR_INTERVAL = 5
NEGOTIATOR_UPDATE_AFTER_CYCLE = true
NEGOTIATOR_CONSIDER_PREEMPTION = false
MAX_CONCURRENT_UPLOADS_PER_USER = 0
NEGOTIATOR_DEBUG = D_SUB_SECOND
MAX_NEGOTIATOR_LOG = 0
"""
REQUEUED = (
    '+LastPublicClaimId = "<127.0.0.1:1>#1798000000#$(Process)#..."\n+LastJobStatus = 2\nrequest_cpus = 2'
)


def copy_slot(ad, count, first):
    """Each copy has one free core."""
    ad = re.sub(r"(?m)^(Name|Machine|Cpus|IS_GLIDEIN|LastHeardFrom|Updates\w+) = .*\n", "", ad.strip() + "\n")
    copies = (f'Name = "slot1@n{i}"\nMachine = "n{i}"\nCpus = 1\n{ad}\n' for i in range(first, first + count))
    condor("condor_advertise", "-tcp", "-multiple", "UPDATE_STARTD_AD", input="".join(copies))


def cycles():
    with open("/srv/site/log/NegotiatorLog") as log:
        marks = re.findall(r"(\d+):(\d+):([\d.]+) -+ (Started|Finished) Negotiation", log.read())
    times = [(int(h) * 3600 + int(m) * 60 + float(s), what) for h, m, s, what in marks]
    return [end - start for (start, _), (end, what) in zip(times, times[1:]) if what == "Finished"]


def measure():
    seen = len(cycles()) + 2  # the schedd learns what is significant in the first
    wait_for(lambda: time.sleep(1) or len(cycles()) >= seen + CYCLES, patience=900)
    clusters = set(condor("condor_q", "-af", "AutoClusterId").split())
    return {"seconds": round(statistics.median(cycles()[seen:]), 3), "autoclusters": len(clusters)}


def main():
    os.environ["SITE_CONFIG"], slots = SITE, {}
    for name, how in {"plain": {"before": "true"}, "pilotcg": {"PILOTCG_OVERBOOK_CPUS": "auto"}}.items():
        with Glidein(mib=16000, GLIDEIN_CPUS=8, **how) as glidein:
            wait_for(lambda name=name, slot=glidein.main_slot: name == "plain" or "PilotcgMode" in slot())
            slots[name] = condor("condor_status", "-long", "-constraint", "PartitionableSlot")
    copy_slot(slots["plain"], SLOTS, 0)
    Job(["/bin/true"], 128, REQUEUED, count=JOBS)
    results = Results("negotiation")
    results.add("HTCondor", ".".join(map(str, VERSION)))
    results.add("without pilotcg", measure())
    for count in (1, SLOTS // 10, SLOTS):
        copy_slot(slots["pilotcg"], count, 0)
        assert len(ads("condor_status", "-attributes", "Name")) >= SLOTS
        results.add(f"with it in {count} slots", measure())


if __name__ == "__main__":
    main()
