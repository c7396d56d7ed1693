"""A manager's status as attributes of the startd's ads."""

from __future__ import annotations

from typing import Any, Literal

from pilotcg.base.units import MIB
from pilotcg.batch.htcondor import openings
from pilotcg.batch.htcondor.ads import Expression, format_ad, literal
from pilotcg.wire.documents import Status, Sums
from pilotcg.wire.report import OUTCOMES

_Size = Literal["allocation", "limit", "bookable", "booked", "used", "room"]
_POOL_SIZES: tuple[_Size, ...] = ("allocation", "limit", "bookable", "booked", "used", "room")
SUMS = {
    name: f"Pilotcg{name.title().replace('_', '')}" for name in Sums.__annotations__ if name != "outcomes"
}
OUTCOME_COUNTS = {name: f"PilotcgTotal{name.title().replace('_', '')}" for name in OUTCOMES}
_ALWAYS_CHANGING = ("Used", "Seconds", "Slowdown")
UNHEALTHY: dict[str, object] = {
    "PilotcgHealthy": False,
    "PilotcgProblems": "no manager answers: it was stopped, or it died",
}
# Only the slots that can take a job. The pilot's own ad applies to every slot, so it is never pushed.
PUSH_FREE_SLOTS = 'SlotMergeConstraint = State != "Claimed"\nPilotcgPushes = true\n- free update:true\n'
# The negotiator never sees a job's id. It goes by whether the job has run before, and asks for what a barred one did.
# Where that was an expression, only its slot is known.
_IS_BARRED = (
    'member(eval("TARGET.GlobalJobId"), {ids}) =?= true || TARGET.LastJobStatus == 2 && '
    "(member(int(TARGET.RequestMemory), {sizes}) || "
    "member(MY.PartitionableSlot =?= true ? quantize(TARGET.RequestMemory, 128) : MY.Memory, {sizes}))"
)
_IDLE_SLOT: dict[str, object] = {
    "PilotcgState": "idle",
    "PilotcgClass": None,
    "PilotcgMemoryUsed": None,
    "PilotcgMemoryLimit": None,
    "PilotcgStallReason": None,
    "PilotcgHoldJob": "",
    "PilotcgHoldReason": "",
    "PilotcgHoldSubCode": 0,
    "PilotcgHoldIsDue": False,
}


