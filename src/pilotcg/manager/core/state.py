"""All that the core knows, and the effects that the present event has had so far."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from pilotcg.backends.base import GroupReader, PoolReader, Topic, Wakeup
from pilotcg.base.clock import Clock
from pilotcg.decide import budget, shortage
from pilotcg.decide.experience import Experience
from pilotcg.decide.life import State
from pilotcg.decide.returns import SentBack
from pilotcg.decide.scheduler import Scheduler, Size
from pilotcg.linux.proc import Process
from pilotcg.manager.core import events as e
from pilotcg.manager.core import records, totals
from pilotcg.manager.core.left_behind import LeftBehind
from pilotcg.manager.core.payload import Payload, Record
from pilotcg.policy.keys import Policy
from pilotcg.serving.server import Caller
from pilotcg.wire import ledger
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Entry, Happening, Hold, Plan

TOTALS_KEY = "totals"


class Host(NamedTuple):
    """What the core needs to know of the process that it runs in."""

    clock: Clock
    time_of_day: Callable[[], float]
    most_payloads: int
    manager_pid: int
    watchdog_pid: int


@attrs.define(eq=False)
class Waiter:
    record: Record
    caller: Caller
    since: float
    until: float


class ManagerState:
    def __init__(self, plan: Plan, backend: PoolReader, host: Host, inherited: dict[str, Any]) -> None:
        """`inherited` is what earlier managers left in the ledger."""
        self.plan, self.backend, self.host = plan, backend, host
        self.policy = self.written_policy = Policy.of(plan["settings"])  # they differ only when observing
        lasting = {key: record for key, record in inherited.items() if ledger.is_lasting(key)}
        self.inherited = {key: record for key, record in inherited.items() if key not in lasting}
        saved = lasting.get(TOTALS_KEY, {})
        # No deadline runs while there is no manager, so the clock goes on from its last reading.
        host.clock.read_at, host.clock.lag = saved.get("clock", (host.clock.read_at, 0.0))
        self.now = host.clock.now

        # Only `changes` changes these.
        self.payloads: dict[str, Payload] = {}  # in the order of admission
        self.around = backend.measure_pool()
        self.left_behind = LeftBehind(is_unknown=bool(saved))
        self.budget = self.draw_up_budget()

        # `admission` and `booking`
        self.queue: list[Waiter] = []
        self.scheduler = Scheduler(self.policy, Experience(self.policy.prior, lasting))

        # `arbiter`
        self.thrashing = shortage.Thrashing()
        self.awaits_memory = False  # a victim is on its way out, so the pool's brake is raised
        self.shed_at = float("-inf")
        self.crowd: tuple[int, float] | None = None  # the fewest launches in this shortage, and since when
        self.pool_ooms = self.settled_pool_ooms = backend.pool_ooms()

        # `finishing` and `journalling`
        self.remains: list[GroupReader] = []  # of ended payloads whose processes cannot die
        barred = (records.rebuild(SentBack, job) for key, job in lasting.items() if key.startswith("barred "))
        self.sent_back = sorted(barred, key=lambda job: job.since)
        self.entries: dict[str, tuple[int, Entry]] = {}  # the latest, by payload, each with its number
        self.supervisor_of: dict[str, Process] = {}  # for each of those
        self.entries_made: int = saved.get("entries_made", 0)
        self.entries_written: int = saved.get("entries_written", 0)
        self.journalled_refusals: list[int] = saved.get("journalled_refusals", [])
        self.awaiting_disk: list[tuple[int, e.Answer]] = []
        self.storing_from: int | None = None  # the number of the first entry that the disk is busy with
        self.storing_since, self.disk_problem = 0.0, ""

        # `requests` and `lifecycle`
        self.watchers: list[Caller] = []
        self.holds: dict[Caller, Hold] = {}
        # The startd's cron job, which ends before the supervisors do if the pilot shuts down
        self.sentinel = Process(*saved["sentinel"]) if saved.get("sentinel") else None
        self.has_fixed_slots = False
        self.lifetime: float | None = saved.get("lifetime", plan["lifetime"])
        self.retires_at: float | None = None  # an age, which the startd's cron job tells each manager
        self.is_stopping: bool = saved.get("is_stopping", False)
        self.kill_at: float | None = saved.get("kill_at")  # None while it only waits for its payloads to end
        self.spares_terminated: bool = saved.get("spares_terminated", True)
        self.suspension_checked_at = self.last_busy_at = self.now()
        self.awaiting_stop: list[Caller] = []

        self.totals, self.metered_at = totals.carry_on(saved, host.time_of_day()), self.now()
        self.events: collections.deque[Happening] = collections.deque(maxlen=32)
        self.notices: list[str] = []

        self.follow_ups: list[Wakeup] = []
        self.unsaved: dict[str, Payload | None] = {}  # None: it has gone
        self.has_unsaved_totals = self.has_changed = False
        self._effects: list[e.Effect] = []
        self.emit = self._effects.append

    @property
    def booked(self) -> Size:
        """What runs. When observing, that may be more than the scheduler would have booked."""
        demands = [payload.demand for payload in self.top_level()]
        return Size(sum(each.request for each in demands), sum(each.cpus for each in demands))

    def bar(self, jobs: list[SentBack]) -> None:
        """Keep exactly these away."""
        for number in range(max(len(jobs), len(self.sent_back))):
            self.emit(
                e.Save(f"barred {number}", records.flatten(jobs[number]) if number < len(jobs) else None)
            )
        self.sent_back, self.has_changed = jobs, True

    def top_level(self) -> list[Payload]:
        return [payload for payload in self.payloads.values() if payload.parent is None]

    def tenants(self) -> list[Payload]:
        """The payloads that a shortage may hit: those at the top level, and the logins that have outlived their job."""
        return [each for p in self.top_level() for each in (p.nested if p.facts.is_journalled else [p])]

    def running(self) -> list[Payload]:
        """The top-level payloads that are not being ended."""
        return [payload for payload in self.top_level() if not payload.life.is_ending]

    def paused(self) -> list[Payload]:
        return [payload for payload in self.payloads.values() if payload.life.state is State.PAUSED]

    def draw_up_budget(self) -> budget.Budget:
        plan, supervisors, left = self.plan, len(self.payloads), self.left_behind.size
        sizes = plan["allocation"], plan["claim"], self.around
        return budget.draw_up(self.policy, *sizes, supervisors, private=plan["is_private"], leftovers=left)

    def pilot_has_gone(self) -> bool:
        watched = self.plan["pilot"]
        has_ended = watched is not None and not self.backend.is_alive(Process(*watched))
        return has_ended or not self.backend.pilot_is_present()

    def remind(self, topic: Topic, seconds: float = 0, payload: Payload | None = None) -> None:
        self.emit(e.Remind(Wakeup(topic, payload.id if payload else None), seconds))

    def follow_up(self, topic: Topic, payload: Payload | None = None) -> None:
        """Have the wake-up handled as part of the present event."""
        self.follow_ups.append(Wakeup(topic, payload.id if payload else None))

    def answer(self, caller: Caller, reply: m.Reply) -> None:
        self.emit(e.Answer(caller, reply))

    def audit(self, event: str, **fields: object) -> None:
        self.emit(e.Audit(event, fields))

    def announce(self, text: str, name: str | None = None) -> None:
        """An event that operators see in `status` and in the log."""
        self.events.append({"time": self.host.time_of_day(), "name": name, "text": text})
        self.emit(e.Log(f"{name}: {text}" if name else text))
        self.has_changed = True

    def notice(self, text: str) -> None:
        """Announce a lasting limitation, once."""
        if text not in self.notices:
            self.notices.append(text)
            self.announce(text)

    def take_effects(self) -> list[e.Effect]:
        """Every change is saved before it takes effect, so that a successor knows why a payload died."""
        if self.has_changed:
            self._effects += [e.Rank(), *(e.Tell(caller, {"event": "changed"}) for caller in self.watchers)]
            self.watchers, self.has_changed = [], False
            if self.queue:
                self.remind("queue")
        effects: list[e.Effect] = [effect for effect in self._effects if isinstance(effect, e.Save)]
        # The totals confirm a journal entry, so they are saved after it, and before its payload is erased.
        if self.has_unsaved_totals:
            effects.append(e.Save(TOTALS_KEY, self._lasting()))
        effects += [e.Save(id, records.encode(each) if each else None) for id, each in self.unsaved.items()]
        effects += [effect for effect in self._effects if not isinstance(effect, e.Save)]
        self._effects.clear()
        self.unsaved, self.has_unsaved_totals = {}, False
        return effects

    def _lasting(self) -> dict[str, Any]:
        return {
            **self.totals,
            "clock": (self.host.clock.read_at, self.host.clock.lag),
            "is_stopping": self.is_stopping,
            "kill_at": self.kill_at,
            "sentinel": self.sentinel and self.sentinel.identity,
            "lifetime": self.lifetime,
            "spares_terminated": self.spares_terminated,
            "entries_made": self.entries_made,
            "entries_written": self.entries_written,
            "journalled_refusals": self.journalled_refusals,
        }
