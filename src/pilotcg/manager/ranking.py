"""Tells the kernel the eviction order through oom_score_adj, for when the manager is away."""

from __future__ import annotations

import time

from pilotcg.decide import victims
from pilotcg.linux import proc
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.serving.timers import Alarm, Timer

_SHARE_OF_TIME = 0.05
_RECHECK_SECONDS = 2.0  # longer than polling takes to find a new process


class Ranking:
    def __init__(self, context: Context, payloads: Payloads) -> None:
        self._context, self._payloads = context, payloads
        self._floor = context.plan["oom_floor"]
        self._update = Alarm(context.timers, self._rank_all)
        self._standings: list[tuple[int, bool]] = []
        self._scores: dict[str, int] = {}
        self._rechecks: dict[str, Timer] = {}
        self._last_cost = 0.0
        context.on_change.append(self.outdate)
        payloads.on_arrival.append(self._stay_above_supervisor)
        payloads.on_departure.append(lambda payload: self._scores.pop(payload.id, None))

    def _stay_above_supervisor(self, payload: Payload) -> None:
        """HTCondor's starter gives a supervisor 800, whatever the pilot has."""
        if payload.parent is None:
            self._floor = max(self._floor, proc.oom_score(payload.origin.supervisor.pid))

    def outdate(self) -> None:
        """Ranking takes time in proportion to the payloads, so a crowd is ranked less often."""
        self._update.within(0.02 + self._last_cost / _SHARE_OF_TIME)

    def place_newcomer(self, payload: Payload) -> None:
        """Before its first instruction. A nested payload inherits its parent's place."""
        if payload.parent is None:
            standing = payload.candidate.standing
            self._standings = sorted({*self._standings, standing})
            score = victims.score_for(standing, self._standings, 0, self._floor)
            self._set_score(payload, score, [payload.origin.main.pid])

    def _rank_all(self) -> None:
        start, running = time.thread_time(), self._payloads.running()
        candidates = [payload.candidate for payload in running]
        self._standings = sorted({candidate.standing for candidate in candidates})
        scores = victims.scores(candidates, self._floor)
        for payload in self._context.timers.with_pulse(running):
            if scores[payload.id] != self._scores.get(payload.id):
                self._set_score(payload, scores[payload.id], payload.enclosure.pids())
                self._recheck_later(payload)
        self._last_cost = time.thread_time() - start

    def _recheck_later(self, payload: Payload) -> None:
        """A child that was born while the scores were being written has inherited the old one."""
        if pending := self._rechecks.get(payload.id):
            pending.cancel()
        self._rechecks[payload.id] = self._context.timers.after(
            _RECHECK_SECONDS, lambda: self._recheck(payload)
        )

    def _recheck(self, payload: Payload) -> None:
        self._rechecks.pop(payload.id, None)
        if payload.life.is_ending or (score := self._scores.get(payload.id)) is None:
            return
        missed = [pid for pid in payload.enclosure.pids() if proc.oom_score(pid) != score]
        corrected = [pid for pid in missed if proc.set_oom_score(pid, score, payload.enclosure.holds)]
        if corrected:  # they may have had children meanwhile
            self._recheck_later(payload)

    def _set_score(self, payload: Payload, score: int, pids: list[int]) -> None:
        if self._context.policy.observe:
            return
        self._scores[payload.id] = score
        for pid in pids:
            if not proc.set_oom_score(pid, score, payload.enclosure.holds):
                self._context.notice(
                    "the kernel refused an oom_score_adj: its OOM killer may pick out of order"
                )
