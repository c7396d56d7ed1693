"""`advise` over 100,000 and a million job ads, each with as many attributes as a real one."""

import json
import os
import random
import subprocess
import tempfile

from results import Results, seconds_for
from support import histories
from support.pilots import PILOTCG

OTHER_ATTRIBUTES = {f"SomeOtherAttribute{number}": f"value {number}" for number in range(90)}
FORMS = {"long": histories.as_long, "json": histories.as_json}


def write(file, form, count):
    dice = random.Random(1)
    ads = [
        histories.ad(
            0, dice.randrange(500, 3500), dice.randrange(3600, 30_000), GlobalJobId="@", **OTHER_ATTRIBUTES
        )
        for _ in range(1000)
    ]
    pieces = FORMS[form](ads).split("@")
    for first in range(0, count, len(ads)):
        file.write(pieces[0] + "".join(f"{number}{piece}" for number, piece in enumerate(pieces[1:], first)))
    file.flush()


def measure(path, count):
    def advise():
        command = [*PILOTCG, "advise", "--json", "--memory", "16G", "--cpus", "8", path]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert json.load(process.stdout)["jobs_read"] == count
        figures["peak RSS, MiB"] = os.wait4(process.pid, 0)[2].ru_maxrss >> 10

    figures = {"file, MiB": os.path.getsize(path) >> 20}
    figures["seconds"] = round(seconds_for(advise), 1)
    return figures


results = Results("history")
for form in FORMS:
    for count in (100_000, 1_000_000):
        with tempfile.NamedTemporaryFile("w") as history:
            write(history, form, count)
            results.add(f"{count} ads, -{form}", measure(history.name, count))
