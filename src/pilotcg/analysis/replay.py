"""Replays recorded payloads in a fleet of pilots, one after another, that share a queue."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from pilotcg.analysis import comparison
from pilotcg.analysis.negotiator import Negotiator, Workload
from pilotcg.analysis.replayed_pilot import ReplayedPilot, Slot, Tally
from pilotcg.analysis.runs import Run
from pilotcg.policy.keys import Policy

_STEPS, _FEWEST_STEPS = 240, 80  # in a pilot's life
_MOST_CORE_STEPS = 80 * _STEPS
MOST_PILOTS = 60
_STEPS_PER_RUN = 8  # at least, on average for a kind


@attrs.frozen
class Forecast:
    overbook: float | None  # None stands for auto
    overbook_cpus: float | None
    useful: float  # the CPU time of the payloads that succeeded, over the core time for which pilots held their slots
    payloads_per_hour: float  # counts those that succeeded
    cores_at_work: float  # requested by payloads that went on to succeed
    evictions: int
    pauses: int
    work_lost: float  # the share of all core-seconds that went to payloads which were then evicted or killed
    slowdown: float = 1.0  # how many times as long the payloads took
    cut_off: float = 0.0  # the share of all core-seconds that went to payloads which outlasted their pilot
    lost_at_limit: float = 0.0  # the part of `work_lost` that is due to kills at a payload's own limit
    margin: float | None = None  # half the width of the 95% interval of `work`, as a share of it
    work: float = 1.0  # over that of the baseline


@attrs.frozen
class Replayed:
    policy: Policy
    slot: Slot
    pilots: Sequence[Tally]
    obstacles: frozenset[object]

    def forecast(self, baseline: Replayed | None = None) -> Forecast:
        """The work is compared by CPU time, unless the payloads use next to none."""
        sums = Tally(*map(sum, zip(*map(attrs.astuple, self.pilots))))
        is_by_cpu = sums.cpu_seconds > 0.01 * sums.work
        yields = [
            comparison.Yield(each.cpu_seconds if is_by_cpu else each.work, each.seconds)
            for each in self.pilots
        ]
        rate, margin = sum(each.work for each in yields) / sums.seconds, comparison.margin(yields)
        memory, cpus = self.policy.overbook, self.policy.overbook_cpus
        found = Forecast(
            overbook=None if isinstance(memory, str) else memory,
            overbook_cpus=None if isinstance(cpus, str) else cpus,
            useful=sums.cpu_seconds / sums.seconds / self.slot.cpus,
            payloads_per_hour=sums.succeeded / sums.seconds * 3600,
            cores_at_work=sums.work / sums.seconds,
            evictions=sums.evictions,
            pauses=sums.pauses,
            work_lost=(sums.lost + sums.at_limit) / (sums.lost + sums.ended or 1),
            lost_at_limit=sums.at_limit / (sums.lost + sums.ended or 1),
            margin=margin / rate if rate and margin is not None else None,
            slowdown=sums.ended_wall / sums.ended if sums.ended else 1.0,
            cut_off=sums.cut_off / (sums.cut_off + sums.lost + sums.ended or 1),
        )
        if baseline is None:
            return found
        base = baseline.forecast()
        ours, theirs = (each.useful if is_by_cpu else each.cores_at_work for each in (found, base))
        return attrs.evolve(
            found, work=ours / theirs if theirs else 1.0, slowdown=found.slowdown / base.slowdown
        )


def _step(slot: Slot) -> float:
    """In seconds. A whole node takes longer ones, or a single pilot would take many seconds to replay."""
    return slot.lifetime / max(_FEWEST_STEPS, min(_STEPS, _MOST_CORE_STEPS // slot.cpus))


def workload_for(runs: Sequence[Run], slot: Slot) -> Workload:
    return Workload(runs, slot.lifetime, _STEPS_PER_RUN * _step(slot))


def replay(
    workload: Workload,
    slot: Slot,
    policy: Policy,
    *,
    swap: int = 0,
    effort: float = math.inf,
    seed: int = 0,
) -> Replayed:
    """`MOST_PILOTS` are replayed, or as many as it takes to spend `effort`."""
    policy = attrs.evolve(policy, overbook_cpus=policy.overbook_cpus or 1.0, warn_at=slot.admit_below)
    core_seconds = slot.lifetime * slot.cpus
    queue = Negotiator(workload.arrivals(core_seconds, seed), core_seconds)
    pilots, obstacles = list[Tally](), set[object]()
    while len(pilots) < MOST_PILOTS and sum(each.effort for each in pilots) < effort:
        pilot = ReplayedPilot(slot, policy, queue, swap)
        pilots.append(pilot.live(workload.retires_at, _step(slot)))
        obstacles |= pilot.obstacles
    return Replayed(policy, slot, pilots, frozenset(obstacles))
