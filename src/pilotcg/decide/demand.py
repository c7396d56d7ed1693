"""What a payload asked for."""

from __future__ import annotations

import attrs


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
    is_returning: bool = False  # it was evicted before
    job_request: int | None = None  # a batch system rounds requests up, and reuses larger claims
    job_id: str | None = None
    claim: str | None = None
    owner: str | None = None
    slot_name: str | None = None
    is_claimed: bool = False  # a startd has given it a slot, and that claim is its booking
    checkpoint_status: int | None = None  # the exit code, or minus the signal, that means "restart me"

    def with_weight(self, weight: int) -> Demand:
        relative = round(self.relative_weight * weight / self.weight, 9)
        return attrs.evolve(self, weight=weight, relative_weight=relative)

    @property
    def wants_warning(self) -> bool:
        return self.warn_signal is not None or self.has_hook


def label(text: str | None) -> str | None:
    """A job's or a slot's name in the batch system. One that could not be quoted back is dropped."""
    is_plain = text and text.isascii() and text.isprintable() and not set(text) & set(' ,"\\')
    return text if is_plain and len(text or "") <= 200 else None
