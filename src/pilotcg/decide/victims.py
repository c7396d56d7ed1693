"""Who dies first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import attrs

from pilotcg.base.units import MIB, format_size

Standing = tuple[bool, int, bool]
HIGHEST_SCORE = 1000
_AGE_STEPS = 4  # few, so that one launch does not change every payload's score


@attrs.frozen
class Candidate:
    id: str
    priority: int
    request: int
    used: int
    started: float
    lasting: int = 0  # the part of its use that would outlive it, in tmpfs or System V segments
    growth: int = 0  # what it gained in the last second or so, as far as its limit lets it go on
    unowned: int = 0  # what it alone keeps in the pool, without being charged for it
    is_extra: bool = False

    @property
    def frees(self) -> int:
        return self.used - self.lasting + self.unowned

    @property
    def standing(self) -> Standing:
        """The payload with the lowest standing is evicted first."""
        return not self.is_extra, self.priority, self.used <= self.request


def in_eviction_order(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: (candidate.standing, -candidate.started, candidate.id))


def eviction_margin(pool_limit: int) -> int:
    """How far below its limit an eviction must bring the pool to be worth a payload."""
    return max(MIB, min(pool_limit // 100, 64 * MIB))


def choose(candidates: Iterable[Candidate], needed: int) -> list[Candidate]:
    """The least valuable payloads that free `needed` bytes, with none that could be spared in the last one's class."""
    chosen, freed = [], 0
    for candidate in in_eviction_order(candidates):
        if freed < needed and candidate.frees > 0:
            chosen.append(candidate)
            freed += candidate.frees
    for candidate in reversed(chosen[:-1]):
        if freed - candidate.frees >= needed and candidate.is_extra == chosen[-1].is_extra:
            chosen.remove(candidate)
            freed -= candidate.frees
    return chosen


def choose_allowing_for_growth(candidates: Sequence[Candidate], needed: int) -> list[Candidate]:
    """A small victim is no use if the others will take its memory within a second, and a larger one must follow.

    That is a guess, so it only ever replaces victims by an equal one, and never adds any.
    """
    chosen = choose(candidates, needed)
    growth = sum(candidate.growth for candidate in candidates) - sum(victim.growth for victim in chosen)
    if not chosen or sum(victim.frees for victim in chosen) >= needed + growth:
        return chosen
    equals = [c for c in candidates if c.standing == chosen[-1].standing and c.growth <= c.used // 8]
    return next(([c] for c in in_eviction_order(equals) if c.frees >= needed + growth), chosen)


def why_chosen(victim: Candidate, candidates: Sequence[Candidate]) -> str:
    has_equals = any(
        other.id != victim.id and other.standing[:2] == victim.standing[:2] for other in candidates
    )
    if len(candidates) == 1:
        return "it was the only payload"
    if victim.is_extra and not has_equals:
        return "it was an extra payload, and no other stood as low"
    if victim.used > victim.request and has_equals:
        return f"it used {format_size(victim.used)}, more than the {format_size(victim.request)} it asked for"
    if has_equals:
        which = "newest extra one" if victim.is_extra else "newest"
        return f"it was the {which} at priority {victim.priority} that was large enough to help"
    return f"its priority, {victim.priority}, was the lowest among those large enough to help"


def score_for(standing: Standing, standings: list[Standing], age: float, floor: int) -> int:
    """oom_score_adj, above the pilot's `floor`. `age` is 0 for the newest of its standing, and below 1."""
    lowest = min(max(floor, 0) + 1, HIGHEST_SCORE)
    rank = standings.index(standing)
    # Age gets a fifth of each step, so that standing weighs most against the kernel's regard for size.
    position = (rank + int(age * _AGE_STEPS) / _AGE_STEPS / 5) / max(len(standings) - 0.8, 1)
    return round(HIGHEST_SCORE - (HIGHEST_SCORE - lowest) * position)


def scores(candidates: Iterable[Candidate], floor: int) -> dict[str, int]:
    ordered = in_eviction_order(candidates)
    standings = sorted({candidate.standing for candidate in ordered})
    result = {}
    for standing, group in itertools.groupby(ordered, key=lambda candidate: candidate.standing):
        equals = list(group)
        for index, candidate in enumerate(equals):
            result[candidate.id] = score_for(standing, standings, index / len(equals), floor)
    return result
