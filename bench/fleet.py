"""`fleet` over 10,000 pilots' logs with a million payloads."""

import json
import random
import resource
import subprocess
import tempfile
from pathlib import Path

from results import Results, seconds_for
from support import ROOT, fleets
from support.pilots import PILOTCG

PILOTS, PAYLOADS_EACH, OTHER_LINES = 10_000, 100, 1000


def real_entries():
    """Entries as a manager wrote them, with their whole timelines, and profiles of full length."""
    dice = random.Random(1)
    samples = list(
        map(json.loads, (ROOT / "tests/data/release-0.1.0/journal.jsonl").read_text().splitlines())
    )
    samples = [each for each in samples if each["report"]["outcome"] != "refused"]  # those are no payloads
    for _ in range(PAYLOADS_EACH):
        profile = [[round(dice.uniform(0, 3600), 1), dice.randrange(2**31)] for _ in range(32)]
        yield {"owner": f"user{dice.randrange(500)}", **dice.choice(samples), "profile": sorted(profile)}


def write_logs(directory):
    lines = [json.dumps(each, separators=(",", ":")).encode() + b"\n" for each in real_entries()]
    for number in range(PILOTS):
        pilot = fleets.summary(
            number, f"site{number % 99}", ("1", "auto")[number % 2], outcomes={"exited": PAYLOADS_EACH}
        )
        (directory / f"job.{number}.0.err").write_bytes(fleets.log_of_lines(pilot, lines, OTHER_LINES // 2))


with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryFile() as output:
    write_logs(Path(logs))
    seconds = seconds_for(
        lambda: subprocess.run([*PILOTCG, "fleet", "--json", logs], stdout=output, check=True)
    )
    output.seek(0)
    found, usage = json.load(output), resource.getrusage(resource.RUSAGE_CHILDREN)
    assert found["total"]["payloads"] == PILOTS * PAYLOADS_EACH and not found["entries_left_out"]
    results = Results("fleet")
    results.add("logs, MiB", sum(path.stat().st_size for path in Path(logs).iterdir()) >> 20)
    results.add("seconds", round(seconds, 1))
    results.add("CPU seconds", round(usage.ru_utime + usage.ru_stime, 1))
    results.add("peak RSS, MiB", usage.ru_maxrss >> 10)
