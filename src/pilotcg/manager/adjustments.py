"""Changes to a running payload: its request, its priority, and the cgroup files in user_writable."""

from __future__ import annotations

import attrs

from pilotcg.base.units import format_size, parse_integer
from pilotcg.decide import budget, limits
from pilotcg.decide.shares import WEIGHT_RANGE
from pilotcg.errors import Denied, Invalid, NoRoom, NotFound, PilotcgError
from pilotcg.manager.booking import Booking
from pilotcg.manager.context import Context
from pilotcg.manager.inspector import Inspector
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.manager.warner import Warner


class Adjustments:
    def __init__(
        self, context: Context, payloads: Payloads, inspector: Inspector, warner: Warner, booking: Booking
    ) -> None:
        self._booking = booking
        self._context, self._payloads, self._inspector, self._warner = context, payloads, inspector, warner

    def named(self, name: str) -> Payload:
        found = [p for p in self._payloads.values() if name in (p.demand.name, p.id) and not p.life.is_ending]
        if not found:
            raise NotFound(f"no running payload is named {name!r}. `pilotcg status` lists them")
        if len(found) > 1:
            ids = ", ".join(payload.id for payload in found[:8])
            raise PilotcgError(f"{len(found)} payloads are named {name!r}. Use an id instead: {ids}")
        return found[0]

    def resize(self, payload: Payload, request: int) -> None:
        payloads, policy = self._payloads, self._context.policy
        self._inspector.check_files(payload)
        more = request - payload.demand.request
        if more > 0 and not policy.observe:
            if reason := budget.why_never(policy, payloads.budget, request):
                raise (Invalid if request > (policy.memory_max or request) else NoRoom)(reason)
            if not payload.parent and (
                reason := budget.why_not_bookable(self._booking.budget(), payloads.booked, more)
            ):
                raise NoRoom(f"{reason}. Try again when a payload has ended")
        demand = attrs.evolve(payload.demand, request=request, users_limit=None)
        limit = limits.own_limit(policy, demand) or request
        if not policy.observe and (more < 0 or limit < (payload.limits.own or limit)):
            payloads.measure(payload, exact=True)
            used = payload.size
            if used >= min(limit, request) or not payload.enclosure.fits_in(limit):
                raise NoRoom(
                    f"{demand.name} is using {format_size(used)}, which does not fit in {format_size(request)}. "
                    "Ask for more, or try again when it has freed some"
                )
        event = f"resized from {format_size(payload.demand.request)} to {format_size(request)}"
        payloads.update(payload, demand=demand, event=event)
        self._context.audit("set", payload=demand.name, key="memory", value=request)
        payloads.measure(payload)
        self._warner.review(payload)

    def set_priority(self, payload: Payload, priority: int) -> None:
        demand = attrs.evolve(payload.demand, priority=priority)
        self._payloads.update(payload, demand=demand, event=f"priority set to {priority}")
        self._context.audit("set", payload=demand.name, key="priority", value=priority)

    def set_file(self, payload: Payload, file: str, value: str) -> None:
        policy = self._context.policy
        if not file.replace(".", "").replace("_", "").isalnum() or "." not in file.strip("."):
            raise Invalid(
                f"{file!r} is not the name of a cgroup file. Give one such as cpu.weight, or priority"
            )
        if not policy.user_may_write(file):
            allowed = ", ".join(policy.user_writable) or "nothing"
            raise Denied(f"{file} is not in the policy's user_writable, which allows {allowed}")
        try:
            weight = parse_integer(value, *WEIGHT_RANGE) if file == "cpu.weight" else payload.demand.weight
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
        self._payloads.update(
            payload, demand=attrs.evolve(payload.demand, weight=weight), event=f"{file} set to {value}"
        )
        self._inspector.check_files(payload)
        self._context.audit("set", payload=payload.demand.name, key=file, value=value)
