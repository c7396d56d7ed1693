"""The scheduler's openings as a ClassAd expression, so that a negotiator matches only the kinds that fit.

An opening is written as what it lacks of all that is on offer. That way it shrinks with the startd's own books, which are
never behind, when several jobs match before the manager has heard of the first.
"""

from __future__ import annotations

from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.ads import Expression, literal
from pilotcg.wire.documents import Opening, PoolStatus, Status


def bookable_cpus(pool: PoolStatus) -> int | None:
    return max(1, int(pool["cpus"] * pool["overbook_cpus"] + 0.01)) if pool["overbook_cpus"] else None


def memory_for_slots(status: Status) -> int:
    """What the startd's claims may book in all, beside the payloads that the pilot started itself."""
    claimed = (each for each in status["payloads"] if each["slot"] and not each["parent"])
    return status["pool"]["unbooked"] + sum(each["memory"]["request"] for each in claimed)


def is_admitting(pool: PoolStatus) -> bool:
    return pool["admitting"] and not pool["waiting"]


def _all(*tests: str) -> str:
    """A negotiator follows every reference in every ad, even where a constant has settled the answer."""
    return "false" if "false" in tests else " && ".join(test for test in tests if test != "true") or "true"


def _any(*tests: str) -> str:
    open_tests = " || ".join(test for test in tests if test != "false")
    return "true" if "true" in tests else f"({open_tests})" if open_tests else "false"


def _fits(opening: Opening, pool: PoolStatus) -> str:
    if not opening["memory"] or opening["cpus"] == 0:
        return "false"
    lacking = {"Memory": (pool["unbooked"] - opening["memory"]) // MIB}
    if opening["cpus"] is not None:
        lacking["Cpus"] = round((bookable_cpus(pool) or 0) - pool["booked_cpus"] - opening["cpus"])
    # START already keeps a job within what is on offer.
    return _all(*(f"MY.Pilotcg{name}Spare >= {amount}" for name, amount in lacking.items() if amount > 0))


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
    is_wide_enough = "false" if least is None else f"TARGET.RequestCpus >= {least}" if least else "true"
    return Expression(
        _any(_all(has_place, is_wide_enough), _all(_any("MY.PilotcgMayBeExtra", has_place), as_extra))
    )
