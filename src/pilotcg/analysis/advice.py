"""Chooses factors from replays of what a pilot's payloads did."""

from __future__ import annotations

import array
import collections
import random
import statistics
from collections.abc import Callable, Iterable, Sequence

import attrs

from pilotcg.analysis.replay import Forecast, Run, Slot, replay
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.wire.documents import Entry

FACTORS = (1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0)
HIGHER_FACTORS = (4.0, 5.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 100.0)
CPU_FACTORS = (1.25, 1.5, 2.0, 3.0, 4.0)
FEWEST_RUNS = 30
MOST_RUNS = 6000
MOST_WORK_LOST = 0.05
_WORTHWHILE_GAIN = 1.03


def _with_plateaus(profile: Sequence[tuple[float, int]]) -> list[tuple[float, int]]:
    """Release 0.1.0 recorded only changes, so a long time before a steep fall is a plateau, not a slope."""
    points: list[tuple[float, int]] = []
    for age, used in sorted(dict(profile).items()):
        if points and used < points[-1][1] / 2 and age > points[-1][0] + 1:
            points.append((age - 0.5, points[-1][1]))
        points.append((age, used))
    return points


def as_run(entry: Entry) -> Run | None:
    """The record of a payload that was evicted, or stopped with its pilot, is cut short; its rerun stands for it."""
    report, request, cpus = entry["report"], entry["report"]["memory"]["request"] or 0, entry.get("cpus")
    paused = report.get("paused_seconds")
    seconds = (report["wall_seconds"] or 0) - (paused if isinstance(paused, float) else 0)
    was_signalled = report["outcome"] == "signaled" and not report.get("cause")
    ran_its_course = was_signalled or report["outcome"] in ("exited", "memory_limit")
    if not ran_its_course or entry["nested"] or seconds <= 0 or request <= 0:
        return None
    points = _with_plateaus(entry["profile"]) or [(0.0, report["memory"]["peak"] or 0)]
    is_over = report.get("would_have") == "memory_limit"
    cpu_rate = max(0, report["cpu_seconds"] or 0) / seconds
    if is_over:  # it was only observed, and enforcement would have ended it at its request
        seconds = next((age for age, used in points if used > request and age > 0), seconds)
        points = [(age, min(used, request)) for age, used in points]
    return Run(
        request=request,
        priority=entry["priority"],
        seconds=seconds,
        cpu_seconds=cpu_rate * seconds,
        times=array.array("d", (age for age, _ in points)),
        uses=array.array("d", (max(0, used) for _, used in points)),
        succeeded=report["outcome"] == "exited" and not is_over,
        cpus=cpus if isinstance(cpus, (int, float)) and cpus > 0 else 1.0,
    )


def sample(
    entries: Iterable[Entry], note_too_large: Callable[[int], object] = lambda _: None
) -> tuple[list[Run], Slot | None]:
    """An even sample of the runs, in their order, and the commonest kind of pilot. It keeps no more than that."""
    kept: list[tuple[int, Run]] = []
    pools: collections.Counter[tuple[int, float, int, float]] = collections.Counter()
    dice, seen = random.Random(0), 0
    for entry in entries:
        pool = entry["pool"]
        if min(pool["allocation"], pool["limit"], pool["cpus"]) > 0:
            pools[pool["allocation"], pool["cpus"], pool["limit"], pool["admit_below"]] += 1
        if run := as_run(entry):
            if len(kept) < MOST_RUNS:
                kept.append((seen, run))
            elif (place := dice.randrange(seen + 1)) < MOST_RUNS:
                kept[place] = seen, run
            seen += 1
    if not pools:
        return [], None
    shapes: collections.Counter[tuple[int, float]] = collections.Counter()
    for (allocation, cpus, _, _), count in pools.items():
        shapes[allocation, cpus] += count
    allocation, cpus = shapes.most_common(1)[0][0]
    alike = [key for key in pools if key[:2] == (allocation, cpus)]
    limit = statistics.median_low(key[2] for key in alike for _ in range(min(pools[key], MOST_RUNS)))
    runs = [run for _, run in sorted(kept, key=lambda pair: pair[0]) if run.request <= allocation]
    if len(runs) < len(kept):
        note_too_large(len(kept) - len(runs))
    return runs, Slot(allocation, limit, cpus, alike[-1][3])


def recommend(forecasts: Sequence[Forecast]) -> Forecast:
    """The first that gets nearly all of the gain, among those that lose little work."""
    acceptable = [each for each in forecasts if each.work_lost <= MOST_WORK_LOST] or [forecasts[0]]
    best = max(forecast.cores_at_work for forecast in acceptable)
    return next(forecast for forecast in acceptable if forecast.cores_at_work * _WORTHWHILE_GAIN >= best)


@attrs.frozen
class Advice:
    forecasts: list[Forecast]  # for memory factors, with the cores as granted
    cpu_forecasts: list[Forecast]  # for core factors, each with the memory factor that suits it
    auto: Forecast
    auto_pause: Forecast | None


def advise(
    runs: Sequence[Run], slot: Slot, swap: int | None, after_replay: Callable[[], object] = lambda: None
) -> Advice:
    def forecast(policy: Policy) -> Forecast:
        result = replay(runs, slot, policy, swap or 0)
        after_replay()
        return result

    def climb(found: list[Forecast], factors: Sequence[float], cpus: float) -> list[Forecast]:
        """Goes on through `factors` for as long as there is gain."""
        for factor in factors:
            if len(found) > 1 and found[-1].cores_at_work < found[-2].cores_at_work * 1.01:
                break
            found.append(forecast(Policy(overbook=factor, overbook_cpus=cpus)))
        return found

    forecasts = climb([forecast(Policy(overbook=factor)) for factor in FACTORS], HIGHER_FACTORS, 1.0)
    best = [recommend(forecasts)]
    for cpus in CPU_FACTORS:
        # Factors below 1.25 are too close together for each to show a gain.
        factors = [f for f in FACTORS + HIGHER_FACTORS if f >= (best[-1].overbook or 1) and f != 1.1]
        best.append(recommend(climb([], factors, cpus)))
        if best[-1].cores_at_work < best[-2].cores_at_work * 1.01:
            break
    auto = Policy(overbook=AUTO, overbook_cpus=AUTO)
    with_pause = forecast(attrs.evolve(auto, on_shortage="pause")) if swap else None
    return Advice(forecasts, best[1:], forecast(auto), with_pause)
