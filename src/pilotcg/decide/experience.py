"""What a pilot has learnt: the habits of each kind, who was evicted, and what evictions have cost."""

from __future__ import annotations

import collections
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pilotcg.decide import kinds, tuning
from pilotcg.decide.kinds import Course, Habits
from pilotcg.decide.snapshot import Snapshot
from pilotcg.policy.prior import Prior

_MOST_KINDS, _MOST_EVICTED = 64, 256
_PRIORS_WEIGHT = 8  # in payloads, so that this pilot's own soon count for more


def _mark(name: str) -> int:
    return zlib.crc32(ascii(name).encode())


class Known(NamedTuple):
    course: Course
    last_start: float | None  # the pilot's age when the latest one to succeed here began; None for a prior
    seconds: float  # that nearly all finish within


class Experience:
    def __init__(self, prior: Prior | None, saved: Mapping[str, Any] | None = None) -> None:
        """`saved` has the records that `records` gave."""
        self._prior, saved = prior, saved or {}
        self._prior_has_kinds = bool(prior and prior.kinds)  # any other says nothing of one kind's durations
        rows = (record for key, record in saved.items() if key.startswith("kind "))
        # The latest last, each with the pilot's age when its latest payload began
        self.own = {
            r["kind"]: (Habits(*r["habits"]), r["began"]) for r in sorted(rows, key=lambda r: r["began"])
        }
        overall = saved.get("learnt", {})
        self._evicted = collections.deque[int](overall.get("evicted", ()), maxlen=_MOST_EVICTED)
        cpu_seconds: tuple[float, float] = overall.get("cpu_seconds", (0.0, 0.0))
        self.cpu_seconds_done, self.cpu_seconds_lost = cpu_seconds
        self.has_borne_out_prior: bool = overall.get("has_borne_out_prior", False)
        self._known: dict[str, Known | None] = {}
        self._unsaved_kinds: set[str] = set()

    def records(self) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """What has changed since the last call, in pieces that each fit a page. None erases one."""
        while self._unsaved_kinds:
            found = self.own.get(kind := self._unsaved_kinds.pop())
            yield f"kind {kind}", found and {"kind": kind, "habits": found[0], "began": found[1]}
        losses = {
            "evicted": list(self._evicted),
            "cpu_seconds": (self.cpu_seconds_done, self.cpu_seconds_lost),
        }
        yield "learnt", {**losses, "has_borne_out_prior": self.has_borne_out_prior}

    def was_evicted(self, name: str, *, forget: bool = False) -> bool:
        if not (name and self._evicted and (mark := _mark(name)) in self._evicted):
            return False
        if forget:
            self._evicted.remove(mark)
        return True

    def _from_prior(self, kind: str) -> Habits | None:
        if not (prior := self._prior):
            return None
        if prior.kinds:
            text = prior.kinds.get(kind) or prior.kinds.get(kinds.without_name(kind))
            habits = Habits.from_text(text) if text else None
            return habits and habits._replace(finished=min(habits.finished, _PRIORS_WEIGHT))
        (request, cpus), seconds = kinds.size_of(kind), prior.duration or tuning.USUAL_LIFETIME / 4
        return Habits.of_one(seconds, seconds * cpus * prior.cpus, [(0, request * prior.memory)], 0)

    def known(self, kind: str) -> Known | None:
        if kind not in self._known:
            if len(self._known) > 4 * _MOST_KINDS:
                self._known.clear()
            of_prior = self._from_prior(kind)
            habits, began = self.own.get(kind) or (of_prior, None)
            # Short payloads end first, and soon push the long ones out of a pilot's own history.
            histories = (habits, of_prior if self._prior_has_kinds else None)
            seconds = max((each.nearly_all_seconds for each in histories if each), default=0)
            self._known[kind] = habits and Known(Course(habits), began, seconds)
        return self._known[kind]

    def likeliest_kinds(self, count: int) -> list[str]:
        """Those that ran here lately, and those with the most work in the prior."""
        return [
            *itertools.islice(reversed(self.own), count),
            *itertools.islice(self._prior.kinds if self._prior else (), count),
        ]

    def note_success(self, kind: str, one: Habits, began: float) -> None:
        self.cpu_seconds_done += one.busy * one.durations[0]
        is_first = kind not in self.own
        before, last_began = self.own.pop(kind, None) or (self._from_prior(kind), began)
        is_as_before = before is not None and before.allows(one, tuning.SURPRISE)
        if before and is_first:
            is_as_before &= one.durations[0] > min(before.durations) / 2 or not self._prior_has_kinds
            self.has_borne_out_prior = is_as_before
        habits, began = before.after(one) if before and is_as_before else one, max(began, last_began)
        self.own[kind] = habits, began
        self._unsaved_kinds.add(kind)
        if len(self.own) > _MOST_KINDS:
            self.own.pop(oldest := next(iter(self.own)))
            self._unsaved_kinds.add(oldest)
        known = self._known.pop(kind, None)
        # Working out a course takes a while, and one more payload of many changes it little.
        few = min(habits.finished // 8, 16)
        if known and is_as_before and habits.finished < known.course.habits.finished + few:
            self._known[kind] = known._replace(last_start=began)

    def note_loss(self, name: str, cpu_seconds: float) -> None:
        self._evicted.append(_mark(name))
        self.cpu_seconds_lost += cpu_seconds

    def caution(self, pilot: Snapshot, loss_max: float) -> float:
        """From 0 to 1, which it reaches when evictions have cost `loss_max` of the work that the pilot can expect."""
        ahead = max(0, pilot.time_left) / 2 if pilot.lifetime else pilot.age
        allowed = loss_max * (self.cpu_seconds_done + pilot.cpus * ahead)
        if not allowed:
            return float(self.cpu_seconds_lost > 0 or not loss_max)
        return min(1.0, self.cpu_seconds_lost / allowed)
