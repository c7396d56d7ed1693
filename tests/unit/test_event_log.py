"""HTCondor's event logs."""

import io

import pytest
from support import MIB

from pilotcg.analysis import event_log, sample

TABLE = """\
\tPartitionable Resources :    Usage  Request Allocated
\t   Cpus                 :                 2         2
\t   Disk (KB)            :       25      100      3000
\t   Memory (MB)          :      900     2000      2048
"""
USAGE = "\t\tUsr 0 00:30:00, Sys 0 00:00:20  -  Run Remote Usage\n"
USAGE += "\t\tUsr 1 00:00:00, Sys 0 00:00:20  -  Total Remote Usage\n"
ENDED = f"Job terminated.\n\t(1) Normal termination (return value 0)\n{USAGE}{TABLE}"


def grew(mib):
    return f"Image size of job updated: 1\n\t{mib * 1024}  -  ResidentSetSize of job (KB)\n"


def log(*events, job="7.000"):
    return "".join(f"{code:03} ({job}.000) {time} {text.rstrip()}\n...\n" for code, time, text in events)


def runs(text):
    return [sample.run_of_job(job) for job in event_log.read(io.StringIO(text))]


@pytest.mark.parametrize(
    ("day", "next_day"),
    [("12/31", "01/01"), ("02/28", "03/01"), ("02/29", "03/01"), ("2024-02-28", "2024-02-29")],
)
def test_the_last_runs_series_replaces_the_assumed_shape(day, next_day):
    (run,) = runs(
        log(
            (1, f"{day} 20:00:00", "Job executing on host: <a>"),
            (6, f"{day} 20:05:00", grew(1500)),
            (4, f"{day} 20:06:00", f"Job was evicted.\n{USAGE}{TABLE}"),
            (1, f"{day} 23:30:00", "Job executing on host: <b>"),
            (6, f"{day} 23:30:10", grew(100)),
            (6, f"{next_day} 00:20:00", grew(900)),
            (5, f"{next_day} 00:30:00", ENDED),
        )
    )
    assert (run.request, run.cpus, run.seconds, run.cpu_seconds) == (2048 * MIB, 2, 3600, 1820)
    assert [run.most_between(age, age) / MIB for age in (10, 2700, 3000, 3600)] == [100, 100, 900, 900]


def test_each_ending_and_a_damaged_event_costs_only_its_job():
    began, then = (1, "05/24 10:00:00", "Job executing on host: <a>\n\tMemory = 1024"), "05/24 11:00:00"
    held = [
        (4, then, f"Job was evicted.\n{USAGE}{TABLE}"),
        (12, then, "Job was held.\n\tCode 21 Subcode 102"),
    ]
    stories = [
        [began, (5, then, ENDED.replace("value 0", "value 3"))],
        [began, (5, then, ENDED + "\t   GPUs : 1 1")],
        [(5, then, ENDED)],
        [began, (9, then, "Job was aborted.")],
        [began, *held, (9, then, "Job was aborted.")],
    ]
    text = "".join(log(*events, job=f"{n}.000") for n, events in enumerate(stories))
    cut = log(began, (5, then, ENDED), job="8.000")[:-12] + "\n"
    found = runs(text + cut + log(began, (5, then, ENDED)) + log(began, job="9.000"))
    assert [getattr(each, "is_killed", each) for each in found] == [
        *("failed", "gpu", "no_duration", "interrupted", True),
        *("unreadable", False, "interrupted"),
    ]
