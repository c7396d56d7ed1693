"""The manager's core on a made-up clock and backend, for quick tests of its decisions."""

import itertools
import os

from pilotcg.backends.base import Usage
from pilotcg.decide.budget import Surroundings
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life
from pilotcg.decide.verdict import Evidence
from pilotcg.linux.proc import Process
from pilotcg.manager import status
from pilotcg.manager.context import Context
from pilotcg.manager.core import Core
from pilotcg.manager.ledger import Ledger
from pilotcg.manager.payload import Origin, Record
from pilotcg.policy.keys import Policy
from pilotcg.serving.timers import Timers
from pilotcg.wire import journal
from support import MIB

_NO_SUCH_PIDS = 2**22 + 1


class Enclosure:
    path = None

    def __init__(self):
        self.used = self.swapped = self.cpu_seconds = 0
        self.limits, self.is_dead, self.own_ooms = None, False, 0

    def apply(self, limits):
        self.limits = limits

    confine = apply

    def measure(self, exact=False):
        return Usage(used=self.used, swapped=self.swapped, cpu_seconds=self.cpu_seconds)

    def fits_in(self, limit):
        return self.used <= limit

    def kill(self, nested=True):
        self.used, self.swapped, self.is_dead = 0, 0, True

    def evidence(self):
        return Evidence(self.own_ooms, self.own_ooms)

    def is_empty(self, nested=True):
        return self.is_dead

    def remove(self):
        return self.is_dead

    def has_run(self):
        return True

    def enforce(self):
        if self.limits.is_swapped_out:
            self.used, self.swapped = 0, self.used + self.swapped

    def pressure(self):
        pass

    repair = pids = thread_ids = staticmethod(list)
    users_changes = staticmethod(dict)
    holds = staticmethod(lambda pid: False)


class Backend:
    pool_path = None

    def __init__(self, ceiling):
        self.ceiling, self.pilots_use, self.swap = ceiling, 0, 0
        self.enclosures, self.gone = {}, set()

    def survey(self):
        return Surroundings(self.ceiling, 2**44, 2**44, self.pool_used(), self.pilots_use, self.pilots_use)

    def pool_used(self):
        return sum(enclosure.used for enclosure in self.enclosures.values())

    def set_pool(self, budget, brake, on_brake):
        self.brake, self.on_brake = brake, on_brake

    def enclosure(self, spec):
        enclosure = self.enclosures.setdefault(spec.id, Enclosure())
        enclosure.spec = spec
        return enclosure

    def free_swap(self):
        return self.swap - sum(enclosure.swapped for enclosure in self.enclosures.values())

    def is_alive(self, process):
        return process not in self.gone

    restrain_pilot = staticmethod(lambda *_: False)
    pilot_is_present = staticmethod(lambda: True)
    launchers = staticmethod(set)
    limitations = staticmethod(list)
    pool_ooms = cpu_seconds_waited = staticmethod(int)
    sweep = staticmethod(len)
    look_interval = inspection_interval = staticmethod(lambda pace: 0.5)


class Supervisor:
    """A connection, with what a supervisor keeps of it."""

    def __init__(self, model, record):
        self._model, self.record, self.id = model, record, record.origin.id
        self.is_open, self.replies, self.events = True, [], []
        self.reply, self.send = self.replies.append, self.events.append

    def keep(self, on_close=None):
        pass

    @property
    def report(self):
        return next((reply["report"] for reply in self.replies if "report" in reply), None)

    @property
    def payload(self):
        return self._model.core.payloads.get(self.id)

    @property
    def enclosure(self):
        return self._model.backend.enclosures[self.id]

    def use(self, mib):
        """As the kernel would have it: a frozen payload cannot grow, and one past its limit is killed."""
        enclosure, backend = self.enclosure, self._model.backend
        if enclosure.is_dead or enclosure.limits.is_frozen:
            return self
        enclosure.used, enclosure.swapped = int(mib * MIB), 0
        if enclosure.used > (enclosure.limits.own or 2**62):
            enclosure.own_ooms += 1
            enclosure.kill()
        elif enclosure.used >= (enclosure.limits.brake or 2**62):
            enclosure.spec.on_brake()
        if backend.pool_used() >= backend.brake:
            backend.on_brake()
        return self

    def finish(self, exit_code=0):
        self._model.core.finishing.finish(self.payload, exit_code, 9 if exit_code is None else None, self, [])
        return self


class Model:
    def __init__(self, directory, mib=1000, settings=None, cpus=4, mode="delegated"):
        self.now, self.has_stopped, self.supervisors = 1000.0, False, []
        self.backend = Backend(mib * MIB)
        self._directory, self._pids = str(directory), itertools.count(_NO_SUCH_PIDS)
        self._ledger = os.open(directory / "ledger", os.O_RDWR | os.O_CREAT)
        self._plan = {
            "id": "model",
            "mode": mode,
            "directory": self._directory,
            "settings": settings or {},
            "allocation": mib * MIB,
            "claim": mib * MIB,
            "cpus": cpus,
            "oom_floor": 0,
            "is_private": False,
            "pilot": None,
            "kill_first": False,
            "owns_payload_brakes": True,
        }
        self.replace_manager()

    def close(self):
        os.close(self._ledger)

    def replace_manager(self):
        self._timers = Timers(lambda: self.now)
        policy = Policy.of(self._plan["settings"])
        context = Context(self._timers, self._plan, policy, self.backend, Ledger(self._ledger))
        self.core = Core(context, on_stopped=lambda: setattr(self, "has_stopped", True))
        self.core.start()
        self.core.arbiter.rebudget()
        context.save()
        for supervisor in self.supervisors:
            if supervisor.is_open and supervisor.payload:
                self.core.supervisors.attach(supervisor.payload, supervisor)
            elif supervisor.is_open and not supervisor.replies:
                self.core.admission.request(supervisor.record, supervisor, 0, supervisor.wait)

    def launch(self, mib, wait=0, **demand):
        origin = Origin(Process(next(self._pids), 1), Process(next(self._pids), 1))
        record = Record(
            origin=origin, demand=Demand(name=origin.id, request=mib * MIB, **demand), life=Life(self.now)
        )
        self.supervisors.append(supervisor := Supervisor(self, record))
        supervisor.wait = wait
        self.core.admission.request(record, supervisor, 0, wait)
        self.now += 0.001
        return supervisor

    def pass_time(self, seconds=0.1):
        until = self.now + seconds
        while True:
            for each in self.supervisors:
                if each.is_open and each.payload and each.enclosure.is_dead and not each.report:
                    each.finish(None)
            if (due := self._timers.next_due) > until:
                self.now = until
                return
            self.now = max(self.now, due)
            self._timers.run_due()

    @property
    def status(self):
        return status.describe(self.core)

    @property
    def limit(self):
        return self.core.payloads.budget.limit // MIB

    def journal(self):
        return [entry["report"] for entry in journal.Reader(journal.files_at(self._directory))]
