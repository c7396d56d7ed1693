"""What a payload asked for."""

from __future__ import annotations

import attrs

from pilotcg.decide.kinds import kind_of
from pilotcg.decide.snapshot import Ask
from pilotcg.wire.documents import PayloadClass


@attrs.frozen(kw_only=True)
class Demand:
    """`resize` and `set` change the request, the priority, the weight and the user's limit."""

    name: str
    request: int
    cpus: float = 1.0
    priority: int = 0
    weight: int = 100
    relative_weight: float = 1.0  # over the weight that it started with
    users_limit: int | None = None  # written to a user-writable memory.max; 0 stands for `max`
    headroom: float | None = None  # in place of the policy's
    is_soft: bool = False  # the request is an estimate, and sets no limit
    expected_use: int = 0  # it is not admitted until this much fits beside what the pool uses
    warn_signal: int | None = None
    has_hook: bool = False
    needs_guarantee: bool = False  # it says so, or it was evicted before
    is_extra: bool = False
    kind_name: str | None = None
    job_request: int | None = None  # a batch system rounds requests up, and reuses larger claims
    job_id: str | None = None
    claim: str | None = None
    owner: str | None = None
    slot_name: str | None = None
    is_claimed: bool = False  # a startd has given it a slot, and that claim is its booking
    checkpoint_status: int | None = None  # the exit code, or minus the signal, that means "restart me"

    @property
    def ask(self) -> Ask:
        kind = kind_of(
            self.owner, min(self.request, self.job_request or self.request), self.cpus, self.kind_name
        )
        # Outside a batch system, only its name and its request tell that a payload is back.
        name = self.job_id or f"{self.name} {self.request}"
        return Ask(
            self.request, self.cpus, kind, self.priority, self.needs_guarantee, self.expected_use, name
        )

    @property
    def payload_class(self) -> PayloadClass:
        return "extra" if self.is_extra else "guaranteed"

    def with_weight(self, weight: int) -> Demand:
        relative = round(self.relative_weight * weight / self.weight, 9)
        return attrs.evolve(self, weight=weight, relative_weight=relative)

    @property
    def wants_warning(self) -> bool:
        return self.warn_signal is not None or self.has_hook
