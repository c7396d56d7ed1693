"""Two ways to measure and enforce, behind the interface in `base`: through cgroups, or by sampling processes."""

from __future__ import annotations

from collections.abc import Callable

from pilotcg.backends.base import Backend, Wakeup
from pilotcg.serving.loop import Loop
from pilotcg.wire.documents import Plan


def for_plan(loop: Loop, plan: Plan, wakeup: Callable[[Wakeup], None]) -> Backend:
    """Only the one in use is imported, to keep the manager small."""
    if plan["mode"] == "polling":
        from pilotcg.backends.polling.pool import PollingBackend

        return PollingBackend(loop, plan, wakeup)
    from pilotcg.backends.kernel.pool import KernelBackend

    return KernelBackend(loop, plan, wakeup)
