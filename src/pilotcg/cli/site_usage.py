"""pilotcg site usage"""

from __future__ import annotations

import json
import time

from pilotcg.base.text import tell
from pilotcg.base.units import format_duration, format_size
from pilotcg.cli import terminal
from pilotcg.site import usage


def show(*, as_json: bool) -> None:
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as log:
        records, damaged = usage.in_log(log)
    if damaged:
        tell(f"{damaged} usage records were damaged, and are left out")
    elif not records:
        tell(
            "the input has no usage record. If pilots did end, check its range of time, and give it as text, not as JSON"
        )
    total = usage.total_cpu_seconds(records)
    if as_json:
        print(json.dumps({"schema": 1, "pilots": records, "cpu_seconds": total, "damaged": damaged}))
        return
    headers = ["HOST", "JOB", "USER", "STARTED", ">RAN", ">CPU-SECONDS", ">OF-PAYLOADS", ">PEAK", ""]
    rows = [
        [
            *(str(record.get(name, "unknown")) for name in ("host", "job")),
            str(record.get("user", record.get("uid"))),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(record["started"])),
            format_duration(record.get("seconds")),
            *(
                f"{record[name]:.0f}" if name in record else "unknown"
                for name in ("cpu_seconds", "payload_cpu_seconds")
            ),
            format_size(record.get("peak_bytes")),
            "" if record["complete"] else "at least",
        ]
        for record in records
    ]
    if records:
        terminal.print_columns(headers, rows)
    print(f"{len(records)} {'pilot' if len(records) == 1 else 'pilots'}, {total / 3600:.2f} CPU hours")
