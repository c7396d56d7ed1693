"""A running glidein, from any of its slots' ads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

from pilotcg.analysis import summaries
from pilotcg.analysis.jobs import figure
from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.startd_ads import OUTCOME_COUNTS, SUMS
from pilotcg.wire.documents import Factors, PilotSummary, Sums

COMMAND = "condor_status -long -constraint 'PilotcgMode =!= undefined && DynamicSlot =!= true'"
_OTHERS = """
    name mytype totalslotcpus glidein_site glidein_entry_name pilotcgid pilotcgmode pilotcgobserving pilotcghealthy
    pilotcgpolicyoverbook pilotcgpolicyoverbookcpus pilotcgpoolallocation pilotcgcpus pilotcgrunningcpuseconds
"""
NAMES = frozenset(_OTHERS.split() + [name.lower() for name in (*SUMS.values(), *OUTCOME_COUNTS.values())])


class LivePilot(NamedTuple):
    summary: PilotSummary
    running_cpu_seconds: float
    is_healthy: bool


def is_slot(ad: dict[str, object]) -> bool:
    return "pilotcgid" in ad or "totalslotcpus" in ad or ad.get("mytype") in ("Machine", "Slot")


def stamp_in(text: str) -> str:
    """The lines of one ad in -long form that say which pilot it is of, and how old it is."""
    if (id := text.find("\nPilotcgId = ")) < 0 or (age := text.find("\nPilotcgSeconds = ")) < 0:
        return ""
    return text[id : text.find("\n", id + 1)] + text[age : text.find("\n", age + 1)]


def pilot_in(ad: dict[str, object]) -> Iterator[LivePilot]:
    """Nothing, if the slot knows nothing of pilotcg, or the ad lacks a figure."""
    if ad.get("pilotcgmode") == "none":  # pilotcg could not start, so nothing is measured or overbooked
        unknown = dict.fromkeys((name.lower() for name in SUMS.values()), 0)
        plain = dict.fromkeys(("pilotcgpolicyoverbook", "pilotcgpolicyoverbookcpus"), "1")
        ad = {
            **ad,
            **unknown,
            **plain,
            "pilotcghealthy": False,
            "pilotcgid": str(ad.get("name")).partition("@")[2],
        }
    figures = {name: figure(ad.get(attribute.lower())) for name, attribute in SUMS.items()}
    allocation, cpus = (figure(ad.get(name)) or 0 for name in ("pilotcgpoolallocation", "pilotcgcpus"))
    if None in figures.values() or "pilotcgid" not in ad:
        return
    counts = {outcome: figure(ad.get(attribute.lower())) for outcome, attribute in OUTCOME_COUNTS.items()}
    sums = cast(Sums, {**figures, "outcomes": {outcome: int(n) for outcome, n in counts.items() if n}})
    factors: Factors = {
        "observing": str(ad.get("pilotcgobserving")).lower() == "true",
        "overbook": str(ad.get("pilotcgpolicyoverbook")),
        "overbook_cpus": str(ad.get("pilotcgpolicyoverbookcpus")),
    }
    id, mode = str(ad["pilotcgid"]), str(ad.get("pilotcgmode"))
    summary = summaries.summary_of(id, mode, factors, int(allocation * MIB), cpus, sums)
    summary["entry"] = str(ad.get("glidein_entry_name") or "")[:200]
    summary["site"] = str(ad.get("glidein_site") or "")[:200] or summary["entry"]
    is_healthy = str(ad.get("pilotcghealthy")).lower() != "false"
    yield LivePilot(summary, figure(ad.get("pilotcgrunningcpuseconds")) or 0, is_healthy)
