"""What the scheduler would let in now, for those who choose a job before they ask: a negotiator, or DIRAC."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from pilotcg.base.units import MIB
from pilotcg.decide import kinds
from pilotcg.decide.scheduler import Scheduler, Size
from pilotcg.decide.snapshot import Ask, Snapshot
from pilotcg.wire.documents import Opening, PayloadClass

FIXED = "fixed by the policy"
_KINDS_FROM_EACH_SOURCE = 12


class Offer(NamedTuple):
    bookable: Size  # in all, with what is booked
    reason: str
    openings: list[Opening]  # none with fixed factors, under which any payload may book what is left


def _most(is_allowed: Callable[[int], bool], bound: int) -> int:
    """The largest number up to `bound` that is allowed, or 0."""
    low, high = 0, bound
    while low < high:
        middle = 1 if low == 0 else (low + high + 1) // 2
        low, high = (middle, high) if is_allowed(middle) else (low, middle - 1)
    return low


def _in_full(request: int, cpus: float) -> Ask:
    return Ask(request, cpus, kinds.kind_of("?", request, cpus, "unknown"))


def _room_for_kind(scheduler: Scheduler, ask: Ask, pilot: Snapshot, left: Size) -> Size:
    bound = int(min(left.memory // ask.request, left.cpus / ask.cpus + 1e-6))
    return Size().plus(ask, _most(lambda count: not scheduler.obstacle(ask, pilot, count), bound))


def _room_in_full(scheduler: Scheduler, pilot: Snapshot, left: Size) -> Size:
    """For payloads of which nothing is known."""
    most_cpus, most_mib = int(min(left.cpus, math.ceil(pilot.cpus))), int(left.memory // MIB)
    cpus = _most(lambda count: not scheduler.obstacle(_in_full(MIB, 1), pilot, count), most_cpus)
    mib = _most(lambda mib: not scheduler.obstacle(_in_full(mib * MIB, 1), pilot), most_mib * bool(cpus))
    return Size(mib * MIB, cpus if scheduler.policy.most_overbook_cpus else math.inf) if mib else Size()


def make(scheduler: Scheduler, pilot: Snapshot) -> Offer:
    most, booked = scheduler.most(pilot), scheduler.booked
    if not scheduler.has_classes:
        return Offer(most, FIXED, [])
    left = Size(max(0, most.memory - booked.memory), max(0, most.cpus - booked.cpus))
    guaranteed = Size(*(max(0, min(pair)) for pair in zip(left, scheduler.guaranteed_room(pilot))))
    names = dict.fromkeys(ask.kind for ask in reversed(scheduler.asks.values()))
    names = dict.fromkeys(
        [*list(names)[:_KINDS_FROM_EACH_SOURCE], *scheduler.learnt.likeliest_kinds(_KINDS_FROM_EACH_SOURCE)]
    )
    asks = [Ask(*kinds.size_of(kind), kind) for kind in names]
    rooms: dict[str | None, Size] = {
        ask.kind: _room_for_kind(scheduler, ask, pilot, left)
        for ask in asks
        if ask.request <= pilot.budget.share
    }
    rooms[None] = _room_in_full(scheduler, pilot, left)
    # While extra payloads wait to move up, only a wide payload whose place was kept goes before them.
    least_cpus = scheduler.kept_cpus(pilot) or (None if scheduler.extra else 0)
    offered = [*rooms.values(), *([] if least_cpus is None else [guaranteed])]
    sure = Size(
        most.memory / scheduler.policy.most_overbook * scheduler.policy.sure_overbook,
        pilot.cpus if scheduler.policy.learns_cpus else most.cpus,
    )
    bookable = Size(
        *(max(floor, taken + max(more)) for floor, taken, more in zip(sure, booked, zip(*offered)))
    )
    openings = [
        _opening("guaranteed", None, guaranteed, least_cpus),
        *(_opening("extra", kind, room, 0) for kind, room in rooms.items()),
    ]
    return Offer(bookable, _reason(scheduler, pilot, asks, rooms), openings)


def _opening(place: PayloadClass, kind: str | None, room: Size, least_cpus: float | None) -> Opening:
    cpus = None if room.cpus == math.inf else round(room.cpus, 3)
    return {"class": place, "kind": kind, "memory": int(room.memory), "cpus": cpus, "least_cpus": least_cpus}


def _reason(scheduler: Scheduler, pilot: Snapshot, asks: list[Ask], rooms: dict[str | None, Size]) -> str:
    running = f"{len(scheduler.extra)} of {len(scheduler.asks)} payloads are extra"
    if not asks:
        return "learning: no kind of payload is known yet, so requests count in full"
    if fitting := sum(bool(rooms.get(ask.kind, Size()).memory) for ask in asks):
        return f"{running}, and {fitting} of {len(asks)} known kinds would fit"
    return f"{running}; for the latest kind {scheduler.why_not(asks[0], pilot)}"
