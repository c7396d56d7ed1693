"""The manager's requests."""

from __future__ import annotations

from typing import Any

import attrs

from pilotcg.decide import shares
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life, State
from pilotcg.errors import Denied, Invalid, PilotcgError
from pilotcg.manager import status
from pilotcg.manager.access import Access
from pilotcg.manager.core import Core
from pilotcg.manager.payload import Origin, Payload, Record
from pilotcg.serving.server import Caller, Route, anyone
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Hold, Signalled


def _label(text: str | None) -> str | None:
    """A job's or a slot's name in the batch system. One that could not be quoted back is dropped."""
    is_plain = (
        text and text.isascii() and text.isprintable() and len(text) <= 200 and not set(text) & set(' ,"\\')
    )
    return text if is_plain else None


class Api:
    def __init__(self, core: Core, access: Access) -> None:
        self._core, self._context, self._payloads, self._access = core, core.context, core.payloads, access
        self._watchers: list[Caller] = []
        self._holds: dict[Caller, Hold] = {}
        self.awaiting_stop: list[Caller] = []
        core.context.on_change.append(self._wake_watchers)

    def routes(self) -> list[Route[Any]]:
        access, pilot_only = self._access, self._access.pilot_only
        return [
            Route[m.Launch](m.Launch, access.parent_of_the_process, self._launch),
            Route[m.Attach](m.Attach, access.its_supervisor, self._attach),
            Route[m.Wake](m.Wake, access.its_supervisor, self._wake),
            Route[m.SideTask](m.SideTask, access.its_supervisor, self._side_task),
            Route[m.Finish](m.Finish, access.its_supervisor, self._finish),
            Route[m.AskOwn](m.AskOwn, anyone, self._own),
            Route[m.AskStatus](m.AskStatus, anyone, self._status),
            Route[m.SetFile](m.SetFile, access.pilot_or_itself, self._set_file),
            Route[m.SetPriority](m.SetPriority, pilot_only("change a priority"), self._set_priority),
            Route[m.Resize](m.Resize, pilot_only("resize a payload"), self._resize),
            Route[m.HoldJob](m.HoldJob, pilot_only("have a job held"), self._hold),
            Route[m.Watch](m.Watch, pilot_only("watch the pilot"), self._watch),
            Route[m.Stop](m.Stop, pilot_only("stop the manager"), self._stop),
        ]

    def routes_for_containers(self) -> list[Route[Any]]:
        """All that a payload can ask without the manager's files."""
        return [Route[m.AskOwn](m.AskOwn, anyone, self._own)]

    def _launch(self, caller: Caller, request: m.Launch) -> None:
        enclosing = self._access.enclosing_payload(caller.peer)
        parent = enclosing or self._supervised_by(request.get("join"))
        child = self._access.child_of(caller.peer, request["pid"])
        demand = Demand(
            name=request["name"],
            request=request["memory"],
            cpus=request["cpus"],
            priority=request["priority"],
            weight=shares.weight_for(request["cpus"], self._context.plan["cpus"]),
            warn_signal=request.get("warn_signal"),
            has_hook=request.get("hook", False),
            job_request=request.get("job_request"),
            job_id=_label(request.get("job_id")),
            claim=_label((request.get("claim") or "")[:32]),
            owner=_label(request.get("owner")),
            slot_name=_label(request.get("slot")),
            is_claimed=request.get("is_claimed", False),
            checkpoint_status=request.get("checkpoint_status"),
        )
        origin = Origin(
            child, caller.peer.process, parent.id if parent else None, is_login=parent is not enclosing
        )
        record = Record(origin=origin, demand=demand, life=Life(self._context.now()))
        self._core.admission.request(record, caller, request.get("waited", 0), request.get("wait", 0))

    def _supervised_by(self, pid: int | None) -> Payload | None:
        return (
            next((p for p in self._payloads.running() if p.origin.supervisor.pid == pid), None)
            if pid
            else None
        )

    def _attach(self, caller: Caller, request: m.Attach) -> None:
        caller.keep()
        if payload := self._payloads.get(request["id"]):
            self._core.supervisors.attach(payload, caller)

    def _wake(self, caller: Caller, request: m.Wake) -> None:
        payload = self._payloads.get(request["id"])
        while payload and payload.parent:
            payload = payload.parent
        if payload:
            self._core.pauser.wake(payload)

    def _side_task(self, caller: Caller, request: m.SideTask) -> m.Done:
        payload = self._payloads.get(request["id"])
        if payload and request["pid"] is None:
            self._core.side_tasks.dismiss(payload)
        elif payload and request["pid"] and (payload.life.hook_until or payload.life.state is State.ENDED):
            self._core.side_tasks.confine(payload, self._access.child_of(caller.peer, request["pid"]))
        else:
            raise Denied("the time for it has passed")
        return {}

    def _finish(self, caller: Caller, request: m.Finish) -> m.Finished | None:
        finishing, exit_code = self._core.finishing, request.get("exit_code")
        if (payload := self._payloads.get(request["id"])) is None:
            return {"report": finishing.reports.get(request["id"])}
        if exit_code is None and request.get("signal") is None:
            raise Invalid("the message needs an exit_code or a signal")
        signalled: list[Signalled] = [
            {"pid": each["pid"], "name": each["name"][:16]} for each in request.get("signalled", [])[:16]
        ]
        self._core.supervisors.attach(payload, caller)
        if reason := request.get("never_ran"):
            finishing.record_refusal(payload, reason)
        self._payloads.update(
            payload,
            findings=attrs.evolve(
                payload.findings,
                reaped_cpu=request["cpu_seconds"],
                signalled=signalled,
                leftover_processes=request.get("leftover_processes", 0),
            ),
        )
        fatal_signal = request.get("signal") if exit_code is None else None
        finishing.finish(payload, exit_code, fatal_signal, caller, request.get("salvaged"))
        return None

    def _own(self, caller: Caller, request: m.AskOwn) -> m.Own:
        if (payload := self._access.enclosing_payload(caller.peer)) is None:
            raise PilotcgError("the caller is not inside a payload. Start it with `pilotcg run`")
        self._core.monitor.look(payload)
        is_evicting = payload.life.state is State.DOOMED and payload.life.intent != "own_limit"
        return {
            "used": payload.used,
            "limit": payload.limits.usable,
            "evicting": is_evicting,
            "warn_signal": payload.demand.warn_signal,
        }

    def _status(self, caller: Caller, request: m.AskStatus) -> m.HasStatus:
        if is_fresh := request.get("fresh", False):
            for payload in self._context.timers.with_pulse(self._payloads.values()):
                self._payloads.measure(payload)
                self._core.inspector.follow_users_changes(payload)
        return {"status": status.describe(self._core, with_pressure=is_fresh)}

    def _set_file(self, caller: Caller, request: m.SetFile) -> m.Done:
        adjustments = self._core.adjustments
        adjustments.set_file(adjustments.named(request["name"]), request["file"], request["value"])
        return {}

    def _set_priority(self, caller: Caller, request: m.SetPriority) -> m.Done:
        adjustments = self._core.adjustments
        adjustments.set_priority(adjustments.named(request["name"]), request["priority"])
        return {}

    def _resize(self, caller: Caller, request: m.Resize) -> m.Done:
        adjustments = self._core.adjustments
        adjustments.resize(adjustments.named(request["name"]), request["memory"])
        return {}

    def _hold(self, caller: Caller, request: m.HoldJob) -> m.Done:
        if caller not in self._holds:
            caller.keep(lambda: self._publish_holds(without=caller))
        self._holds[caller] = {
            "job_id": _label(request["job_id"]),
            "slot": _label(request["slot"]),
            "reason": request["reason"],
        }
        self._publish_holds()
        return {}

    def _publish_holds(self, without: Caller | None = None) -> None:
        if without:
            del self._holds[without]
        self._context.holds = list(self._holds.values())
        self._context.changed()

    def _watch(self, caller: Caller, request: m.Watch) -> None:
        caller.keep()
        if request.get("is_startd_cron"):
            self._context.startd_cron = caller.peer.process
            self._context.has_fixed_slots |= request.get("has_fixed_slots", False)
        self._watchers = [
            *(other for other in self._watchers if other.is_open and other is not caller),
            caller,
        ]

    def _wake_watchers(self) -> None:
        watchers, self._watchers = self._watchers, []
        for caller in watchers:
            caller.send({"event": "changed"})

    def _stop(self, caller: Caller, request: m.Stop) -> None:
        caller.keep()
        self.awaiting_stop.append(caller)
        self._core.stop()
