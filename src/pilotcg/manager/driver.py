"""The one loop that feeds events to the core, and carries out the effects that come back."""

from __future__ import annotations

import collections
import functools
from typing import Any, Protocol

from pilotcg.backends.base import Backend, Topic, Wakeup
from pilotcg.base.text import printable
from pilotcg.errors import PilotcgError, explain
from pilotcg.linux.files import OUR_OWN_SHORTAGE
from pilotcg.manager.core import Core
from pilotcg.manager.core import events as e
from pilotcg.serving.timers import Alarm, Timers, log
from pilotcg.wire.ledger import Ledger

_LENDING_SECONDS = 0.25
# The most of the manager's time that one payload's looks, or its inspections, may take.
_SHARES_OF_TIME: dict[Topic, float] = {"sample memory": 0.2, "check threads": 0.1}


class Services(Protocol):
    """What carries out the effects that belong to neither the backend nor the ledger."""

    def rank(self, effect: e.Rank) -> None: ...
    def audit(self, effect: e.Audit) -> None: ...
    def store(self, effect: e.Store) -> None:
        """Returns at once. The result comes later, as an event."""

    def squeeze(self, effect: e.Squeeze) -> None:
        """Likewise."""

    def leave(self, effect: e.Leave) -> None: ...


class Driver:
    def __init__(
        self, core: Core, timers: Timers, ledger: Ledger, backend: Backend, services: Services
    ) -> None:
        self._core, self._timers, self._ledger, self._services = core, timers, ledger, services
        self._backend = backend
        self._events: collections.deque[e.Event] = collections.deque()
        self._effects: collections.deque[e.Effect] = collections.deque()
        self._alarms: dict[str | None, dict[Topic, Alarm]] = collections.defaultdict(dict)  # by payload
        self._retry, self._has_crashed = Alarm(timers, self._run), False

    def submit(self, event: e.Event) -> None:
        """Raises OSError if the core could not measure what it needed. The event may then be sent again."""
        if self._has_crashed:
            return
        self._run()
        try:
            self._effects += self._core.step(event)
        except OSError:
            self._effects += self._core.take_effects()
            raise
        except Exception as error:
            self._crash(error)
            raise
        finally:
            self._run()

    def _crash(self, error: Exception) -> None:
        """The state may be half changed. The caller gets its error, and the next manager starts from the ledger."""

        def end() -> None:
            raise error

        self._has_crashed = True
        self._timers.after(0, end)

    def report(self, done: e.Done) -> None:
        """The result of an effect that took its time."""
        self._events.append(done)
        self._run()

    def _run(self) -> None:
        """Effects go in order, and their results follow. One that lacks a descriptor holds up the rest."""
        while not self._has_crashed and (pending := self._effects or self._events):
            try:
                if self._effects:
                    self.carry_out(self._effects[0])
                else:
                    self._effects += self._core.step(self._events[0])
            except OSError as error:
                self._timers.note_failure(error)
                if error.errno in OUR_OWN_SHORTAGE:
                    self._retry.within(0.25)
                    return
            pending.popleft()

    def carry_out(self, effect: Any) -> None:
        kind = type(effect)
        if kind is e.Remind:
            self._remind(effect.wakeup, effect.seconds)
        elif kind is e.Save:
            self._ledger.save(effect.key, effect.record)
        elif kind is e.Answer:
            effect.caller.reply(effect.reply)
        elif kind is e.Tell:
            effect.caller.send(effect.message)
        elif kind is e.Apply:
            self._timers.now()  # a sign of life, since there may be thousands of these
            effect.group.apply(effect.limits)
        elif kind is e.Kill:
            effect.group.kill(nested=effect.nested, spare_janitors=effect.spares_janitors)
        elif kind is e.KillOne:
            effect.group.kill_one(effect.pid)
        elif kind is e.SetPool:
            self._backend.set_pool(effect.budget, effect.brake)
        elif kind is e.RestrainPilot:
            if self._backend.restrain_pilot(effect.has_payloads):
                self._remind(Wakeup("measure pool"), _LENDING_SECONDS)
        elif kind is e.Sweep:
            self._backend.sweep(effect.ids)
        elif kind is e.Log:
            log.info("%s", printable(effect.text))
        elif kind in (e.Rank, e.Audit, e.Store, e.Squeeze, e.Leave):
            getattr(self._services, kind.__name__.lower())(effect)
        else:
            self._events.append(e.Done(effect, self._result_of(effect)))

    def _result_of(self, effect: Any) -> object:
        if (kind := type(effect)) is e.Repair:
            return effect.payload.group.repair()
        if kind is e.Remove:
            for alarm in self._alarms.pop(effect.payload.id, {}).values() if effect.payload else ():
                alarm.cancel()
            return effect.group.remove()
        try:
            if kind is e.Confine:
                effect.group.confine(effect.limits)
            else:
                effect.payload.group.write(effect.file, effect.value)
        except OSError as error:
            return PilotcgError(explain(error))
        except PilotcgError as error:
            return error
        return None

    def _remind(self, wakeup: Wakeup, seconds: float) -> None:
        alarms = self._alarms[wakeup.id]
        if wakeup.topic not in alarms:
            share = _SHARES_OF_TIME.get(wakeup.topic)
            alarms[wakeup.topic] = Alarm(self._timers, functools.partial(self.submit, wakeup), share)
        alarms[wakeup.topic].within(seconds)