def pilot_attributes(status: Status) -> dict[str, object]:
    """Sizes are MiB, as everywhere in HTCondor."""
    pool, payloads, outcomes = status["pool"], status["payloads"], status["totals"]["outcomes"]
    totals: Any = status["totals"]
    sizes = {name: pool[name] // MIB for name in _POOL_SIZES}
    unbooked, barred = pool["unbooked"], [size // MIB for size in status["barred_requests"]]
    is_barred = _IS_BARRED.format(ids=literal(status["barred_jobs"]), sizes=literal(barred))
    return {
        "PilotcgId": status["pilot_id"],
        "PilotcgCpus": pool["cpus"],
        "PilotcgPolicyOverbook": status["factors"]["overbook"],
        "PilotcgPolicyOverbookCpus": status["factors"]["overbook_cpus"],
        "PilotcgVersion": status["version"],
        "PilotcgMode": status["mode"],
        "PilotcgObserving": status["observing"],
        "PilotcgHealthy": pool["usable"],
        "PilotcgProblems": "; ".join(status["problems"]),
        **{f"PilotcgPool{name.title()}": size for name, size in sizes.items()},
        "PilotcgPoolUnbooked": unbooked // MIB,
        "PilotcgPoolForSlots": openings.memory_for_slots(status) // MIB,
        "PilotcgAdmitting": openings.is_admitting(pool),
        "PilotcgOverbook": round(pool["overbook"], 2),
        "PilotcgOverbookCpus": round(pool["overbook_cpus"] or 1.0, 2),
        "PilotcgOverbookReason": pool["overbook_reason"],
        "PilotcgPoolBookableCpus": openings.bookable_cpus(pool),
        "PilotcgTakes": openings.takes(pool),
        "PilotcgExtra": sum(payload["class"] == "extra" for payload in payloads),
        "PilotcgPaused": sum(payload["state"] == "paused" for payload in payloads),
        "PilotcgPayloads": len(payloads),
        "PilotcgWarned": sum(payload["state"] == "warned" for payload in payloads),
        "PilotcgStalled": sum(payload["state"] == "stalled" for payload in payloads),
        **{attribute: outcomes.get(name, 0) for name, attribute in OUTCOME_COUNTS.items()},
        **{attribute: round(totals[name]) for name, attribute in SUMS.items()},
        "PilotcgRunningCpuSeconds": round(sum(p["cpu_seconds"] or 0 for p in payloads if not p["parent"])),
        "PilotcgSlowdown": pool["slowdown"],
        "PilotcgBarredJobs": ",".join(status["barred_jobs"]),
        "PilotcgBarredRequests": ",".join(map(str, barred)),
        "PilotcgIsBarred": Expression(is_barred) if status["barred_jobs"] else False,
    }


class Publisher:
    """Writes STARTD_CRON output. The startd keeps each tagged ad, so a slot's is overwritten when it ends."""

    def __init__(self) -> None:
        self._published: dict[str, dict[str, object]] = {}

    def changes(self, status: Status | None, *, with_figures: bool) -> str:
        """The ads that have changed. A figure that always changes counts as a change only `with_figures`."""
        # A slot keeps PilotcgEndsClaim when its payload has gone, because that is when the startd reads it.
        ads = {slot: {**ad, **_IDLE_SLOT} for slot, ad in self._published.items()}
        if status is None:
            ads = {**self._published, "": {**self._published.get("", {}), **UNHEALTHY}}
        else:
            ads.update(self._slot_ads(status), **{"": pilot_attributes(status)})
        output = ""
        for slot, attributes in ads.items():
            before = self._published.get(slot, {})
            is_news = any(
                before.get(k) != v for k, v in attributes.items() if not k.endswith(_ALWAYS_CHANGING)
            )
            if is_news or (with_figures and attributes != before):
                states = {before.get("PilotcgState"), attributes.get("PilotcgState")}
                push = len(states) > 1 and not states.isdisjoint({"stalled", "paused"})
                output += _cron_ad(slot, attributes, push=push)
                self._published[slot] = attributes
        return output

    @staticmethod
    def _slot_ads(status: Status) -> dict[str, dict[str, object]]:
        ads: dict[str, dict[str, object]] = {}
        for payload in status["payloads"]:
            if payload["slot"]:
                memory = payload["memory"]
                ads[payload["slot"]] = {
                    **_IDLE_SLOT,
                    "PilotcgState": payload["state"],
                    "PilotcgClass": payload["class"],
                    "PilotcgMemoryUsed": memory["used"] // MIB,
                    "PilotcgMemoryLimit": memory["limit"] and memory["limit"] // MIB,
                    "PilotcgStallReason": payload["stall"] and payload["stall"]["detail"],
                    "PilotcgEndsClaim": payload["ends_claim"],
                }
        for hold in status["holds"]:
            if hold["slot"] and hold["job_id"]:
                ads[hold["slot"]] = {
                    **_IDLE_SLOT,
                    "PilotcgHoldJob": hold["job_id"],
                    "PilotcgHoldReason": hold["reason"],
                    "PilotcgHoldSubCode": hold["subcode"],
                    "PilotcgHoldIsDue": hold["is_due"],
                }
        return ads


def _cron_ad(slot: str, attributes: dict[str, object], *, push: bool) -> str:
    # SlotName would match by prefix, and slot1_1 is a prefix of slot1_10.
    constraint = f"SlotMergeConstraint = Name == {literal(slot)}\n" if slot else ""
    tag = "".join(c if c.isalnum() else "_" for c in slot.partition("@")[0]) or "pilot"
    return f"{constraint}{format_ad(attributes)}- {tag} update:{str(push).lower()}\n"
