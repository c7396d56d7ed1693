"""Chooses a policy from replays of what pilots' payloads did, and holds the replays against real pilots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from pilotcg.analysis import fleet, replay, tally
from pilotcg.analysis.negotiator import Workload
from pilotcg.analysis.replay import Forecast
from pilotcg.analysis.replayed_pilot import Slot
from pilotcg.analysis.runs import Run, prior_from
from pilotcg.decide.scheduler import FULLY_BOOKED, NO_CORES
from pilotcg.errors import Invalid
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.policy.prior import Prior

FACTORS = (1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0)
HIGHER_FACTORS = (4.0, 5.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 100.0)
CPU_FACTORS = (1.125, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0)
FEWEST_RUNS = 30
MOST_WORK_LOST = 0.02
_WORTHWHILE_GAIN = 1.03
_AUTOS_SHARE_OF_THE_GAIN = 0.8  # auto wins with this much, since fixed factors have hindsight
_EFFORT, _EFFORT_FOR_AUTO = 150_000, 500_000
_PLAIN, _BOTH_AUTO = Policy(), Policy(overbook=AUTO, overbook_cpus=AUTO)


class Replays:
    """Replays that are compared with today's pilots, which kill no job for passing its request."""

    def __init__(
        self,
        runs: Sequence[Run],
        slot: Slot,
        headroom: float,
        after_each: Callable[[], object],
        today: Policy = _PLAIN,
    ) -> None:
        self.slot, self._after_each = slot, after_each
        self._workload = replay.workload_for([run.under(run.request * headroom) for run in runs], slot)
        unharmed = [
            run
            if run.peak <= run.request
            else attrs.evolve(run, uses=[min(use, run.request) for use in run.uses])
            for run in runs
        ]
        self._today = replay.replay(replay.workload_for(unharmed, slot), slot, today, effort=_EFFORT)
        self._done = [self._today] if all(run.peak <= run.request for run in runs) else []

    def _alike(self, policy: Policy) -> replay.Replayed | None:
        """An earlier replay that would come out the same, because the factor that is now higher kept nobody out."""
        for done in self._done:
            factors = (
                (FULLY_BOOKED, done.policy.most_overbook, policy.most_overbook),
                (NO_CORES, done.policy.most_overbook_cpus or 1, policy.most_overbook_cpus or 1),
            )
            if all(
                old == new or (old < new and obstacle not in done.obstacles) for obstacle, old, new in factors
            ):
                return attrs.evolve(
                    done, policy=attrs.evolve(policy, overbook_cpus=policy.overbook_cpus or 1.0)
                )
        return None

    def forecast(self, policy: Policy, swap: int = 0, workload: Workload | None = None) -> Forecast:
        self._after_each()
        if policy.is_learning:
            workload = workload or self._workload
            return replay.replay(workload, self.slot, policy, swap=swap, effort=_EFFORT_FOR_AUTO).forecast(
                self._today
            )
        if not (found := self._alike(policy)):
            self._done.append(found := replay.replay(self._workload, self.slot, policy, effort=_EFFORT))
        return found.forecast(self._today)

    def with_a_prior(self) -> Forecast:
        """Every other payload gives the prior, and the rest are replayed."""
        judged, others = self._workload.halves()
        return self.forecast(attrs.evolve(_BOTH_AUTO, prior=prior_from(others)), workload=judged)


class Check(NamedTuple):
    """What overbooked pilots really lost, beside the forecast for pilots like them."""

    real: tally.Row
    evicted: float  # the part of their loss that overbooking caused
    forecast: Forecast

    def rules_out(self, other: Forecast) -> bool:
        """Whether these pilots lost too much, and `other` is no more careful than they were."""
        own = self.forecast
        if self.evicted <= MOST_WORK_LOST or other.overbook == 1:
            return False
        if other.overbook is None:  # its forecast is trusted only if theirs came true
            return own.overbook is None or is_harmless(own)
        return other.work >= own.work if own.overbook is None else other.overbook >= own.overbook


def checks(pilots: fleet.Fleet, replays: Callable[[], Replays]) -> Iterator[Check]:
    for name, factors in pilots.factors.items():
        sums = pilots.tallies["factor"][name,]
        if fleet.is_baseline(factors) or not (cpu_seconds := sums.ended["cpu_seconds"]):
            continue
        try:
            policy = Policy.of(
                {"pool.overbook": factors["overbook"], "pool.overbook_cpus": factors["overbook_cpus"]}
            )
        except Invalid:
            continue
        yield Check(
            tally.row(name, sums, pilots.whole.work),
            sums.ended["cpu_seconds_lost"] / cpu_seconds,
            replays().forecast(policy),
        )


