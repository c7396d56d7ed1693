"""The manager's requests, and who may make them. Callers are known by uid and cgroup, never by their word."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

import attrs

from pilotcg.backends import base
from pilotcg.errors import Denied, Invalid, PilotcgError
from pilotcg.linux import proc
from pilotcg.manager import status
from pilotcg.manager.admission import Admission
from pilotcg.manager.endings import Endings
from pilotcg.manager.monitor import Monitor
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.manager.ranking import Ranking
from pilotcg.manager.warner import Warner
from pilotcg.policy.shares import WEIGHT_RANGE
from pilotcg.protocol import MAX_NAME_LENGTH, PRIORITY_RANGE, Message
from pilotcg.serving.fields import Fields
from pilotcg.serving.server import Client, Handler, Peer, Quota
from pilotcg.units import LONGEST_DURATION, parse_integer

PILOT_QUOTA = Quota(base.PILOT, connections=4096, requests_per_second=2000)
# For each payload with all that it nests, and for all the callers outside the slot together.
OTHERS_QUOTA = Quota(base.OUTSIDE, connections=64, requests_per_second=200)


@attrs.define
class Api:
    pilot: Pilot
    admission: Admission
    endings: Endings
    monitor: Monitor
    ranking: Ranking
    warner: Warner
    stop_pilot: Callable[[Client], None]
    _watchers: list[Client] = attrs.field(factory=list)

    def handlers(self) -> dict[str, Handler]:
        self.pilot.on_change.append(self._wake_watchers)
        names = ("launch", "attach", "aide", "finish", "hold", "own", "status", "watch", "set", "stop")
        return {name: getattr(self, f"_{name}") for name in names}

    def admit(self, peer: Peer) -> Quota:
        if peer.uid not in (self.pilot.plan.uid, 0):
            raise Denied(f"this manager serves uid {self.pilot.plan.uid}, not uid {peer.uid}")
        place = self._place_of(peer)
        if place == base.PILOT:
            return PILOT_QUOTA
        payload = self.pilot.payloads.get(place)
        while payload and payload.parent:
            payload = payload.parent
        return attrs.evolve(OTHERS_QUOTA, group=payload.id) if payload else OTHERS_QUOTA

    def _place_of(self, peer: Peer) -> str:
        place = self.pilot.backend.whereabouts(peer.process.pid)
        if not peer.process.is_alive():
            raise Denied("the caller has gone")
        if place == base.OTHER_POOL:
            raise Denied("the caller is a payload of another pilot. Use that pilot's state directory")
        is_operator = self.pilot.plan.mode != "admin" or peer.uid == 0
        return base.PILOT if place == base.OUTSIDE and is_operator else place

    def _enclosing_payload(self, client: Client) -> Payload | None:
        """The payload that the caller is in, or None for the pilot itself."""
        place = self._place_of(client.peer)
        if place != base.PILOT and place not in self.pilot.payloads:
            raise Denied("the caller is not part of this pilot. Call from inside the pilot's job")
        return self.pilot.payloads.get(place)

    def _require_pilot(self, client: Client, action: str) -> None:
        if self._enclosing_payload(client):
            raise Denied(f"a payload may not {action}. Do it from the pilot")

    def _child_of(self, client: Client, pid: int) -> proc.Process:
        """The only processes that are ever moved: the caller's own, from where the caller is."""
        caller, whereabouts = client.peer, self.pilot.backend.whereabouts
        stat = proc.stat(pid)
        if stat and stat.parent == caller.process.pid and proc.uids(pid) == {caller.uid}:
            child = proc.Process(pid, stat.start)
            inside = self.pilot.plan.mode != "admin" or whereabouts(pid) not in (
                base.OUTSIDE,
                base.OTHER_POOL,
            )
            if inside and child.is_alive() and caller.process.is_alive():
                return child
        raise Denied(f"process {pid} is not the caller's child, or is outside the slot or its pid namespace")

    def _supervised_by(self, client: Client, fields: Fields) -> Payload | None:
        payload = self.pilot.payloads.get(fields.text("id"))
        if payload and payload.supervisor.identity != client.peer.process.identity:
            raise Denied("that payload has another supervisor")
        return payload

    def _launch(self, client: Client, fields: Fields) -> None:
        parent = self._enclosing_payload(client)
        if parent is None and fields.has("join"):
            parent = self._payload_to_join(fields.pid("join"))
        child = self._child_of(client, fields.pid("pid"))
        payload = Payload(
            id=f"{child.pid}-{child.start}",
            name=fields.text("name", MAX_NAME_LENGTH),
            request=fields.integer("memory"),
            cpus=fields.number("cpus", 0.01, 100_000),
            priority=fields.integer("priority", *PRIORITY_RANGE),
            supervisor_identity=client.peer.process.identity,
            main_identity=child.identity,
            warn_signal=fields.integer("warn_signal", 1, signal.NSIG - 1)
            if fields.has("warn_signal")
            else None,
            wants_hook=fields.flag("hook"),
            job_id=fields.label("job_id"),
            slot_name=fields.label("slot"),
            parent_id=parent.id if parent else None,
        )
        if self.pilot.backend.is_kernel and self.pilot.backend.whereabouts(child.pid) not in (
            payload.id,
            self.pilot.backend.whereabouts(client.peer.process.pid),
        ):
            raise Denied(f"process {child.pid} already belongs to a payload")
        waited = fields.number("waited", 0, 2 * LONGEST_DURATION)
        wait = fields.number("wait", 0, LONGEST_DURATION)
        self.admission.request(payload, client, time.monotonic() - waited, wait)

    def _payload_to_join(self, pid: int) -> Payload | None:
        supervised = (p for p in self.pilot.top_level() if p.supervisor.pid == pid and not p.is_ending)
        return next(supervised, None)

    def _attach(self, client: Client, fields: Fields) -> None:
        if payload := self._supervised_by(client, fields):
            self.admission.attach(payload, client)
        else:
            client.keep()

    def _aide(self, client: Client, fields: Fields) -> Message:
        """With `pid`, confine a hook or a salvage. Without, it has ended."""
        payload = self._supervised_by(client, fields)
        if payload and not fields.has("pid"):
            self.warner.dismiss_aide(payload)
        elif payload and (payload.is_frozen or payload.ended is not None):
            self.warner.confine_aide(payload, self._child_of(client, fields.pid("pid")))
        else:
            raise Denied("the time for it has passed")
        return {}

    def _finish(self, client: Client, fields: Fields) -> Message | None:
        payload = self._supervised_by(client, fields)
        if payload is None:
            return {"report": self.endings.reports.get(fields.text("id"))}
        self.admission.attach(payload, client)
        if reason := fields.optional_text("never_ran", 1024):
            self.endings.record_refusal(payload, reason)
        exit_code = fields.integer("exit_code", 0, 255) if fields.has("exit_code") else None
        fatal_signal = fields.integer("signal", 1, signal.NSIG - 1) if exit_code is None else None
        payload.reaped_cpu = fields.number("cpu_seconds", 0, 1e12)
        salvaged = fields.texts("salvaged") if fields.has("salvaged") else None
        self.endings.finish(payload, exit_code, fatal_signal, client, salvaged)
        return None

    def _hold(self, client: Client, fields: Fields) -> Message:
        """Ask the startd, through its cron job, to hold a job for as long as this connection lasts."""
        self._require_pilot(client, "have a job held")
        hold = {
            "job_id": fields.label("job_id"),
            "slot": fields.label("slot"),
            "reason": fields.text("reason", 1024),
        }

        def release() -> None:
            self.pilot.holds = [other for other in self.pilot.holds if other is not hold]
            self.pilot.changed()

        if client.on_close:
            client.on_close()
        self.pilot.holds.append(hold)
        client.keep(release)
        self.pilot.changed()
        return {}

    def _own(self, client: Client, fields: Fields) -> Message:
        """The calling payload's limit and use."""
        payload = self._enclosing_payload(client)
        if payload is None:
            raise PilotcgError("the caller is not inside a payload. Start it with `pilotcg run`")
        self.monitor.look(payload)
        return {
            "used": payload.usage.used,
            "limit": self.pilot.limit_of(payload),
            "evicting": payload.is_doomed,
        }

    def _status(self, client: Client, fields: Fields) -> Message:
        if fields.flag("fresh"):
            for payload in self.pilot.loop.with_pulse(self.pilot.payloads.values()):
                payload.measure()
                self.monitor.read_users_changes(payload)
        return {"status": status.describe(self.pilot, with_pressure=fields.flag("fresh"))}

    def _watch(self, client: Client, fields: Fields) -> None:
        """One `changed` event, at the next change."""
        self._require_pilot(client, "watch the pilot")
        client.keep()
        self._watchers = [
            *(other for other in self._watchers if other.is_open and other is not client),
            client,
        ]

    def _wake_watchers(self) -> None:
        watchers, self._watchers = self._watchers, []
        for client in watchers:
            client.send({"event": "changed"})

    def _set(self, client: Client, fields: Fields) -> Message:
        caller = self._enclosing_payload(client)
        payload = self._named(fields.text("name"))
        if caller and payload not in caller.family():
            raise Denied("a payload may not change another payload. Do it from the pilot")
        file, value, policy = fields.text("file", 64), fields.text("value"), self.pilot.policy
        if not file.replace(".", "").replace("_", "").isalnum() or "." not in file.strip("."):
            raise Invalid(f"{file!r} is not the name of a cgroup file. Give one such as cpu.weight")
        if not policy.user_may_write(file):
            allowed = ", ".join(policy.user_writable) or "nothing"
            raise Denied(f"{file} is not in the policy's user_writable, which allows {allowed}")
        try:
            weight = parse_integer(value, *WEIGHT_RANGE) if file == "cpu.weight" else payload.weight
            payload.enclosure.write(file, value)
        except Invalid as error:
            raise Invalid(f"{file}: {error}") from None
        except FileNotFoundError:
            raise PilotcgError(
                f"the payload has no {file}: its controller is not enabled for the slot"
            ) from None
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not text")
            raise Invalid(f"the kernel refused {value!r} for {file} ({cause}). Check its format") from None
        payload.weight = weight
        self.monitor.read_users_changes(payload)
        self.pilot.announce(f"{file} set to {value}", payload)
        self.ranking.update()
        return {}

    def _named(self, name: str) -> Payload:
        found = [payload for payload in self.pilot.payloads.values() if name in (payload.name, payload.id)]
        if not found:
            raise PilotcgError(f"no running payload is named {name!r}. `pilotcg status` lists them")
        if len(found) > 1:
            ids = ", ".join(payload.id for payload in found[:8])
            raise PilotcgError(f"{len(found)} payloads are named {name!r}. Use an id instead: {ids}")
        return found[0]

    def _stop(self, client: Client, fields: Fields) -> None:
        self._require_pilot(client, "stop the manager")
        client.keep()
        self.stop_pilot(client)
