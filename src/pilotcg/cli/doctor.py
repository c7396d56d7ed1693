"""pilotcg doctor. It only looks: it creates and changes nothing."""

from __future__ import annotations

import json
import os
import re
import textwrap
from typing import TypedDict

from pilotcg import batch
from pilotcg.backends.polling.pool import BEST_EFFORT
from pilotcg.base.text import printable
from pilotcg.base.units import format_size
from pilotcg.batch import slurm
from pilotcg.cli.config import policy_lines
from pilotcg.cli.parsing import Parser
from pilotcg.errors import PilotcgError
from pilotcg.linux import slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts
from pilotcg.policy import file as policy_file
from pilotcg.policy import merge
from pilotcg.policy.keys import DEFAULTS
from pilotcg.startup import modes
from pilotcg.wire.documents import Mode, Settings
from pilotcg.wire.messages import Probed

_GUARANTEES = {
    "admin": "the kernel enforces limits that the pilot's user cannot change",
    "delegated": "the kernel enforces limits, whose files the pilot's user owns",
    "polling": "limits are checked by sampling, as a best effort",
}


def parser() -> Parser:
    result = Parser(
        "doctor",
        "Say which mode `start` would get here, why not a stronger one, and what the site would have to change.\n"
        "Run it inside a pilot job, as the pilot's user.",
        "pilotcg doctor",
        "pilotcg doctor --config policy.yaml --json",
    )
    result.add_argument("--json", action="store_true", help="print JSON")
    result.add_argument("--config", metavar="FILE", help="the pilot's policy, to merge with the site's")
    result.add_argument("--cgroup", metavar="PATH", help="the slot, as for start")
    return result


class Availability(TypedDict):
    available: bool
    reason: str | None


class Diagnosis(TypedDict):
    schema: int
    mode: Mode
    modes: dict[Mode, Availability]
    slot: str | None
    suggested_slot_glob: str | None
    allocation: int
    limitations: list[str]
    warnings: list[str]
    pausing: str
    policy: Settings
    policy_keys_set: list[str]


def _suggested_glob(mounts: Mounts) -> str | None:
    """The job's own cgroup, with a * for whatever differs from job to job."""
    try:
        cgroup = slot.own_cgroup(mounts)
    except PilotcgError:
        return None
    if cgroup.name.removesuffix(".scope") == cgroup.parent.name.removesuffix(".slice"):
        cgroup = cgroup.parent
    top = mounts.top_of(cgroup.path) or ""
    *above, last = cgroup.path[len(top) :].split("/")
    if not last:
        return None
    names = [re.sub(r"^(job|step|task|uid)_.+", r"\1_*", name) for name in slurm.generalise([*above, last])]
    if "*" not in names[-1]:
        names[-1] = "*"
    return top + "/".join(names)


def _about_pausing(found: Cgroup | None) -> str:
    if found is None:
        return "not possible in polling mode"
    if free := slot.free_swap(found):
        return (
            f"possible, with {format_size(free)} of swap. In admin mode the site's pool.on_shortage decides"
        )
    no_swap = (
        "the slot has no swap to use. It takes swap on the machine, and a memory.swap.max above 0 for the slot: "
        "HTCondor's DISABLE_SWAP_FOR_JOB = false, or Slurm's AllowedSwapSpace"
    )
    return f"not possible: {slot.why_no_swap(found) or no_swap}"


def examine(settings: Settings, named_cgroup: str | None) -> Diagnosis:
    mounts, warnings = Mounts(), batch.cautions()
    slots: dict[Mode, Cgroup | None] = {}
    reasons: dict[Mode, str] = {}
    try:
        reply: Probed = modes.ask_site({"op": "probe", "settings": settings}, patience=10)
        warnings += merge.overruled(settings, reply["settings"])
        slots["admin"], settings = Cgroup(reply["slot"]), reply["settings"]
    except PilotcgError as error:
        reasons["admin"] = str(error)
    try:
        slots["delegated"] = slot.find_delegated(mounts, named_cgroup, os.geteuid())
    except PilotcgError as error:
        reasons["delegated"] = str(error)
    slots["polling"] = None
    mode, found = next(iter(slots.items()))
    return {
        "schema": 1,
        "mode": mode,
        "modes": {name: {"available": name in slots, "reason": reasons.get(name)} for name in modes.MODES},
        "slot": found.path if found else None,
        "suggested_slot_glob": _suggested_glob(mounts),
        "allocation": batch.granted_memory() or slot.memory_ceiling(found),
        "limitations": slot.missing_features(found) if found else [BEST_EFFORT],
        "warnings": warnings,
        "pausing": _about_pausing(found),
        "policy": {key: settings.get(key, value) for key, value in DEFAULTS.items()},
        "policy_keys_set": sorted(settings),
    }


def _print(facts: Diagnosis) -> None:
    mode = facts["mode"]
    rows: list[tuple[str, str | None]] = [("mode", f"{mode}: {_GUARANTEES[mode]}")]
    stronger = modes.MODES[: modes.MODES.index(mode)]
    rows += [(f"not {name}", facts["modes"][name]["reason"]) for name in stronger]
    rows += [("slot", facts["slot"]), ("allocation", format_size(facts["allocation"]))]
    if mode != "admin" and facts["suggested_slot_glob"]:
        rows.append(("site.slots", json.dumps([facts["suggested_slot_glob"]])))
    rows.append(("pausing", facts["pausing"]))
    rows += [("limitation", text) for text in facts["limitations"]]
    rows += [("warning", text) for text in facts["warnings"]]
    for label, text in rows:
        if text:
            lines = textwrap.wrap(printable(text), 84, break_long_words=False, break_on_hyphens=False)
            print(f"{label:15}" + ("\n" + " " * 15).join(lines))
    if mode == "admin" or facts["policy_keys_set"]:
        settings = {key: facts["policy"][key] for key in facts["policy_keys_set"]}
        title = "policy, the site's merged with the pilot's" if mode == "admin" else "policy"
        print(title, *(line for line in policy_lines(settings) if not line.startswith("  site.")), sep="\n")


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    facts = examine(policy_file.load(options.config), options.cgroup)
    if options.json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)
    return 0
