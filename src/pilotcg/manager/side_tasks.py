"""Confines each payload's hook or salvage, which its supervisor runs."""

from __future__ import annotations

from pilotcg.backends.base import Enclosure, Spec
from pilotcg.decide import limits
from pilotcg.linux.proc import Process
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads

_LOOK_SECONDS = 0.02


class SideTasks:
    def __init__(self, context: Context, payloads: Payloads) -> None:
        self._context, self._payloads = context, payloads
        self._running: dict[str, Enclosure] = {}
        payloads.on_departure.append(self._end)

    def confine(self, payload: Payload, process: Process) -> None:
        self._end(payload)
        above = payload.parent.enclosure if payload.parent else None
        task = self._context.backend.enclosure(
            Spec(f"{process.pid}-{process.start}-side", process, None, above)
        )
        self._running[payload.id] = task
        task.confine(limits.for_side_task(payload.limits, self._payloads.budget, payload.life))
        self._follow(payload, task)

    def _follow(self, payload: Payload, task: Enclosure) -> None:
        if self._running.get(payload.id) is task:
            task.measure()
            task.enforce()
            self._context.timers.after(_LOOK_SECONDS, lambda: self._follow(payload, task))

    def dismiss(self, payload: Payload) -> None:
        """End it, and thaw the payload if that was frozen for it."""
        self._end(payload)
        if payload.life.hook_until is not None:
            self._payloads.update(payload, life=payload.life.thawed())

    def _end(self, payload: Payload) -> None:
        if task := self._running.pop(payload.id, None):
            task.kill()
            self._payloads.dispose_of(task)
