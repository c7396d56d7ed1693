"""Lets payloads in, first come first served, and confines each before its first instruction."""

from __future__ import annotations

import signal
import time

import attrs

from pilotcg.errors import Invalid, NoRoom, PilotcgError, explain
from pilotcg.manager.arbiter import Arbiter
from pilotcg.manager.endings import Endings
from pilotcg.manager.monitor import Monitor
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.warner import Warner
from pilotcg.policy import budget, shares
from pilotcg.policy.warnings import Phase
from pilotcg.serving.loop import Alarm
from pilotcg.serving.server import Client
from pilotcg.units import format_size

_RECHECK_SECONDS = 0.2
_DEEPEST_NESTING = 4


@attrs.frozen(eq=False)
class Waiter:
    payload: Payload
    client: Client
    since: float
    until: float


class Admission:
    def __init__(
        self,
        pilot: Pilot,
        endings: Endings,
        warner: Warner,
        arbiter: Arbiter,
        monitor: Monitor,
        ranking: Ranking,
    ) -> None:
        self._pilot, self._endings, self._warner = pilot, endings, warner
        self._arbiter, self._monitor, self._ranking = arbiter, monitor, ranking
        self._queue: list[Waiter] = []
        self._recheck = Alarm(pilot.loop, self._serve_queue)
        pilot.on_change.append(lambda: self._recheck.within(0) if self._queue else None)

    def request(self, payload: Payload, client: Client, since: float, wait: float) -> None:
        """A supervisor repeats its request to each new manager, so every step here can be repeated."""
        pilot = self._pilot
        client.keep(lambda: self._recheck.within(0))
        if payload.id in self._endings.reports:
            client.reply(report=self._endings.reports[payload.id], refusal=PilotcgError.kind)
        elif payload.id in pilot.payloads:
            self._confine(pilot.payloads[payload.id], client)
        elif reason := self._why_never(payload):
            self._refuse(payload, client, Invalid(reason))
        elif payload.parent_id:
            self._admit(payload, client)
        else:
            self._queue = [waiter for waiter in self._queue if waiter.payload.id != payload.id]
            self._queue.append(Waiter(payload, client, since, since + wait))
            self._queue.sort(key=lambda waiter: waiter.since)
            self._serve_queue()

    def _why_never(self, payload: Payload) -> str | None:
        pilot = self._pilot
        if payload.parent_id is None:
            return budget.why_never(pilot.policy, pilot.budget, payload.request)
        depth, parent = 0, pilot.payloads.get(payload.parent_id)
        if parent is None or parent.is_ending:
            return "the payload that it would run inside has ended"
        while parent := parent.parent:
            depth += 1
        return f"payloads nest at most {_DEEPEST_NESTING} deep" if depth >= _DEEPEST_NESTING else None

    def _why_not_now(self, payload: Payload) -> str | None:
        pilot = self._pilot
        if pilot.totals.is_stopping:
            return "the pilot is stopping"
        used = pilot.backend.pool_used()
        return budget.why_not_now(pilot.budget, pilot.policy.warn_at, pilot.booked, used, payload.request)

    def _serve_queue(self) -> None:
        self._pilot.waiting = len(self._queue)
        self._arbiter.rebudget(survey=False)
        is_blocked = False
        for waiter in list(self._queue):
            payload, client = waiter.payload, waiter.client
            if not client.is_open and payload.supervisor.is_alive() and not self._pilot.totals.is_stopping:
                continue  # it is about to ask again, or to end
            if not client.is_open:
                reason, is_final = "it was cancelled while it waited", True
            else:
                queued = "there is no room: others are waiting ahead of it" if is_blocked else None
                reason = queued or self._why_not_now(payload) or ""
                is_final = not reason or time.monotonic() >= waiter.until or self._pilot.totals.is_stopping
            if not is_final:
                is_blocked = True
                continue
            self._queue.remove(waiter)
            self._pilot.waiting = len(self._queue)
            if reason:
                could_queue = waiter.until == waiter.since and not self._pilot.totals.is_stopping
                advice = "Try again later, or queue with --wait" if could_queue else "Try again later"
                self._refuse(payload, client, NoRoom(f"{reason}. {advice}"))
            else:
                self._admit(payload, client)
        self._pilot.waiting = len(self._queue)
        if self._queue:
            self._recheck.within(_RECHECK_SECONDS)

    def _refuse(self, payload: Payload, client: Client, error: PilotcgError) -> None:
        refusal = self._endings.record_refusal(payload, str(error))
        client.reply(report=refusal, refusal=error.kind, on_failure=self._pilot.policy.on_failure)

    def _admit(self, payload: Payload, client: Client) -> None:
        pilot = self._pilot
        parent = pilot.payloads.get(payload.parent_id or "")
        room = pilot.limit_of(parent) if parent else pilot.budget.limit
        payload.limit = budget.payload_limit(pilot.policy, payload.request, room)
        payload.weight = shares.weight_for(payload.cpus, pilot.plan.cpus)
        payload.started = time.monotonic()
        payload.pool_ooms_seen = pilot.backend.pool_ooms()
        limit = format_size(payload.limit) if payload.limit else "none of its own"
        payload.note(
            f"started: request {format_size(payload.request)}, limit {limit}, priority {payload.priority}"
        )
        pilot.enrol(payload)
        pilot.save(payload)
        self._monitor.follow(payload)
        self._confine(payload, client)

    def _confine(self, payload: Payload, client: Client) -> None:
        pilot = self._pilot
        self.attach(payload, client)
        try:
            payload.enclosure.confine()
            self._warner.set_phase(payload, Phase.ARMED)
            self._ranking.place_newcomer(payload)
        except (OSError, PilotcgError) as error:
            if payload.enclosure.evidence().oom_kills:  # a limit too small even to start under
                self._endings.finish(payload, None, signal.SIGKILL, client, salvaged=[])
                return
            payload.next_look.cancel()
            self._refuse(payload, client, PilotcgError(f"it could not be confined ({explain(error)})"))
            pilot.dispose_of(payload.enclosure)
            pilot.discharge(payload)
            return
        client.reply(
            id=payload.id,
            mode=pilot.plan.mode,
            limit=payload.limit,
            cgroup=payload.enclosure.path,
            seal=pilot.policy.seal,
            nested=payload.parent is not None,
            on_failure=pilot.policy.on_failure,
            on_memory_limit=pilot.policy.on_memory_limit,
        )
        payload.enclosure.guard(lambda: self._monitor.undo_tampering(payload))
        pilot.changed()

    def attach(self, payload: Payload, client: Client) -> None:
        """From now on, this connection gets the payload's events, and its end is suspicious."""

        def on_close() -> None:
            if payload.client is client:
                payload.client = None
                # A dying process closes its descriptors a moment before it shows as dead.
                self._pilot.loop.after(0.02, lambda: self._endings.check_supervisor(payload))

        payload.client = client
        client.keep(on_close)
        if event := payload.undelivered:
            payload.undelivered = None
            client.send(event)
