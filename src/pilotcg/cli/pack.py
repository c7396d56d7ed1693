"""pilotcg pack"""

from __future__ import annotations

import os
import sys

from pilotcg.cli.parsing import Parser
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import files
from pilotcg.pilot import Pilot
from pilotcg.policy.keys import Policy
from pilotcg.wire import journal, packed, protocol, statedir
from pilotcg.wire.documents import PilotSummary, Status


def parser() -> Parser:
    result = Parser(
        "pack",
        "Print a pilot's summary and journal as at most about 1 MiB of text, for a log that leaves the node.\n"
        "`fleet`, `advise` and `history` find it there.",
        'pilotcg stop; pilotcg pack --site "$SITE" >&2',
    )
    result.add_argument("--site", metavar="NAME", default="unknown", help="the site's name, for `fleet`")
    result.add_state_dir()
    return result


def summarise(status: Status, site: str, host: str) -> PilotSummary:
    totals, policy, is_observing = status["totals"], Policy.of(status["policy"]), status["observing"]

    def factor(value: float) -> str:
        return "1" if is_observing else f"{value:g}" if value else "auto"

    return {
        "schema": 1,
        "id": status["pilot_id"],
        "site": site[:200] or "unknown",
        "host": host,
        "mode": status["mode"],
        "observing": is_observing,
        "overbook": factor(policy.overbook),
        "overbook_cpus": factor(policy.overbook_cpus),
        "allocation": status["pool"]["allocation"],
        "cpus": status["pool"]["cpus"],
        "left_out": 0,
        "started_at": totals["started_at"],
        "seconds": totals["seconds"],
        "idle_seconds": totals["idle_seconds"],
        "booked_core_seconds": totals["booked_core_seconds"],
        "booked_mib_seconds": totals["booked_mib_seconds"],
        "used_mib_seconds": totals["used_mib_seconds"],
        "cpu_seconds": totals["cpu_seconds"],
        "cpu_seconds_finished": totals["cpu_seconds_finished"],
        "cpu_seconds_lost": totals["cpu_seconds_lost"],
        "outcomes": {str(name): count for name, count in totals["outcomes"].items()},
    }


def _latest_status(state_dir: str) -> Status:
    try:
        return Pilot.connect(state_dir).status(fresh=False)
    except PilotcgError:
        pass
    try:
        status: Status = protocol.decode(files.try_read(os.path.join(state_dir, statedir.LAST_STATUS)) or "")
    except Invalid:
        raise PilotcgError(
            f"no manager runs in {state_dir}, and none has stopped there in order. Copy its journal.jsonl instead"
        ) from None
    return status


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    state_dir = statedir.required(options.state_dir)
    status = _latest_status(state_dir)
    if "seconds" not in status["totals"]:
        raise PilotcgError("its manager is of an earlier release. Copy its journal.jsonl instead")
    # A state directory that is used again also has earlier pilots' entries.
    entries = [
        protocol.encode(e)
        for e in journal.Reader(journal.files_at(state_dir))
        if e["pool"].get("id") == status["pilot_id"]
    ]
    sys.stdout.buffer.write(packed.pack(summarise(status, options.site, os.uname().nodename), entries))
    return 0
