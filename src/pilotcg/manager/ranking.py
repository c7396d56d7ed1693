"""Tells the kernel the payloads' order: oom_score_adj, and nice values where there are no cgroups."""

from __future__ import annotations

import os
import time

from pilotcg.linux import proc
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.policy import shares, victims
from pilotcg.serving.loop import Alarm

_SHARE_OF_TIME = 0.05


class Ranking:
    def __init__(self, pilot: Pilot) -> None:
        self._pilot = pilot
        self._update = Alarm(pilot.loop, self.update)
        self._standings: list[tuple[int, bool]] = []
        self._weights: dict[int, int] = {}  # weight: nice value, as of the last update
        self._own_nice = os.getpriority(os.PRIO_PROCESS, 0)
        self._last_cost = 0.0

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
        if not self._pilot.backend.is_kernel:
            by_nice = sorted(running, key=lambda payload: payload.nice or 0)
            current = {p.weight: p.nice for p in by_nice if p.nice is not None}
            self._weights = self._nice_values({payload.weight for payload in running}, current)
            for payload in running:
                if self._weights[payload.weight] != payload.nice:
                    self._set_nice(payload, self._weights[payload.weight], payload.enclosure.thread_ids())
        self._last_cost = time.process_time() - start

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
