"""The table of requests, and who may make each. Callers are known by uid and cgroup, never by their word."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from pilotcg.backends.base import InPayload, Place
from pilotcg.errors import Denied
from pilotcg.linux import proc
from pilotcg.manager.core.events import Asked
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.serving.server import Caller, Peer, Quota, Route, anyone
from pilotcg.wire import messages as m

PILOT_QUOTA = Quota("pilot", connections=4096, requests_per_second=2000)
# For each payload with all that it nests, and for all the callers outside the slot together.
OTHERS_QUOTA = Quota("outside", connections=64, requests_per_second=200)
_LASTING = ("launch", "attach", "finish", "hold", "watch", "stop")  # their callers may then stay silent
_FROM_PAYLOADS = ("launch", "own", "set")  # their handlers must know which payload the caller is in


class Access:
    def __init__(self, state: ManagerState) -> None:
        self._payloads, self._backend = state.payloads, state.backend
        self._uid, self._is_roots = state.plan["uid"], state.plan["mode"] == "admin"
        self._is_observing = state.policy.observe

    def routes(self, submit: Callable[[Asked], None]) -> list[Route[Any]]:
        """A request that passes its rule becomes an event for the core."""

        def handle(caller: Caller, request: Any) -> None:
            if request["op"] in _LASTING:
                caller.keep()
            inside = self.enclosing_payload(caller.peer) if request["op"] in _FROM_PAYLOADS else None
            pid = request["op"] in ("launch", "side_task") and request["pid"]
            submit(Asked(caller, request, inside, self.child_of(caller.peer, pid) if pid else None))

        rules: dict[type, Callable[[Any, Any], object]] = {
            m.Launch: self.parent_of_the_process,
            **dict.fromkeys((m.Attach, m.Wake, m.SideTask, m.Finish), self.its_supervisor),
            m.AskOwn: anyone,
            m.AskStatus: anyone,
            m.SetFile: anyone,  # a payload may change only itself, which the core sees to
            m.SetPriority: self.pilot_only("change a priority"),
            m.Resize: self.pilot_only("resize a payload"),
            m.HoldJob: self.pilot_only("have a job held"),
            m.Watch: self.pilot_only("watch the pilot"),
            m.Stop: self.pilot_only("stop the manager"),
        }
        return [Route(shape, rule, handle) for shape, rule in rules.items()]

    def admit(self, peer: Peer) -> Quota:
        if peer.uid not in (self._uid, 0):
            raise Denied(f"this manager serves uid {self._uid}, not uid {peer.uid}")
        place = self._place_of(peer)
        if place == "pilot":
            return PILOT_QUOTA
        payload = self._payloads.get(place.id) if isinstance(place, InPayload) else None
        return attrs.evolve(OTHERS_QUOTA, group=payload.lineage()[-1].id) if payload else OTHERS_QUOTA

    def admit_pilot(self, peer: Peer) -> Quota:
        if (quota := self.admit(peer)) != PILOT_QUOTA:
            raise Denied("a payload reaches the manager only through its state directory")
        return quota

    def admit_payload(self, peer: Peer) -> Quota:
        if (quota := self.admit(peer)) in (PILOT_QUOTA, OTHERS_QUOTA):
            raise Denied("the caller is no payload of this pilot")
        return quota

    def _place_of(self, peer: Peer) -> Place:
        place = self._backend.whereabouts(peer.process.pid)
        if not peer.process.is_alive():
            raise Denied("the caller has gone")
        if place == "other pool":
            raise Denied("the caller is a payload of another pilot. Use that pilot's state directory")
        is_operator = not self._is_roots or peer.uid == 0
        return "pilot" if place == "outside" and is_operator else place

    def enclosing_payload(self, peer: Peer) -> Payload | None:
        """The payload that the caller is in, or None for the pilot itself."""
        place = self._place_of(peer)
        if isinstance(place, InPayload) and place.id in self._payloads:
            return self._payloads[place.id]
        if place != "pilot":
            raise Denied("the caller is not part of this pilot. Call from inside the pilot's job")
        return None

    def child_of(self, peer: Peer, pid: int) -> proc.Process:
        """The only processes that are ever moved: the caller's own children, from where the caller is."""
        stat = proc.stat(pid)
        is_itself = pid == peer.process.pid and self._is_observing
        if stat and (stat.parent == peer.process.pid or is_itself) and proc.uids(pid) == {peer.uid}:
            child = proc.Process(pid, stat.start)
            inside = not self._is_roots or self._backend.whereabouts(pid) not in ("outside", "other pool")
            if inside and child.is_alive() and peer.process.is_alive():
                return child
        raise Denied(f"process {pid} is not the caller's child, or is outside the slot or its pid namespace")

    # The rules that the table of requests names. Each raises Denied.

    def parent_of_the_process(self, peer: Peer, request: m.Launch) -> None:
        self.enclosing_payload(peer)
        child = self.child_of(peer, request["pid"])
        is_asking_again = self._backend.whereabouts(child.pid) == InPayload(f"{child.pid}-{child.start}")
        if not (is_asking_again or self._backend.is_free_to_move(child.pid, peer.process.pid)):
            raise Denied(f"process {child.pid} already belongs to a payload")

    def its_supervisor(self, peer: Peer, request: m.Attach | m.Wake | m.SideTask | m.Finish) -> None:
        payload = self._payloads.get(request["id"])
        if payload and payload.origin.is_in_place:
            self.pilot_only("report another's end")(peer, request)
        elif payload and payload.origin.supervisor != peer.process:
            raise Denied("that payload has another supervisor")

    def pilot_only(self, action: str) -> Callable[[Peer, object], None]:
        def rule(peer: Peer, request: object) -> None:
            if self.enclosing_payload(peer):
                raise Denied(f"a payload may not {action}. Do it from the pilot")

        return rule
