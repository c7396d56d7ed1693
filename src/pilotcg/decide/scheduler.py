"""Who may start, in which class, and who must go. The manager, observing and the replay all ask this one object.

With `auto`, a payload is *guaranteed* if its request fits the allocation beside the other guaranteed ones. Any other
is *extra*: it starts only if it is expected to fit, gets the cores that are left, and is evicted first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import draining, shortage, tuning
from pilotcg.decide.budget import Budget
from pilotcg.decide.crowding import Load
from pilotcg.decide.experience import Experience
from pilotcg.decide.kinds import Habits
from pilotcg.decide.outlook import Newcomer, Outlook
from pilotcg.decide.snapshot import Ask, Snapshot, Use
from pilotcg.policy.keys import Policy
from pilotcg.wire.documents import Cause

_ROUNDING = 1e-6

# What can keep a payload out. `why_not` fills in the figures.
UNUSABLE = "the pilot has only {attainable} left for payloads"
PAUSED = "a paused payload must go on first"
FULLY_BOOKED = "{booked} of {bookable} is booked{leftovers}"
NO_CORES = "{booked_cpus:g} of {bookable_cpus:.3g} are booked"
IN_USE = "the pool is using {used} of {limit}"
WOULD_BE_EVICTED = "it would only be evicted again"
NOT_GUARANTEED = "it was evicted before or asks for a guarantee, and no guaranteed place is free"
MAY_NOT_FIT = "its kind is not expected to fit in memory beside the others"
MAY_BE_LOST = "evictions have cost what pool.loss_max allows, so requests count in full"
UNPROVEN = "no payload of its kind has finished yet, and enough such are extra"
NONE_IDLE = "too few cores are idle for its kind"
NOT_TIMED = "it cannot be measured here how long payloads wait for a core"
TOO_LATE = "its kind is not expected to finish before the pilot ends"


class Size(NamedTuple):
    memory: float = 0
    cpus: float = 0

    def plus(self, ask: Ask, times: int = 1) -> Size:
        return Size(self.memory + times * ask.request, round(self.cpus + times * ask.cpus, 6))


class Scheduler:
    def __init__(self, policy: Policy, learnt: Experience | None = None) -> None:
        self.policy, self.learnt = policy, learnt or Experience(policy.prior)
        self.asks: dict[str, Ask] = {}  # of the running payloads, in the order of admission
        self.extra: set[str] = set()
        self.booked = self.guaranteed = Size()
        self._kept_cpus, self._kept_until = 0.0, -math.inf  # a wide payload's place
        self._is_kept_for_a_match = False
        self._outlook: tuple[Snapshot, Outlook] | None = None

    @property
    def has_classes(self) -> bool:
        return self.policy.is_learning

    def most(self, pilot: Snapshot) -> Size:
        """What may ever be booked."""
        budget, cpus = pilot.budget, self.policy.most_overbook_cpus
        return Size(
            int(budget.usable_share * self.policy.most_overbook), pilot.cpus * cpus if cpus else math.inf
        )

    def guaranteed_room(self, pilot: Snapshot) -> Size:
        """A resource that has a fixed factor plays no part in the classes."""
        policy, taken = self.policy, self.guaranteed
        memory = pilot.budget.share - pilot.budget.leftovers - taken.memory
        cpus = pilot.cpus - taken.cpus + _ROUNDING if taken.cpus else math.ceil(pilot.cpus)
        return Size(memory if policy.learns_memory else math.inf, cpus if policy.learns_cpus else math.inf)

    def kept_cpus(self, pilot: Snapshot) -> float:
        """How wide a payload must be to get a guaranteed place now."""
        return self._kept_cpus if self.extra and pilot.age < self._kept_until else 0

    def has_guaranteed_place(self, ask: Ask, pilot: Snapshot) -> bool:
        room = self.guaranteed_room(pilot)
        return ask.request <= room.memory and self.kept_cpus(pilot) <= ask.cpus <= room.cpus

    def why_closed(self, pilot: Snapshot) -> str | None:
        """What keeps every payload out, whatever it asks for."""
        if not pilot.budget.is_usable:
            return UNUSABLE
        if pilot.has_paused:
            return PAUSED
        return IN_USE if pilot.used >= self.policy.warn_at * pilot.budget.limit else None

    def obstacle(self, ask: Ask, pilot: Snapshot, count: int = 1) -> str | None:
        """What keeps that many such payloads from starting now."""
        budget, booked, most = pilot.budget, self.booked, self.most(pilot)
        if (closed := self.why_closed(pilot)) and closed is not IN_USE:
            return closed
        is_crowded_out = budget.leftovers and ask.request > budget.attainable
        if booked.memory + count * ask.request > most.memory or is_crowded_out:
            return FULLY_BOOKED
        kept = self.kept_cpus(pilot)  # narrower payloads must leave these to be booked
        cpus = booked.cpus + count * ask.cpus + (kept if ask.cpus < kept else 0)
        if cpus > most.cpus + _ROUNDING and (booked.cpus or count > 1):
            return NO_CORES
        if closed:
            return closed
        if self.asks and ask.expected_use >= self.policy.warn_at * budget.limit - pilot.used:
            return WOULD_BE_EVICTED
        if not self.has_classes:
            return None
        has_place = count == 1 and self.has_guaranteed_place(ask, pilot)
        if has_place and self._goes_before_the_extras(ask, pilot):
            return MAY_NOT_FIT if self._is_known_not_to_fit(ask, pilot) else None
        if not has_place and (ask.needs_guarantee or self.learnt.was_evicted(ask.name)):
            return NOT_GUARANTEED
        return self._obstacle_to_extra(ask, pilot, count)

    def _goes_before_the_extras(self, ask: Ask, pilot: Snapshot) -> bool:
        """Extra payloads have the first claim on room that comes free, or a stream of others would crowd them out."""
        return bool(self.kept_cpus(pilot)) or all(self.asks[id].priority < ask.priority for id in self.extra)

    def _is_known_not_to_fit(self, ask: Ask, pilot: Snapshot) -> bool:
        """The pool is a little smaller than the allocation, so even guaranteed payloads can be too much for it."""
        limit = pilot.budget.attainable
        if not self.asks or self.extra or self.booked.memory + ask.request <= limit:
            return False
        newcomer = (outlook := self.outlook(pilot)).newcomer(ask)
        return outlook.known_peaks(newcomer) > limit and not outlook.has_memory_for(newcomer, 1, limit, 0)

    def _obstacle_to_extra(self, ask: Ask, pilot: Snapshot, count: int) -> str | None:
        policy, outlook = self.policy, self.outlook(pilot)
        newcomer, speed = outlook.newcomer(ask), 1.0
        if policy.learns_cpus and self.booked.cpus + count * ask.cpus > pilot.cpus + _ROUNDING and ask.cpus:
            if not pilot.can_time_waits:
                return NOT_TIMED
            speed = self._speed_to_expect(newcomer, count, pilot)
            if not speed and draining.has_room_for(newcomer, count, outlook, pilot):
                speed = tuning.DRAINING_SPEED
            if not speed:
                return NONE_IDLE
        is_late = newcomer.seconds * tuning.LATENESS / speed > pilot.time_left
        if is_late or draining.is_prolonged_by(newcomer, speed, outlook, pilot):
            return TOO_LATE
        limit = pilot.budget.attainable - self._memory_kept_from(ask, pilot)
        if not policy.learns_memory or self.booked.memory + count * ask.request <= limit:
            return None
        if 0 < newcomer.floor < ask.request:
            extras = [outlook.newcomer(self.asks[id]) for id in self.extra]
            at_risk = sum(each.unexpected for each in extras if each.floor)
            if at_risk + (count - 0.5) * newcomer.unexpected > tuning.UNKNOWN_EXTRA * pilot.budget.share:
                return UNPROVEN
        if (caution := self.learnt.caution(pilot, policy.loss_max)) == 1:
            return MAY_BE_LOST
        deviations = tuning.DEVIATIONS + caution * (tuning.DEVIATIONS_AT_LOSS_MAX - tuning.DEVIATIONS)
        return None if outlook.has_memory_for(newcomer, count, limit, deviations) else MAY_NOT_FIT

    def _memory_kept_from(self, ask: Ask, pilot: Snapshot) -> int:
        """A kept place has its cores' share. The next wide payload would evict whatever had started on that."""
        if pilot.age >= self._kept_until or self.has_guaranteed_place(ask, pilot):
            return 0
        share = pilot.budget.share * self._kept_cpus / pilot.cpus
        return int(max(0, min(share, self.guaranteed_room(pilot).memory)))

    def _speed_to_expect(self, newcomer: Newcomer, count: int, pilot: Snapshot) -> float:
        """0 if it would be too slow, or would slow the others too much."""
        most_slowdown, wanted, cores = self.policy.slowdown_max, count * newcomer.busy, pilot.cpus
        load = self.outlook(pilot).load
        if load.busy + tuning.LEAST_IDLE * wanted > cores * most_slowdown:
            return 0
        if (slowdown := self.slowdown(pilot)) > (1 + most_slowdown) / 2:
            # Others on the node may have some of the cores.
            cores = Load.of([use.busy for use in self._not_meant_to_wait(pilot)]).cores_for(
                1 / slowdown, cores
            )
        if not pilot.has_cpu_classes:
            speed = load.plus(newcomer.busy, count).speed(cores)
            return speed if speed * most_slowdown >= 1 else 0
        if (idle := cores - load.busy) < tuning.LEAST_IDLE * wanted:
            return 0
        of_extras = sum(use.busy for id, use in pilot.uses.items() if id in self.extra)
        return min(1, (idle + of_extras) / (wanted + of_extras)) if wanted else 1

    def _not_meant_to_wait(self, pilot: Snapshot) -> list[Use]:
        return [use for id, use in pilot.uses.items() if not (pilot.has_cpu_classes and id in self.extra)]

    def slowdown(self, pilot: Snapshot) -> float:
        """How many times as long the payloads now take that are not meant to wait, weighted by their CPU use."""
        uses = self._not_meant_to_wait(pilot)
        got = sum(use.busy * use.speed for use in uses)
        return sum(use.busy for use in uses) / got if got else 1.0

    def outlook(self, pilot: Snapshot) -> Outlook:
        if self._outlook is None or self._outlook[0] is not pilot:
            running = [(ask, pilot.uses.get(id) or Use()) for id, ask in self.asks.items()]
            self._outlook = pilot, Outlook(running, self.learnt, pilot)
        return self._outlook[1]

    def why_not(self, ask: Ask, pilot: Snapshot) -> str | None:
        if (obstacle := self.obstacle(ask, pilot)) is None:
            return None
        budget, most = pilot.budget, self.most(pilot)
        left = f", and ended payloads left {format_size(budget.leftovers)} behind" if budget.leftovers else ""
        sizes = {"request": ask.request, "booked": self.booked.memory, "bookable": most.memory}
        sizes |= {"used": pilot.used, "limit": budget.limit, "attainable": budget.attainable}
        cores = {"cpus": ask.cpus, "booked_cpus": self.booked.cpus, "bookable_cpus": most.cpus}
        figures = {name: format_size(int(size)) for name, size in sizes.items()}
        wanted = {FULLY_BOOKED: " for {request}", NO_CORES: " for {cpus:g} CPUs"}.get(obstacle, "")
        return f"there is no room{wanted}: {obstacle}".format(leftovers=left, **figures, **cores)

    def why_not_grow(self, id: str, more: int, pilot: Snapshot) -> str | None:
        """A payload may grow by what a newcomer of which nothing is known could have."""
        growth = Ask(more, 0, "/0/0/growth", self.asks[id].priority)
        obstacle = self.obstacle(growth, attrs.evolve(pilot, used=0, has_paused=False))
        return None if obstacle in (None, NO_CORES) else self.why_not(growth, pilot)

    def admit(self, id: str, ask: Ask, pilot: Snapshot) -> Ask:
        """Book it, whatever stands against that. Each eviction makes one later payload of that name need a guarantee."""
        if self.learnt.was_evicted(ask.name, forget=True):
            ask = ask._replace(needs_guarantee=True)
        # A negotiator may have matched it just before the wide one ended. A guarantee goes before the kept place.
        is_in_a_kept_place = False
        if self._is_kept_for_a_match and ask.needs_guarantee:
            self._kept_until = -math.inf
        elif self._is_kept_for_a_match:
            is_in_a_kept_place = pilot.age < self._kept_until and ask.cpus < self._kept_cpus
        is_extra = self.has_classes and (is_in_a_kept_place or not self.has_guaranteed_place(ask, pilot))
        if not is_extra:
            self._kept_until = -math.inf
        outlook = self._outlook
        self.book(id, ask, is_extra=is_extra)
        if outlook and outlook[0] is pilot:
            outlook[1].add(ask)
            self._outlook = outlook
        return ask

    def book(self, id: str, ask: Ask, *, is_extra: bool) -> None:
        """Also for a payload that an earlier manager admitted, and for one whose request has changed."""
        self._count(id, -1)
        self.asks[id] = ask
        (self.extra.add if is_extra else self.extra.discard)(id)
        self._count(id, 1)

    def _count(self, id: str, times: int) -> None:
        self._outlook = None
        if ask := self.asks.get(id):
            self.booked = self.booked.plus(ask, times)
            self.guaranteed = self.guaranteed.plus(ask, 0 if id in self.extra else times)

    def release(self, id: str, age: float, lifetime: float | None, *, is_matched: bool = False) -> None:
        """`age` and `lifetime` are the pilot's. If it `is_matched`, its successor comes through a negotiator."""
        self._count(id, -1)
        ask, is_kept = self.asks.pop(id, None), age < self._kept_until
        if ask and id not in self.extra and ask.cpus > max(1, self._kept_cpus * is_kept):
            self._kept_cpus, self._is_kept_for_a_match = ask.cpus, is_matched
            seconds = tuning.PLACE_KEPT * (lifetime or tuning.USUAL_LIFETIME)
            self._kept_until = age + (max(seconds, tuning.SHORTEST_CYCLE) if is_matched else seconds)
        self.extra.discard(id)

    def note_success(self, id: str, habits: Habits, began: float) -> None:
        if self.has_classes and id in self.asks:
            self.learnt.note_success(self.asks[id].kind, habits, began)

    def note_loss(self, id: str, cpu_seconds: float) -> None:
        """A guaranteed payload goes only when no extra one runs, so that is no reason to overbook less."""
        if self.has_classes and id in self.asks:
            self.learnt.note_loss(self.asks[id].name, cpu_seconds if id in self.extra else 0)

    def reclassify(self, pilot: Snapshot) -> set[str]:
        """Give the guaranteed places out again, by priority and then by age. Returns those whose class has changed."""
        if self.kept_cpus(pilot):
            extras = (id for id in self.asks if id in self.extra)
            as_wide = (id for id in extras if self.has_guaranteed_place(self.asks[id], pilot))
            if (heir := next(as_wide, None)) is None:
                return set()
            self.book(heir, self.asks[heir], is_extra=False)
            self._kept_until = -math.inf
            return {heir} ^ self.reclassify(pilot)
        if not self.extra:
            return set()
        before = set(self.extra)

        def precedence(id: str) -> tuple[bool, int, bool, bool]:
            may_be_extra, was_extra = not self.asks[id].needs_guarantee, id in before
            return may_be_extra or was_extra, -self.asks[id].priority, was_extra, may_be_extra

        # The guaranteed keep their places, unless the room has shrunk or an extra one outranks any.
        highest = max(self.asks[id].priority for id in before)
        is_outranked = any(ask.priority < highest for id, ask in self.asks.items() if id not in before)
        if is_outranked or min(self.guaranteed_room(pilot)) < 0:
            self.extra, self.guaranteed = set(self.asks), Size()
        room = self.guaranteed_room(pilot)
        for id in sorted((id for id in self.asks if id in self.extra), key=precedence):
            if (ask := self.asks[id]).request <= room.memory and ask.cpus <= room.cpus:
                self.extra.remove(id)
                self.guaranteed = self.guaranteed.plus(ask)
                room = self.guaranteed_room(pilot)
        return before ^ self.extra

    def must_go(self, pilot: Snapshot) -> tuple[str, Cause] | None:
        """A payload to evict although memory is not short, and why."""
        starved = self._starved(pilot)
        return (starved, "starved") if starved else None

    def _starved(self, pilot: Snapshot) -> str | None:
        """The newest extra payload that has crawled for so long that it had better start again elsewhere."""
        for id in reversed(self.asks) if self.extra and pilot.has_cpu_classes else ():
            if id in self.extra and (use := pilot.uses.get(id)):
                has_lost_much = use.waited > max(tuning.STARVED_FOR * pilot.life, use.age)
                if has_lost_much and use.speed < tuning.STARVED_SPEED:
                    return id
        return None

    def victims(
        self, members: Iterable[shortage.Member], used: int, budget: Budget, grace: float, now: float
    ) -> list[shortage.Step]:
        """Who must go, now that the pool uses that much."""
        classed = [member.as_extra() if member.candidate.id in self.extra else member for member in members]
        return shortage.resolve(classed, used, budget, grace, now)
