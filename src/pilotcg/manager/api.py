"""The table of requests: who may make each. One that passes becomes an event for the core."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pilotcg.manager.access import Access
from pilotcg.manager.core import events as e
from pilotcg.serving.server import Caller, Route, anyone
from pilotcg.wire import messages as m

_LASTING = ("launch", "attach", "finish", "hold", "watch", "stop")  # their callers may then stay silent
_FROM_PAYLOADS = ("launch", "own", "set")  # their handlers must know which payload the caller is in


def routes(access: Access, submit: Callable[[e.Event], None]) -> list[Route[Any]]:
    def handle(caller: Caller, request: Any) -> None:
        if request["op"] in _LASTING:
            caller.keep()
        inside = access.enclosing_payload(caller.peer) if request["op"] in _FROM_PAYLOADS else None
        names_child = request["op"] in ("launch", "aide") and request["pid"]
        submit(
            e.Asked(
                caller, request, inside, access.child_of(caller.peer, request["pid"]) if names_child else None
            )
        )

    rules: dict[type, Callable[[Any, Any], object]] = {
        m.Launch: access.parent_of_the_process,
        m.Attach: access.its_supervisor,
        m.Wake: access.its_supervisor,
        m.SideTask: access.its_supervisor,
        m.Finish: access.its_supervisor,
        m.AskOwn: anyone,
        m.AskStatus: anyone,
        m.SetFile: anyone,  # a payload may change only itself, which the core sees to
        m.SetPriority: access.pilot_only("change a priority"),
        m.Resize: access.pilot_only("resize a payload"),
        m.HoldJob: access.pilot_only("have a job held"),
        m.Watch: access.pilot_only("watch the pilot"),
        m.Stop: access.pilot_only("stop the manager"),
    }
    return [Route(shape, rule, handle) for shape, rule in rules.items()]