def is_harmless(forecast: Forecast) -> bool:
    """Kills at a limit are the same at any factor, so they do not count against one. With auto only extra payloads wait."""
    evicted = forecast.work_lost - forecast.lost_at_limit
    return evicted <= MOST_WORK_LOST and (
        forecast.slowdown <= Policy().slowdown_max or forecast.overbook_cpus is None
    )


def recommend(forecasts: Sequence[Forecast], real: Sequence[Check] = ()) -> Forecast:
    """The first forecast that gets nearly all of the gain, among those that do no harm."""
    acceptable = [each for each in forecasts if _is_acceptable(each, real)] or [forecasts[0]]
    best = max(forecast.work for forecast in acceptable)
    return next(forecast for forecast in acceptable if forecast.work * _WORTHWHILE_GAIN >= best)


def _is_acceptable(forecast: Forecast, real: Sequence[Check]) -> bool:
    return is_harmless(forecast) and not any(check.rules_out(forecast) for check in real)


def _fixed_factors(replays: Replays) -> tuple[list[Forecast], list[Forecast]]:
    """Forecasts for memory factors with the cores as granted, and for core factors with the memory that suits each."""

    def climb(found: list[Forecast], factors: Sequence[float], cpus: float) -> list[Forecast]:
        """Goes on through `factors` for as long as there is gain."""
        for factor in factors:
            if len(found) > 1 and (found[-1].work < found[-2].work * 1.01 or not is_harmless(found[-1])):
                break
            found.append(replays.forecast(Policy(overbook=factor, overbook_cpus=cpus)))
        return found

    forecasts = climb([replays.forecast(Policy(overbook=factor)) for factor in FACTORS], HIGHER_FACTORS, 1.0)
    best, cores = [recommend(forecasts)], replays.slot.cpus
    for cpus in CPU_FACTORS:
        if int(cores * cpus) == int(cores * (best[-1].overbook_cpus or 1)):
            continue  # it adds no whole core
        # The last factor, and those from the first that leaves room for the added cores' payloads
        last = best[-1].overbook or 1
        enough = last * cpus / (best[-1].overbook_cpus or 1)
        factors = [f for f in FACTORS + HIGHER_FACTORS if f == last or f >= max(0.95 * enough, 1.25, last)]
        found = recommend(climb([], factors, cpus))
        best += [found] if found.work != best[-1].work else []
        # A wide payload needs a whole further place, so a step without gain may be followed by one with much.
        if found.slowdown > Policy().slowdown_max:
            break
    return forecasts, best[1:]


@attrs.frozen
class Advice:
    """Only the forecasts from `best_for_memory` on include the recommended payload.headroom."""

    forecasts: list[Forecast]
    cpu_forecasts: list[Forecast]
    auto: Forecast
    auto_warm: Forecast
    auto_pause: Forecast | None
    best_for_memory: Forecast
    best_fixed: Forecast
    recommended: Forecast
    headroom: float
    prior: Prior

    @property
    def overbooks(self) -> bool:
        return (self.recommended.overbook, self.recommended.overbook_cpus) != (1, 1)

    def policy(self) -> dict[str, object]:
        """The recommendation, in the form of a policy file."""
        best = self.recommended
        pool = {"overbook": best.overbook or "auto", "overbook_cpus": best.overbook_cpus or "auto"}
        payload = {"payload": {"headroom": self.headroom}} if self.headroom > 1 else {}
        return {"version": 1, "pool": {**pool, "prior": self.prior.as_written()}, **payload}


def advise(
    runs: Sequence[Run],
    slot: Slot,
    swap: int | None = None,
    headroom: float = 1.0,
    real: Sequence[Check] = (),
    after_replay: Callable[[], object] = lambda: None,
    today: Policy = _PLAIN,
) -> Advice:
    replays = Replays(runs, slot, 1.0, after_replay, today)
    shown = (*_fixed_factors(replays), replays.forecast(_BOTH_AUTO), replays.with_a_prior())
    with_pause = replays.forecast(attrs.evolve(_BOTH_AUTO, on_shortage="pause"), swap) if swap else None
    for_memory, for_cpus, _, auto = shown
    if headroom > 1:
        replays = Replays(runs, slot, headroom, after_replay, today)
        (for_memory, for_cpus), auto = _fixed_factors(replays), replays.with_a_prior()
    best = fixed = recommend(for_memory + for_cpus, real)
    plain = for_memory[0].work
    enough = max(plain * _WORTHWHILE_GAIN, plain + _AUTOS_SHARE_OF_THE_GAIN * (fixed.work - plain))
    if _is_acceptable(auto, real) and auto.work >= enough:
        best = auto
    return Advice(*shown, with_pause, recommend(for_memory, real), fixed, best, headroom, prior_from(runs))
