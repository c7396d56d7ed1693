"""Looks at each payload now and then: for its history, for warnings, and to let the backend enforce."""

from __future__ import annotations

import time

from pilotcg.decide import sampling
from pilotcg.decide.life import State
from pilotcg.manager.context import Context
from pilotcg.manager.inspector import Inspector
from pilotcg.manager.observer import Observer
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.warner import Warner
from pilotcg.serving.timers import Alarm

_WHILE_WARNED_SECONDS = 0.1
_LOOKING_SHARE_OF_TIME = 0.2


class Monitor:
    def __init__(
        self,
        context: Context,
        payloads: Payloads,
        warner: Warner,
        inspector: Inspector,
        observer: Observer,
        ranking: Ranking,
    ) -> None:
        self._context, self._payloads = context, payloads
        self._warner, self._inspector, self._ranking = warner, inspector, ranking
        self._observer = observer
        self._next_looks: dict[str, Alarm] = {}
        payloads.on_arrival.append(self._follow)
        payloads.on_departure.append(lambda payload: self._next_looks.pop(payload.id).cancel())
        payloads.on_brake.append(self._on_brake)
        warner.on_warning.append(
            lambda payload: self._next_looks[payload.id].within(_WHILE_WARNED_SECONDS / 2)
        )

    def _follow(self, payload: Payload) -> None:
        self._next_looks[payload.id] = Alarm(self._context.timers, lambda: self._look_and_plan(payload))
        self._next_looks[payload.id].within(self._interval(payload))

    def _on_brake(self, payload: Payload) -> None:
        if not payload.life.is_ending:
            self._payloads.measure(payload)
            self._warner.review(payload)
            payload.enclosure.enforce()

    def _look_and_plan(self, payload: Payload) -> None:
        start = time.thread_time()
        self.look(payload)
        cost = time.thread_time() - start
        if not payload.life.is_ending:
            self._inspector.inspect_if_due(
                payload, self._context.backend.inspection_interval(self._pace(payload))
            )
        self._next_looks[payload.id].within(max(self._interval(payload), cost / _LOOKING_SHARE_OF_TIME))

    def _pace(self, payload: Payload) -> sampling.Pace:
        now, changed_at = self._context.now(), max(payload.measured.changed_at, payload.life.started)
        return sampling.Pace(
            payloads=len(self._payloads),
            age=now - payload.life.started,
            idle_for=now - changed_at,
            headroom=2**62
            if payload.findings.would_have
            else (payload.limits.brake or payload.limits.usable) - payload.used,
            stall_after=self._context.policy.stall_after,
            may_be_stuck=self._inspector.suspects(payload),
            ran_since_inspection=changed_at > self._inspector.last_time(payload),
        )

    def _interval(self, payload: Payload) -> float:
        interval = self._context.backend.look_interval(self._pace(payload))
        in_grace = payload.life.state is State.WARNED or payload.life.hook_until is not None
        return min(interval, _WHILE_WARNED_SECONDS) if in_grace else interval

    def look(self, payload: Payload) -> None:
        if payload.life.is_ending:
            return
        standing = payload.candidate.standing
        if payload.enclosure.has_run():
            self._payloads.measure(payload)
        payload.measured.extend_profile(payload.life.running_seconds(self._context.now()))
        if payload.candidate.standing != standing:
            self._ranking.outdate()
        if self._context.policy.observe:
            self._observer.review(payload)
        self._warner.review(payload)
        payload.enclosure.enforce()
