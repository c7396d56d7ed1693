"""Lets payloads in, first come first served, and confines each before its first instruction."""

from __future__ import annotations

import signal

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import budget, returns
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life
from pilotcg.errors import Invalid, NoRoom, PilotcgError, explain
from pilotcg.manager.arbiter import Arbiter
from pilotcg.manager.booking import Booking
from pilotcg.manager.context import Context
from pilotcg.manager.finishing import Finishing
from pilotcg.manager.observer import Observer
from pilotcg.manager.payload import Findings, Payload, Record
from pilotcg.manager.payloads import Payloads, note
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.supervisors import Supervisors
from pilotcg.serving.server import Caller
from pilotcg.serving.timers import Alarm
from pilotcg.wire.documents import Report

_RECHECK_SECONDS = 0.2
_DEEPEST_NESTING = 4


@attrs.frozen(eq=False)
class Waiter:
    record: Record
    caller: Caller
    since: float
    until: float


class Admission:
    def __init__(
        self,
        context: Context,
        payloads: Payloads,
        supervisors: Supervisors,
        finishing: Finishing,
        arbiter: Arbiter,
        ranking: Ranking,
        observer: Observer,
        booking: Booking,
    ) -> None:
        self._context, self._payloads, self._supervisors = context, payloads, supervisors
        self._finishing, self._arbiter, self._ranking = finishing, arbiter, ranking
        self._observer, self._booking = observer, booking
        self._queue: list[Waiter] = []
        self._recheck = Alarm(context.timers, self._serve_queue)
        context.on_change.append(self._serve_soon)
        arbiter.queue = self

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def _serve_soon(self) -> None:
        if self._queue:
            self._recheck.within(0)

    def request(self, record: Record, caller: Caller, waited: float, wait: float) -> None:
        """A supervisor repeats its request to each new manager, so every step here can be repeated."""
        id, since = record.origin.id, self._context.now() - waited
        demand = self._booking.recognise(record.demand)
        if demand.is_claimed and not self._context.policy.observe:  # its slot may be larger than its job
            largest = budget.largest_request(self._context.policy, self._payloads.budget)
            demand = attrs.evolve(demand, request=min(demand.request, largest))
        record = attrs.evolve(record, demand=demand)
        caller.keep(self._serve_soon)
        if self._payloads.budget.leftovers or not self._payloads.budget.is_usable:
            self._arbiter.tend()  # nobody is turned away for what has just been deleted
        if id in self._finishing.reports:
            self._answer_refused(caller, self._finishing.reports[id], PilotcgError.kind)
        elif id in self._payloads:
            self._confine(self._payloads[id], caller)
        elif len(self._payloads) + self.waiting >= self._context.most_payloads:
            kind = PilotcgError if self._context.policy.observe else NoRoom  # the first lets it run unmanaged
            most = self._context.most_payloads
            self._refuse(
                record,
                caller,
                kind(f"the manager has descriptors for only {most} payloads. Raise `ulimit -n`"),
            )
        elif self._context.policy.observe and not self._context.is_stopping and not record.origin.parent_id:
            self._admit(record, caller)
            if id in self._payloads:
                self._observer.review_admission(self._payloads[id])
        elif reason := self._why_never(record):
            self._refuse(record, caller, Invalid(reason))
        elif record.origin.parent_id:
            self._admit(record, caller)
        elif eviction := self._eviction_to_complete(demand):
            self._answer_refused(caller, eviction, NoRoom.kind)
        elif demand.is_claimed and not self._booking.why_not_now(demand):
            self._admit(record, caller)
        else:
            self._queue = [waiter for waiter in self._queue if waiter.record.origin.id != id]
            self._queue.append(Waiter(record, caller, since, since + wait))
            self._queue.sort(key=lambda waiter: waiter.since)
            self._serve_queue()

    def _eviction_to_complete(self, demand: Demand) -> Report | None:
        """The report that sends a restarted job back to its queue, now that its checkpoint is safe."""
        if demand.checkpoint_status is not None and returns.must_leave(
            self._context.sent_back, demand.job_id, demand.claim
        ):
            last = next(
                (r for r in reversed(self._finishing.reports.values()) if r["job_id"] == demand.job_id), None
            )
            if last and last.get("checkpointed") and last["outcome"] == "evicted":
                return {**last, "exit_code": None, "signal": None, "checkpointed": False}
        return None

    def _why_never(self, record: Record) -> str | None:
        if record.origin.parent_id is None:
            demand, drawn = record.demand, self._booking.budget()
            too_wide = None if demand.is_claimed else budget.why_too_wide(drawn, demand.cpus)
            return too_wide or budget.why_never(self._context.policy, drawn, demand.request)
        depth, parent = 0, self._payloads.get(record.origin.parent_id)
        if parent is None or parent.life.is_ending:
            return "the payload that it would run inside has ended"
        while parent := parent.parent:
            depth += 1
        return f"payloads nest at most {_DEEPEST_NESTING} deep" if depth >= _DEEPEST_NESTING else None

    def _serve_queue(self) -> None:
        context = self._context
        is_blocked = False
        for waiter in list(self._queue):
            record, caller = waiter.record, waiter.caller
            if caller.is_open:
                queued = "there is no room: others are waiting ahead of it" if is_blocked else None
                reason = queued or self._booking.why_not_now(record.demand)
                if reason and context.now() < waiter.until and not context.is_stopping:
                    is_blocked = True
                    continue
            elif context.backend.is_alive(record.origin.supervisor) and not context.is_stopping:
                continue  # it is about to ask again, or to end
            else:
                reason = "it was cancelled while it waited"
            self._queue.remove(waiter)
            if reason:
                could_queue = waiter.until == waiter.since and not context.is_stopping
                advice = "Try again later, or queue with --wait" if could_queue else "Try again later"
                self._refuse(record, caller, NoRoom(f"{reason}. {advice}"))
            else:
                self._admit(record, caller)
        if self._queue:
            self._recheck.within(_RECHECK_SECONDS)

    def shed(self, keep: int) -> None:
        self._queue, turned_away = self._queue[:keep], self._queue[keep:]
        for waiter in turned_away:
            reason = "so many are waiting that they take memory from running payloads. Try again later"
            self._refuse(waiter.record, waiter.caller, NoRoom(reason))

    def _refuse(self, record: Record, caller: Caller, error: PilotcgError) -> None:
        report = self._finishing.record_refusal(record, str(error), lacked_room=isinstance(error, NoRoom))
        self._answer_refused(caller, report, error.kind)

    def _answer_refused(self, caller: Caller, report: Report, kind: str) -> None:
        caller.reply({"report": report, "refusal": kind, "on_failure": self._context.policy.on_failure})

    def _admit(self, record: Record, caller: Caller) -> None:
        self._booking.note_admitted(record.demand)
        findings = Findings(pool_ooms_seen=self._context.backend.pool_ooms())
        payload = self._payloads.add(attrs.evolve(record, life=Life(self._context.now()), findings=findings))
        self._arbiter.rebudget(
            survey=len(self._payloads) == 1
        )  # the first payload brings the pilot its brake
        limit = format_size(payload.limits.shown) if payload.limits.shown else "none of its own"
        demand = payload.demand
        note(
            payload,
            f"started: request {format_size(demand.request)}, limit {limit}, priority {demand.priority}",
        )
        self._payloads.save(payload)
        self._confine(payload, caller)

    def _caution(self, payload: Payload) -> str | None:
        asked = min(payload.demand.request, payload.demand.job_request or payload.demand.request)
        if payload.parent or self._context.policy.observe or asked <= self._payloads.budget.allocation:
            return None
        return (
            f"it asked for {format_size(asked)}, but this pilot can give it at most "
            f"{format_size(payload.limits.usable)}. If it needs more, it will be evicted"
        )

    def _confine(self, payload: Payload, caller: Caller) -> None:
        context = self._context
        self._supervisors.attach(payload, caller)
        try:
            payload.enclosure.confine(payload.limits)
            self._ranking.place_newcomer(payload)
        except (OSError, PilotcgError) as error:
            if payload.enclosure.evidence().oom_kills:  # a limit too small even to start under
                self._finishing.finish(payload, None, int(signal.SIGKILL), caller, salvaged=[])
            else:
                self._refuse(payload, caller, PilotcgError(f"it could not be confined ({explain(error)})"))
                self._payloads.remove(payload)
            return
        caller.reply(
            {
                "id": payload.id,
                "mode": context.plan["mode"],
                "limit": payload.limits.shown,
                "caution": self._caution(payload),
                "cgroup": payload.enclosure.path,
                "seal": context.policy.seal,
                "linger": None if context.policy.observe else context.policy.linger,
                "job_hooks": context.policy.job_hooks,
                "on_failure": context.policy.on_failure,
                "on_memory_limit": context.policy.on_memory_limit,
            }
        )
        context.changed()
