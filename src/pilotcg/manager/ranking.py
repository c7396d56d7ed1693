"""Tells the kernel the payloads' order: oom_score_adj, and nice values where there are no cgroups."""

from __future__ import annotations

import os
import time

from pilotcg.linux import proc
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.policy import shares, victims
from pilotcg.serving.loop import Alarm, Timer

_SHARE_OF_TIME = 0.05
_RECHECK_SECONDS = 2.0  # longer than polling takes to find a new process


class Ranking:
    def __init__(self, pilot: Pilot) -> None:
        self._pilot = pilot
        self._update = Alarm(pilot.loop, self.update)
        self._standings: list[tuple[int, bool]] = []
        self._weights: dict[int, int] = {}  # weight: nice value, as of the last update
        self._own_nice = os.getpriority(os.PRIO_PROCESS, 0)
        self._last_cost = 0.0
        self._rechecks: dict[str, Timer] = {}  # by payload

    def outdate(self) -> None:
        """Ranking takes time in proportion to the payloads, so a crowd is ranked less often."""
        self._update.within(0.02 + self._last_cost / _SHARE_OF_TIME)

    def place_newcomer(self, payload: Payload) -> None:
        """Before its first instruction. A nested payload inherits its parent's place."""
        if payload.parent:
            return
        standing = payload.candidate.standing
        self._standings = sorted({*self._standings, standing})
        score = victims.score_for(standing, self._standings, 0, self._pilot.plan.oom_floor)
        self._set_score(payload, score, [payload.main.pid])
        if not self._pilot.backend.is_kernel:
            nices = self._nice_values({payload.weight, *self._weights}, self._weights)
            self._set_nice(payload, nices[payload.weight], [payload.main.pid])
        self.outdate()

    def update(self) -> None:
        start = time.process_time()
        running = [payload for payload in self._pilot.top_level() if not payload.is_ending]
        candidates = [payload.candidate for payload in running]
        self._standings = sorted({candidate.standing for candidate in candidates})
        scores = victims.scores(candidates, self._pilot.plan.oom_floor)
        for payload in self._pilot.loop.with_pulse(running):
            if scores[payload.id] != payload.score:
                self._set_score(payload, scores[payload.id], payload.enclosure.pids())
                self._recheck_later(payload)
        if not self._pilot.backend.is_kernel:
            by_nice = sorted(running, key=lambda payload: payload.nice or 0)
            current = {p.weight: p.nice for p in by_nice if p.nice is not None}
            self._weights = self._nice_values({payload.weight for payload in running}, current)
            for payload in running:
                if self._weights[payload.weight] != payload.nice:
                    self._set_nice(payload, self._weights[payload.weight], payload.enclosure.thread_ids())
                    self._recheck_later(payload)
        self._last_cost = time.process_time() - start

    def _recheck_later(self, payload: Payload) -> None:
        """A child born while its family was being told has inherited the old values."""
        if pending := self._rechecks.get(payload.id):
            pending.cancel()
        self._rechecks[payload.id] = self._pilot.loop.after(_RECHECK_SECONDS, lambda: self._recheck(payload))

    def _recheck(self, payload: Payload) -> None:
        self._rechecks.pop(payload.id, None)
        if payload.id not in self._pilot.payloads or payload.is_ending or payload.score is None:
            return
        missed = [pid for pid in payload.enclosure.pids() if proc.oom_score(pid) != payload.score]
        corrected = [pid for pid in missed if proc.set_oom_score(pid, payload.score, payload.enclosure.holds)]
        if payload.nice is not None:
            for tid in payload.enclosure.thread_ids():
                proc.raise_nice(tid, payload.nice)
        if corrected:  # they may have had children meanwhile
            self._recheck_later(payload)

    def _nice_values(self, weights: set[int], current: dict[int, int]) -> dict[int, int]:
        return shares.nice_values(weights, current, self._own_nice)

    def _set_score(self, payload: Payload, score: int, pids: list[int]) -> None:
        payload.score = score
        for pid in pids:
            if not proc.set_oom_score(pid, score, payload.enclosure.holds):
                self._pilot.notice(
                    "the kernel refused an oom_score_adj: its OOM killer may pick out of order"
                )

    def _set_nice(self, payload: Payload, nice: int, thread_ids: list[int]) -> None:
        payload.nice = nice
        for tid in thread_ids:
            proc.raise_nice(tid, nice)
        self._pilot.save(payload)
