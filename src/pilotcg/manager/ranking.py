"""Tells the kernel the eviction order through oom_score_adj, for when the manager is away."""

from __future__ import annotations

from collections.abc import Callable

from pilotcg.backends.base import Wakeup
from pilotcg.decide import victims
from pilotcg.linux import proc
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.serving.timers import Alarm, Timers

_SHARE_OF_TIME = 0.05  # ranking takes time in proportion to the payloads, so a crowd is ranked less often
_RECHECK_SECONDS = 2.0  # longer than polling takes to find a new process


class Ranking:
    def __init__(self, timers: Timers, state: ManagerState, submit: Callable[[Wakeup], None]) -> None:
        self._timers, self._state, self._floor = timers, state, state.plan["oom_floor"]
        self._update = Alarm(timers, self._rank_all, _SHARE_OF_TIME)
        self._report_refusal = Alarm(timers, lambda: submit(Wakeup("score refused")))
        self._standings: list[victims.Standing] = []
        self._scores: dict[str, int] = {}

    def outdate(self, newcomer: Payload | None) -> None:
        """A new payload gets its OOM score before it starts. A nested payload inherits its parent's."""
        if newcomer and newcomer.parent is None:
            self._stay_above_supervisor(newcomer)
            standing = newcomer.candidate.standing
            self._standings = sorted({*self._standings, standing})
            score = victims.score_for(standing, self._standings, 0, self._floor)
            self._set_score(newcomer, score, [newcomer.origin.main.pid])
        self._update.within(0.02)

    def _stay_above_supervisor(self, payload: Payload) -> None:
        """HTCondor's starter gives a supervisor 800, whatever the pilot has."""
        self._floor = max(self._floor, proc.oom_score(payload.origin.supervisor.pid))

    def _rank_all(self) -> None:
        running = self._state.running()
        for adopted in (payload for payload in running if payload.id not in self._scores):
            self._stay_above_supervisor(adopted)
        candidates = [payload.candidate for payload in running]
        self._standings = sorted({candidate.standing for candidate in candidates})
        before, self._scores = self._scores, victims.scores(candidates, self._floor)
        for payload in running:
            if self._scores[payload.id] != before.get(payload.id):
                self._set_score(payload, self._scores[payload.id], payload.group.pids())
                self._recheck_later(payload)

    def _recheck_later(self, payload: Payload) -> None:
        """A child that was born while the scores were being written has inherited the old one."""
        score = self._scores[payload.id]

        def recheck() -> None:
            if not payload.life.is_ending and self._scores.get(payload.id) == score:
                missed = [pid for pid in payload.group.pids() if proc.oom_score(pid) != score]
                if sum(proc.set_oom_score(pid, score, payload.group.holds) for pid in missed):
                    self._recheck_later(payload)  # they may have had children meanwhile

        self._timers.after(_RECHECK_SECONDS, recheck)

    def _set_score(self, payload: Payload, score: int, pids: list[int]) -> None:
        self._timers.now()  # a sign of life
        self._scores[payload.id] = score
        for pid in pids:
            if not proc.set_oom_score(pid, score, payload.group.holds):
                self._report_refusal.within(0)
