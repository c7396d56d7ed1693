"""The scheduler's openings as a ClassAd expression, so that a negotiator matches only the kinds that fit.

An opening is written as what it lacks of all that is on offer. That way it shrinks with the startd's own books, which are
never behind, when several jobs match before the manager has heard of the first.
"""

from __future__ import annotations

from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.ads import Expression, literal
from pilotcg.wire.documents import Opening, PoolStatus


def bookable_cpus(pool: PoolStatus) -> int | None:
    return max(1, int(pool["cpus"] * pool["overbook_cpus"] + 0.01)) if pool["overbook_cpus"] else None


def _fits(opening: Opening, pool: PoolStatus) -> str:
    if not opening["memory"] or opening["cpus"] == 0:
        return "false"
    lacking = {"Memory": (pool["unbooked"] - opening["memory"]) // MIB}
    if opening["cpus"] is not None:
        lacking["Cpus"] = round((bookable_cpus(pool) or 0) - pool["booked_cpus"] - opening["cpus"])
    # START already keeps a job within what is on offer.
    tests = [f"MY.Pilotcg{name}Spare >= {amount}" for name, amount in lacking.items() if amount > 0]
    return " && ".join(tests) or "true"


def takes(pool: PoolStatus) -> Expression | bool:
    if not pool["openings"]:
        return True
    guaranteed, *of_kinds, in_full = pool["openings"]
    as_extra, alike = _fits(in_full, pool), dict[str, list[object]]()
    for opening in of_kinds:
        alike.setdefault(_fits(opening, pool), []).append(opening["kind"])
    alike.pop(as_extra, None)
    for test, kinds in alike.items():
        as_extra = f"(member(MY.PilotcgJobsKind, {literal(kinds)}) =?= true ? {test} : {as_extra})"
    has_place, least = _fits(guaranteed, pool), guaranteed["least_cpus"]
    goes_first = "" if least is None else f" || ({has_place} && TARGET.RequestCpus >= {least})"
    return Expression(f"((MY.PilotcgMayBeExtra || {has_place}) && {as_extra}){goes_first}")
