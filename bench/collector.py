"""`fleet` over the ads of 2,000 and 20,000 glideins, each with 400 attributes, and with and without their dynamic slots."""

import json
import subprocess
import tempfile

from results import Results, seconds_for
from support import fleets, histories
from support.pilots import PILOTCG

OTHER_ATTRIBUTES = {f"SomeOtherAttribute{number}": f"value {number}" for number in range(375)}


def measure(write, count, slots):
    def fleet():
        assert (
            json.loads(subprocess.check_output([*PILOTCG, "fleet", "--json", file.name]))["total"]["pilots"]
            == count
        )

    text = write([fleets.slot(0, "@factor", "@site", PilotcgId="@id", **OTHER_ATTRIBUTES)] * slots)
    with tempfile.NamedTemporaryFile("w") as file:
        for n in range(count):
            file.write(
                text.replace("@id", str(n))
                .replace("@site", f"s{n % 99}")
                .replace("@factor", ("1", "auto")[n % 2])
            )
        file.flush()
        return {"MiB": file.tell() >> 20, "seconds": round(seconds_for(fleet), 1)}


results = Results("collector")
for name, write, slots in (
    ("long", histories.as_long, 1),
    ("json", histories.as_json, 1),
    ("long", histories.as_long, 9),
):
    for count in (2000, 20_000):
        results.add(f"{count} glideins with {slots} ads, -{name}", measure(write, count, slots))
