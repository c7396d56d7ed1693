"""What the manager's parts share, apart from the payloads."""

from __future__ import annotations

import collections
import resource
import time
from typing import TYPE_CHECKING

import attrs

from pilotcg.backends.base import Backend
from pilotcg.base.text import printable
from pilotcg.decide.returns import SentBack
from pilotcg.linux.proc import Process
from pilotcg.manager import records
from pilotcg.manager.ledger import Ledger
from pilotcg.policy.keys import Policy
from pilotcg.serving.system_log import SystemLog
from pilotcg.serving.timers import Callback, Timers, log
from pilotcg.wire.documents import Happening, Hold, Totals
from pilotcg.wire.journal import Journal

if TYPE_CHECKING:
    from pilotcg.wire.plan import Plan

_TOTALS_KEY = "totals"


class Context:
    def __init__(self, timers: Timers, plan: Plan, policy: Policy, backend: Backend, ledger: Ledger) -> None:
        self.timers, self.plan, self.policy, self.backend, self.ledger = timers, plan, policy, backend, ledger
        self.now = timers.now
        self.journal = Journal(plan["directory"])
        # Each payload takes a connection and perhaps a watch, and some descriptors must stay free.
        self.most_payloads = max(1, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4 - 24) // 2)
        self._system_log = SystemLog()

        self.startd_cron: Process | None = None
        self.has_fixed_slots = False
        self.holds: list[Hold] = []
        self.events: collections.deque[Happening] = collections.deque(maxlen=32)
        self.notices: list[str] = []
        self.on_change: list[Callback] = []

        # These three survive a manager.
        saved = ledger.inherited.pop(_TOTALS_KEY, {})
        self.is_stopping: bool = saved.get("is_stopping", False)
        self.sent_back = [records.rebuild(SentBack, job) for job in saved.get("sent_back", ())]
        self.totals: Totals = {
            "started_at": saved.get("started_at", time.time()),
            "managers": saved.get("managers", 0) + 1,
            "outcomes": saved.get("outcomes", {}),
            "warnings": saved.get("warnings", 0),
            "cpu_seconds": saved.get("cpu_seconds", 0.0),
            "cpu_seconds_lost": saved.get("cpu_seconds_lost", 0.0),
            "cpu_seconds_finished": saved.get("cpu_seconds_finished", 0.0),
            "seconds": saved.get("seconds", 0.0),
            "idle_seconds": saved.get("idle_seconds", 0.0),
            "booked_core_seconds": saved.get("booked_core_seconds", 0.0),
            "booked_mib_seconds": saved.get("booked_mib_seconds", 0.0),
            "used_mib_seconds": saved.get("used_mib_seconds", 0.0),
            "most_used": saved.get("most_used", 0),
            "most_booked": saved.get("most_booked", 0),
        }

    def save(self) -> None:
        record = {
            **self.totals,
            "is_stopping": self.is_stopping,
            "sent_back": list(map(attrs.asdict, self.sent_back)),
        }
        self.ledger.save(_TOTALS_KEY, record, trim="sent_back")

    def pilot_has_gone(self) -> bool:
        watched = self.plan["pilot"]
        return (
            bool(watched and not self.backend.is_alive(Process(*watched)))
            or not self.backend.pilot_is_present()
        )

    def pilot_is_ending(self) -> bool:
        """A startd that shuts down ends its cron jobs first, and then kills the supervisors."""
        startd_is_ending = self.startd_cron is not None and not self.backend.is_alive(self.startd_cron)
        return self.is_stopping or startd_is_ending or self.pilot_has_gone()

    def audit(self, event: str, **fields: object) -> None:
        """Root's manager tells the system's log what it does."""
        if self.plan["mode"] == "admin":
            self._system_log.write(event, pilot=self.plan["id"], uid=self.plan["uid"], **fields)

    def changed(self) -> None:
        for callback in self.on_change:
            callback()

    def announce(self, text: str, name: str | None = None) -> None:
        """An event that operators see in `status` and in the log."""
        self.events.append({"time": time.time(), "name": name, "text": text})
        log.info("%s", printable(f"{name}: {text}" if name else text))
        self.changed()

    def notice(self, text: str) -> None:
        """A lasting limitation, said once."""
        if text not in self.notices:
            self.notices.append(text)
            self.announce(text)
