"""The manager's real core and driver, on a made-up clock, kernel and disk, with made-up supervisors."""

import itertools
import os
import types

from pilotcg.backends.base import Wakeup
from pilotcg.base.clock import Clock
from pilotcg.linux.proc import Process
from pilotcg.manager.core import Core, events
from pilotcg.manager.core.state import Host, ManagerState
from pilotcg.manager.driver import Driver
from pilotcg.serving.timers import Timers
from pilotcg.wire import protocol
from pilotcg.wire.ledger import Ledger
from support import MIB
from support.kernel import Kernel

_NO_SUCH_PIDS = 2**22 + 1
_ON_THE_WIRE = {"has_hook": "hook", "slot_name": "slot"}


class Killed(Exception):
    """The manager died between two effects."""


class Caller:
    def __init__(self, model, process=None):
        self._model, self.peer = model, types.SimpleNamespace(process=process or model.new_process())
        self.is_open, self.replies, self.events = True, [], []

    def reply(self, reply):
        self.replies.append(reply)

    def send(self, message):
        (self.replies if "error" in message else self.events).append(message)

    def ask(self, op, inside=None, child=None, **fields):
        inside = inside and self._model.state.payloads.get(inside.id)
        self._model.submit(events.Asked(self, {"op": op, **fields}, inside, child))


class Supervisor(Caller):
    """It repeats its request to each new manager, as `pilotcg run` does."""

    def __init__(self, model, mib, inside=None, salvages=False, name=None, **options):
        super().__init__(model)
        self.main, self.inside, self._salvages = model.new_process(), inside, salvages
        self.id = f"{self.main.pid}-{self.main.start}"
        self.name, self.report, self.is_admitted, self.is_finishing = name or self.id, None, False, False
        self.requests, self.exit_code = [mib * MIB], None
        self.options = {"cpus": 1, "priority": 0, **{_ON_THE_WIRE.get(k, k): v for k, v in options.items()}}
        self.pending = {
            "op": "launch",
            "inside": inside,
            "child": self.main,
            "name": self.name,
            "memory": mib * MIB,
        }
        self.pending.update(self.options)

    def reply(self, reply):
        super().reply(reply)
        if "id" in reply:
            self.is_admitted, self.pending = True, None
        elif "report" in reply and self.pending and self.pending.get("salvaged", []) is None:
            self.pending = {**self.pending, "salvaged": ["log"]}
            self._model.later(self.repeat)
        elif "report" in reply:
            self.report, self.pending = reply["report"], None
            self._model.backend.gone.add(self.main)
            self._model.exited.append(self.peer.process)
            self._model.on_report(self)

    def repeat(self):
        if self.is_open and self.is_admitted and not self.report:
            self.ask("attach", id=self.id)
        if self.is_open and self.pending:
            self.ask(**self.pending)

    @property
    def payload(self):
        return self._model.state.payloads.get(self.id)

    @property
    def group(self):
        return self._model.backend.groups[self.id]

    @property
    def state(self):
        return self.payload.life.state.value

    def use(self, mib):
        self._model.backend.set_use(self.group, int(mib * MIB))
        return self

    def finish(self, exit_code=0, **fields):
        """None stands for SIGKILL."""
        self.is_finishing, self.exit_code = True, exit_code
        self.pending = {"op": "finish", "id": self.id, "exit_code": exit_code, "cpu_seconds": 0, **fields}
        self.pending.update(signal=9 if exit_code is None else None, salvaged=None if self._salvages else [])
        self.ask(**self.pending)
        return self

    def end(self, exit_code=0, **fields):
        """Its report."""
        self.group.end("itself")
        self.finish(exit_code, **fields)
        self._model.pass_time(0.01)
        return self.report

    def die(self):
        self.is_open = False
        self._model.backend.gone.add(self.peer.process)
        self._model.submit(events.HungUp(self))


class Disk:
    """It is `fine`, `full` or `hung`."""

    def __init__(self):
        self.state, self.entries = "fine", []

    def store(self, entries):
        if self.state == "full" and entries:
            return 0, "the journal cannot be written"
        written = {entry["report"]["id"] for entry in self.entries[-20:]}
        self.entries += [entry for entry in entries if entry["report"]["id"] not in written]
        return len(entries), ""


