"""Two ways to measure and enforce, behind the interface in `base`: through cgroups, or by sampling processes."""

from __future__ import annotations

from pilotcg.backends.base import Backend
from pilotcg.policy.keys import Policy
from pilotcg.serving.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.plan import Plan


def for_plan(loop: Loop, plan: Plan, policy: Policy) -> Backend:
    """Only the one in use is imported, to keep the manager small."""
    if plan["mode"] == "polling":
        from pilotcg.backends.polling.pool import PollingBackend

        return PollingBackend(loop, observe=policy.observe)
    from pilotcg.backends.kernel.pool import KernelBackend

    return KernelBackend(loop, plan, policy)
