"""pilotcg site status"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import pwd
from typing import TypedDict

from pilotcg.cli import exports, terminal
from pilotcg.cli.terminal import clock, line, short_size
from pilotcg.errors import PilotcgError, explain
from pilotcg.site import pilots
from pilotcg.wire import client, statedir
from pilotcg.wire.documents import Status
from pilotcg.wire.messages import SiteState

_PATIENCE_SECONDS = 10.0


class NodePilot(TypedDict):
    uid: int
    user: str
    pool: str | None
    status: Status | None  # None if its manager did not answer


class NodeStatus(TypedDict):
    schema: int
    service: SiteState | None
    problems: list[str]
    pilots: list[NodePilot]


def _ask_pilot(directory: str) -> NodePilot:
    uid = int(os.path.basename(directory).partition("-")[0])
    pool = statedir.read_info(directory).get("pool")
    pilot: NodePilot = {"uid": uid, "user": str(uid), "pool": pool, "status": None}
    with contextlib.suppress(KeyError):
        pilot["user"] = pwd.getpwuid(uid).pw_name
    with contextlib.suppress(PilotcgError):
        pilot["status"] = client.ask(directory, {"op": "status"}, _PATIENCE_SECONDS)["status"]
    return pilot


def gather(socket: str) -> NodeStatus:
    node: NodeStatus = {"schema": 1, "service": None, "problems": [], "pilots": []}
    try:
        service: SiteState = client.ask_once(client.Connection(socket, _PATIENCE_SECONDS), {"op": "site"})
        node["service"] = service
        node["problems"] = list(filter(None, [service["reload_error"], service.get("obstacle")]))
        if service["refusals"] and not service["starts"]:
            node["problems"].append("every pilot has been refused. Run `pilotcg site check`")
    except (OSError, PilotcgError) as error:
        node["problems"].append(f"the site service does not answer at {socket} ({explain(error)})")
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        node["pilots"] = list(threads.map(_ask_pilot, filter(pilots.is_running, pilots.directories())))
    return node


def prometheus(node: NodeStatus) -> str:
    service = node["service"]
    answers = [({"user": p["user"], "pilot": s["pilot_id"]}, s) for p in node["pilots"] if (s := p["status"])]
    pools = [(at, status["pool"]) for at, status in answers]
    ended = [({**at, "outcome": o}, n) for at, s in answers for o, n in s["totals"]["outcomes"].items()]
    families: list[tuple[str, str, exports.Samples]] = [
        ("up", "Whether the site service answers", [({}, int(service is not None))]),
        ("problems", "What `site status` complains of", [({}, len(node["problems"]))]),
        ("pilots", "Pilots with a root manager", [({}, len(node["pilots"]))]),
        ("starts_total", "Pilots served", [({}, service["starts"] if service else None)]),
        ("refusals_total", "Requests refused", [({}, service["refusals"] if service else None)]),
        ("payloads", "Running payloads", [(at, len(status["payloads"])) for at, status in answers]),
        ("allocation_bytes", "Memory that the pilot was granted", [(at, p["allocation"]) for at, p in pools]),
        ("booked_bytes", "Sum of its payloads' requests", [(at, p["booked"]) for at, p in pools]),
        ("used_bytes", "Memory that its payloads use", [(at, p["used"]) for at, p in pools]),
        ("payloads_ended_total", "Ended payloads", ended),
    ]
    return "".join(exports.family({}, f"site_{name}", text, samples) for name, text, samples in families)


def show(node: NodeStatus) -> None:
    console = terminal.console()
    headers = "USER", ">PAYLOADS", ">ALLOCATION", ">BOOKED", ">USED", ">KILLED", ">EVICTED", "SLOT"
    table = terminal.table(*headers)
    for pilot in node["pilots"]:
        figures = ["no answer", *"-----"]
        if status := pilot["status"]:
            pool, outcomes = status["pool"], status["totals"]["outcomes"]
            sizes = map(short_size, (pool["allocation"], pool["booked"], pool["used"]))
            ended = (str(outcomes.get(outcome, 0)) for outcome in ("memory_limit", "evicted"))
            figures = [str(len(status["payloads"])), *sizes, *ended]
        slot = os.path.dirname(pilot["pool"] or "").removeprefix("/sys/fs/cgroup")
        table.add_row(line(pilot["user"]), *figures, line(slot))
    console.print(table if node["pilots"] else "no pilots")
    for refusal in node["service"]["recent_refusals"][-10:] if node["service"] else ():
        text = f"{clock(refusal['time'])} refused uid {refusal['uid']}: {refusal['reason']}"
        console.print(line(text, "yellow"), soft_wrap=True)
    for problem in node["problems"]:
        console.print(line(problem, "red"), soft_wrap=True)