class _Driver(Driver):
    def __init__(self, model, *arguments):
        super().__init__(*arguments)
        self._model = model

    def carry_out(self, effect):
        self._model.before(effect)
        super().carry_out(effect)


class Model:
    def __init__(self, mib=1000, settings=None, cpus=4, mode="delegated", interval=0.5, **plan):
        self.now, self.has_stopped, self.supervisors, self.effects = 1000.0, False, [], []
        self.exited = []  # the supervisors that have their reports
        self.backend = Kernel(mib * MIB, mode != "polling", self.submit, interval)
        self.disk, self.driver, self.epoch = Disk(), None, 1.7e9
        self._pids, self._ledger = itertools.count(_NO_SUCH_PIDS), os.memfd_create("ledger")
        self._plan = {"id": "model", "mode": mode, "settings": settings or {}, "cpus": cpus, "pilot": None}
        self._plan.update(lifetime=None, slot_cpus=None, starter=None)
        self._plan.update(allocation=mib * MIB, claim=mib * MIB, is_private=False, kill_first=False)
        self._plan.update(owns_payload_brakes=True, **plan)
        self.replace_manager()

    def close(self):
        os.close(self._ledger)

    def new_process(self):
        return Process(next(self._pids), 1)

    def before(self, effect):
        self.effects.append(effect)

    def on_report(self, supervisor):
        pass

    def later(self, callback, seconds=0):
        self.timers.after(seconds, callback)

    def replace_manager(self):
        clock, ledger = Clock(lambda: self.now), Ledger(self._ledger)
        self.timers, self._storing = Timers(clock.now, cpu_seconds=float), None
        self.state = ManagerState(
            self._plan, self.backend, Host(clock, lambda: self.epoch + self.now, 100, 2, 1), ledger.inherited
        )
        self.driver = _Driver(self, Core(self.state), self.timers, ledger, self.backend, self)
        self.submit(Wakeup("start"))
        for supervisor in list(self.supervisors):
            supervisor.repeat()

    def submit(self, event):
        if self.driver and not self.has_stopped:
            self.driver.submit(event)
            self.finish_storing()

    def rank(self, effect):
        pass

    audit = rank

    def store(self, effect):
        self._storing = effect

    def squeeze(self, effect):
        self._squeezing = effect

    def finish_storing(self):
        if effect := vars(self).pop("_squeezing", None):
            self.driver.report(events.Done(effect, effect.payload.group.squeeze(effect.limit)))
        while self._storing and self.disk.state != "hung" and self.driver:
            effect, self._storing = self._storing, None
            self.driver.report(events.Done(effect, self.disk.store(effect.entries)))

    def leave(self, effect):
        self.has_stopped, self.last_words = True, effect

    def ask(self, op, **fields):
        """The reply, if it comes at once. An error is raised."""
        (caller := Caller(self)).ask(op, **fields)
        return protocol.checked(caller.replies[0]) if caller.replies else None

    def launch(self, mib, **options):
        self.supervisors.append(supervisor := Supervisor(self, mib, **options))
        supervisor.ask(**supervisor.pending)
        self.now += 0.001
        return supervisor

    def tend_supervisors(self):
        for each in self.supervisors:
            if each.is_admitted and not each.is_finishing and each.is_open and each.group.is_dead:
                each.finish(None)

    def pass_time(self, seconds=0.1, step=0):
        """Timers that are due within one `step` ring together."""
        until = self.now + seconds
        while not self.has_stopped:
            self.tend_supervisors()
            self.finish_storing()
            due = max(self.now + step, self.timers.next_due + self.state.host.clock.lag + 1e-9)
            slept, self.now = min(due, until) - self.now, min(due, until)
            self.state.now(slept)
            if due > until and not step:
                return
            self.timers.run_due()
            if due >= until:
                return

    def suspend(self, seconds):
        """The whole pilot, as a batch system does."""
        self.now += seconds

    @property
    def status(self):
        return self.ask("status")["status"]

    @property
    def limit(self):
        return self.state.budget.limit // MIB

    def done(self, kind):
        """The effects of this kind so far."""
        return [effect for effect in self.effects if type(effect) is kind]

    @property
    def log(self):
        return [effect.text for effect in self.done(events.Log)]

    def journal(self):
        return [entry["report"] for entry in self.disk.entries]
