"""The manager's parts, put together. Nothing here needs a socket or a real clock."""

from __future__ import annotations

from pilotcg.decide.life import State
from pilotcg.manager import records
from pilotcg.manager.adjustments import Adjustments
from pilotcg.manager.admission import Admission
from pilotcg.manager.arbiter import Arbiter, draw_up_budget
from pilotcg.manager.booking import Booking
from pilotcg.manager.context import Context
from pilotcg.manager.finishing import KILL_PATIENCE, Finishing
from pilotcg.manager.inspector import Inspector
from pilotcg.manager.meter import Meter
from pilotcg.manager.monitor import Monitor
from pilotcg.manager.observer import Observer
from pilotcg.manager.pauser import Pauser
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.side_tasks import SideTasks
from pilotcg.manager.supervisors import Supervisors
from pilotcg.manager.warner import Warner
from pilotcg.serving.timers import Callback

_SUPERVISORS_PATIENCE = 15.0  # to salvage and report, when the pilot stops


class Core:
    def __init__(self, context: Context, on_stopped: Callback) -> None:
        self.context, self._on_stopped = context, on_stopped
        self.payloads = payloads = Payloads(context, draw_up_budget(context, context.backend.survey(), 0))
        self.supervisors = Supervisors(payloads)
        self.side_tasks = SideTasks(context, payloads)
        self._warner = Warner(context, payloads, self.supervisors, self.side_tasks)
        self.booking, self.pauser = Booking(context, payloads), Pauser(context, payloads)
        observer = Observer(context, payloads, self.booking)
        self.inspector = Inspector(context, payloads, self.supervisors, observer)
        ranking = Ranking(context, payloads)
        self.monitor = Monitor(context, payloads, self._warner, self.inspector, observer, ranking)
        self.arbiter = Arbiter(context, payloads, self._warner, self.pauser)
        self.finishing = Finishing(context, payloads, self.supervisors, self.booking)
        self.admission = Admission(
            context, payloads, self.supervisors, self.finishing, self.arbiter, ranking, observer, self.booking
        )
        self.adjustments = Adjustments(context, payloads, self.inspector, self._warner, self.booking)
        self._kill_at: float | None = None

    def start(self) -> None:
        context = self.context
        if context.totals["managers"] > 1:
            self._take_over()
        for chore in (
            self.finishing.tend,
            self.arbiter.forget_old_ooms,
            self.arbiter.tend,
            self.booking.observe,
            Meter(context, self.payloads).read,
        ):
            context.timers.every(1.0, chore)
        if context.is_stopping:
            self.stop()

    def _take_over(self) -> None:
        context = self.context
        self.finishing.recall()
        for record in sorted(
            map(records.decode, context.ledger.inherited.values()), key=lambda r: r.life.started
        ):
            self.payloads.add(record)
        context.ledger.inherited.clear()
        context.backend.sweep(set(self.payloads))
        for payload in context.timers.with_pulse(self.payloads.values()):
            self._adopt(payload)
        context.timers.after(0, self.pauser.tend)
        context.announce(f"a new manager adopted {len(self.payloads)} payloads")

    def _adopt(self, payload: Payload) -> None:
        """Any grace that was under way is over: the watchdog has lifted the brakes."""
        self.payloads.update(payload)  # so that the backend knows what there is to undo
        life = payload.life.thawed()
        if life.state is State.DOOMED and life.paused_at is not None:
            self.payloads.kill(payload, "pool")
            return
        self.payloads.update(
            payload, life=life.spared() if life.state in (State.WARNED, State.DOOMED) else life
        )
        self.inspector.check_files(payload)
        self.monitor.look(payload)

    def stop(self, delay: float = 0) -> None:
        """Refuse new payloads, kill the running ones after `delay`, and end when all have their reports."""
        context = self.context
        context.is_stopping = True
        context.save()
        context.changed()
        if self._kill_at is None:
            context.timers.after(0, self._wind_down)
        self._kill_at = min(self._kill_at or float("inf"), context.now() + delay)

    def _wind_down(self) -> None:
        overdue = self.context.now() - (self._kill_at or 0)
        for payload in self.payloads.tenants():
            if overdue > KILL_PATIENCE + _SUPERVISORS_PATIENCE:
                self.finishing.abandon(payload, "pilot_stopped")
            elif overdue >= 0 and self.context.backend.is_alive(payload.origin.main):
                self.payloads.kill(payload, "pilot_stopped")
        if self.payloads or self.admission.waiting:
            self.context.timers.after(0.02, self._wind_down)
        else:
            self._on_stopped()
