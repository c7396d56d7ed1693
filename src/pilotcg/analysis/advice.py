"""Chooses a policy from replays of what pilots' payloads did, and holds the replays against real pilots."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from pilotcg.analysis import fleet, replay, tally
from pilotcg.analysis.replay import Forecast, Run, Slot
from pilotcg.errors import Invalid
from pilotcg.policy.keys import AUTO, Policy, Prior

FACTORS = (1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0)
HIGHER_FACTORS = (4.0, 5.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 100.0)
CPU_FACTORS = (1.125, 1.25, 1.5, 2.0, 3.0, 4.0)
FEWEST_RUNS = 30
MOST_WORK_LOST = 0.02
_WORTHWHILE_GAIN = 1.03
_AUTOS_SHARE_OF_THE_GAIN = 0.8  # auto wins with this much, since fixed factors have hindsight
_BOTH_AUTO = Policy(overbook=AUTO, overbook_cpus=AUTO)


class Replays:
    """Replays that are compared with pilots which neither overbook nor kill a job for passing its request."""

    def __init__(
        self, runs: Sequence[Run], slot: Slot, headroom: float, after_each: Callable[[], object]
    ) -> None:
        self.slot, self._after_each = replay.shortened(slot, runs), after_each
        runs = random.Random(0).sample(runs, len(runs))  # so that the prior's two halves are alike
        self._runs = [run.under(run.request * headroom) for run in runs]
        unharmed = [attrs.evolve(run, uses=[min(use, run.request) for use in run.uses]) for run in runs]
        self._today = replay.replay(unharmed, self.slot, Policy())

    def forecast(self, policy: Policy, swap: int = 0) -> Forecast:
        self._after_each()
        return replay.replay(self._runs, self.slot, policy, swap).beside(self._today)

    def with_a_prior(self) -> Forecast:
        return replay.with_prior_from_others(self._runs, self.slot, _BOTH_AUTO).beside(self._today)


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
        sums = pilots.tallies["factor"][name]
        if fleet.is_baseline(factors) or not sums.cpu_seconds:
            continue
        try:
            policy = Policy.of(
                {"pool.overbook": factors["overbook"], "pool.overbook_cpus": factors["overbook_cpus"]}
            )
        except Invalid:
            continue
        yield Check(tally.row(name, sums), sums.lost / sums.cpu_seconds, replays().forecast(policy))


def is_harmless(forecast: Forecast) -> bool:
    """Kills at a limit are the same at any factor, so they do not count against one."""
    evicted = forecast.work_lost - forecast.lost_at_limit
    return evicted <= MOST_WORK_LOST and forecast.slowdown <= Policy().slowdown_max


def recommend(forecasts: Sequence[Forecast], real: Sequence[Check] = ()) -> Forecast:
    """The first forecast that gets nearly all of the gain, among those that do no harm."""
    acceptable = [each for each in forecasts if _is_acceptable(each, real)] or [forecasts[0]]
    best = max(forecast.cores_at_work for forecast in acceptable)
    return next(forecast for forecast in acceptable if forecast.cores_at_work * _WORTHWHILE_GAIN >= best)


def _is_acceptable(forecast: Forecast, real: Sequence[Check]) -> bool:
    return is_harmless(forecast) and not any(check.rules_out(forecast) for check in real)


def _fixed_factors(replays: Replays) -> tuple[list[Forecast], list[Forecast]]:
    """Forecasts for memory factors with the cores as granted, and for core factors with the memory that suits each."""

    def climb(found: list[Forecast], factors: Sequence[float], cpus: float) -> list[Forecast]:
        """Goes on through `factors` for as long as there is gain."""
        for factor in factors:
            if len(found) > 1 and found[-1].cores_at_work < found[-2].cores_at_work * 1.01:
                break
            found.append(replays.forecast(Policy(overbook=factor, overbook_cpus=cpus)))
        return found

    forecasts = climb([replays.forecast(Policy(overbook=factor)) for factor in FACTORS], HIGHER_FACTORS, 1.0)
    best, cores = [recommend(forecasts)], replays.slot.cpus
    for cpus in CPU_FACTORS:
        if int(cores * cpus) == int(cores * (best[-1].overbook_cpus or 1)):
            continue  # it adds no whole core
        # Factors below 1.25 are too close together for each to show a gain.
        factors = [f for f in FACTORS + HIGHER_FACTORS if f >= (best[-1].overbook or 1) and f != 1.1]
        best.append(recommend(climb([], factors, cpus)))
        if best[-1].cores_at_work < best[-2].cores_at_work * 1.01 or not is_harmless(best[-1]):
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
        return {"version": 1, "pool": {**pool, "prior": self.prior._asdict()}, **payload}


def advise(
    runs: Sequence[Run],
    slot: Slot,
    swap: int | None = None,
    headroom: float = 1.0,
    real: Sequence[Check] = (),
    after_replay: Callable[[], object] = lambda: None,
) -> Advice:
    replays = Replays(runs, slot, 1.0, after_replay)
    shown = (*_fixed_factors(replays), replays.forecast(_BOTH_AUTO), replays.with_a_prior())
    with_pause = replays.forecast(attrs.evolve(_BOTH_AUTO, on_shortage="pause"), swap) if swap else None
    for_memory, for_cpus, _, auto = shown
    if headroom > 1:
        replays = Replays(runs, slot, headroom, after_replay)
        (for_memory, for_cpus), auto = _fixed_factors(replays), replays.with_a_prior()
    best = fixed = recommend(for_memory + for_cpus, real)
    plain = for_memory[0].work
    enough = max(plain * _WORTHWHILE_GAIN, plain + _AUTOS_SHARE_OF_THE_GAIN * (fixed.work - plain))
    if _is_acceptable(auto, real) and auto.work >= enough:
        best = auto
    return Advice(
        *shown, with_pause, recommend(for_memory, real), fixed, best, headroom, replay.prior_from(runs)
    )
