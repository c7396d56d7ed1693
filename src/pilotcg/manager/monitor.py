"""Looks at each payload now and then: for its history, for stalls, and in polling mode to hold its limit."""

from __future__ import annotations

import signal
import time

from pilotcg.linux import proc
from pilotcg.manager import reporting
from pilotcg.manager.arbiter import Arbiter
from pilotcg.manager.endings import Endings
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.warner import Warner
from pilotcg.policy import sampling, stalls, warnings
from pilotcg.policy.warnings import Phase
from pilotcg.serving.loop import Alarm

_WHILE_WARNED_SECONDS = 0.1
_IDLE_AFTER_SECONDS = 5.0
_LOOKING_SHARE_OF_TIME = 0.2
_MOST_THREADS_INSPECTED = 4096
_OVERSHOOT_DURING_GRACE = 1.25
_TIME_TO_HEAR = 0.1


class Monitor:
    def __init__(
        self, pilot: Pilot, endings: Endings, warner: Warner, arbiter: Arbiter, ranking: Ranking
    ) -> None:
        self._pilot, self._endings, self._warner = pilot, endings, warner
        self._arbiter, self._ranking = arbiter, ranking

    def follow(self, payload: Payload) -> None:
        payload.next_look = Alarm(self._pilot.loop, lambda: self._look_and_plan(payload))
        payload.next_look.within(self._interval(payload))

    def _look_and_plan(self, payload: Payload) -> None:
        start = time.process_time()
        self.look(payload)
        cost = time.process_time() - start
        payload.next_look.within(max(self._interval(payload), cost / _LOOKING_SHARE_OF_TIME))

    def _interval(self, payload: Payload) -> float:
        pilot, now = self._pilot, time.monotonic()
        if pilot.backend.is_kernel:
            is_idle = now - payload.changed_at > _IDLE_AFTER_SECONDS and not payload.history.is_suspect
            interval = sampling.kernel_interval(
                len(pilot.payloads), now - payload.started, pilot.policy.stall_after, is_idle=is_idle
            )
        else:
            mark = pilot.limit_of(payload)
            if payload.wants_warning and payload.phase is Phase.ARMED:
                mark = warnings.threshold(mark, pilot.policy.warn_at)
            headroom = min(mark - payload.usage.used, pilot.budget.limit - pilot.backend.pool_used())
            idle_for = 0 if payload.aide else now - payload.changed_at
            interval = sampling.polling_interval(len(pilot.payloads), headroom, idle_for)
        in_grace = payload.phase is Phase.WARNED or payload.is_frozen
        return min(interval, _WHILE_WARNED_SECONDS) if in_grace else interval

    def look(self, payload: Payload) -> None:
        pilot, now = self._pilot, time.monotonic()
        if payload.aide and not pilot.backend.is_kernel:
            self._hold_aides_limit(payload)
        if payload.is_ending:
            return
        before = payload.candidate
        if payload.enclosure.has_run():
            payload.measure()
        used = payload.usage.used
        if used != before.used or not payload.profile:
            sampling.extend_profile(payload.profile, now - payload.started, used)
            if payload.candidate.standing != before.standing:
                self._ranking.outdate()
        self._warner.review(payload)
        if not pilot.backend.is_kernel:
            self._hold_limit(payload)
            self._arbiter.review()
        if self._needs_inspection(payload, now):
            self._inspect(payload, now)

    def _needs_inspection(self, payload: Payload, now: float) -> bool:
        pilot = self._pilot
        interval = sampling.inspection_interval(
            len(pilot.payloads),
            pilot.policy.stall_after,
            is_idle=payload.changed_at <= payload.inspected_at and not payload.history.is_suspect,
            is_kernel=pilot.backend.is_kernel,
        )
        return not payload.is_ending and now - payload.inspected_at >= interval

    def _hold_limit(self, payload: Payload) -> None:
        """Polling mode's stand-in for memory.max."""
        limit = payload.limit
        # Measured again, because a fork or an exit during a measurement counts shared pages twice.
        if limit is None or payload.usage.used <= limit or payload.measure().used <= limit:
            return
        # With no brake to hold it, a payload that was warned a moment ago may overshoot a little.
        overshoots = payload.usage.used > limit * _OVERSHOOT_DURING_GRACE
        if not self._warner.had_grace(payload, _TIME_TO_HEAR if overshoots else warnings.SHORTEST_GRACE):
            return
        if parent := payload.parent:  # if that is over its limit too, the kernel would have killed it first
            parent.measure()
            self._hold_limit(parent)
        if payload.is_frozen or payload.is_ending:
            return
        if parent:
            parent.nested_kills += 1
        payload.largest = reporting.largest_processes(payload.enclosure.pids()) or payload.largest
        if self._pilot.policy.oom_group or not payload.largest:
            self._endings.kill(payload, "own_limit")
            return
        pid = payload.largest[0]["pid"]
        if pid != payload.last_sampled_kill:
            payload.sampled_kills += 1
            payload.last_sampled_kill = pid
            self._pilot.announce(f"process {pid} was killed for the payload's limit", payload)
        proc.signal_if(pid, signal.SIGKILL, lambda: payload.enclosure.holds(pid))

    def _hold_aides_limit(self, payload: Payload) -> None:
        aide = payload.aide
        if aide and aide.spec.limit and aide.measure().used > aide.spec.limit:
            aide.kill()

    def undo_tampering(self, payload: Payload) -> None:
        if payload.is_ending:
            return
        for file in payload.enclosure.repair():
            if file not in payload.tampered:
                payload.tampered.append(file)
                self._pilot.announce(f"its {file} was tampered with, and has been put back", payload)

    def read_users_changes(self, payload: Payload) -> None:
        """The files in user_writable can be written behind the manager's back."""
        if weight := payload.enclosure.read("cpu.weight"):
            payload.weight = int(weight)
        if self._pilot.policy.user_may_write("memory.max") and (
            limit := payload.enclosure.read("memory.max")
        ):
            payload.limit = int(limit) if limit.isdigit() else None

    def _inspect(self, payload: Payload, now: float) -> None:
        payload.inspected_at = now
        payload.trend.append(payload.usage.used)
        self.undo_tampering(payload)
        self.read_users_changes(payload)
        thread_ids = payload.enclosure.thread_ids()[:_MOST_THREADS_INSPECTED]
        if payload.usage.used >= 0.9 * (payload.peak or 0):
            payload.largest = reporting.largest_processes(payload.enclosure.pids()) or payload.largest
        is_held = payload.is_frozen or payload.is_doomed or payload.phase is Phase.WARNED
        look = stalls.Look(
            time=now,
            blocked={tid: wait for tid in thread_ids if (wait := proc.blocked_thread(tid))},
            major_faults=payload.usage.major_faults,
            refaults=payload.usage.refaults,
            share_of_limit=payload.usage.used / self._pilot.limit_of(payload),
            pressure=payload.enclosure.pressure(),
        )
        payload.history = stalls.History() if is_held else stalls.advance(payload.history, look)
        self._set_stall(payload, stalls.diagnose(payload.history, self._pilot.policy.stall_after))

    def _set_stall(self, payload: Payload, stall: stalls.Stall | None) -> None:
        if payload.is_stalled == (stall is not None):
            return
        payload.is_stalled = stall is not None
        if stall:
            payload.stall_kind, payload.stall_detail = stall.kind, stall.detail
        payload.notify({"event": "stall", "stalled": payload.is_stalled, "detail": payload.stall_detail})
        self._pilot.announce(f"stalled: {stall.detail}" if stall else "no longer stalled", payload)
        if stall and self._pilot.policy.stall_action == "kill":
            self._endings.kill(payload, "stall")
