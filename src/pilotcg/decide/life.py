"""A payload's life, as named states and the moves between them. Times are on the manager's `Clock`."""

from __future__ import annotations

import enum
from typing import Any

import attrs

from pilotcg.wire.documents import Cause


class State(enum.Enum):
    RUNNING = "running"  # if it asked for a warning, its brake waits at the threshold
    WARNED = "warned"  # near its limit, and having its grace
    RELEASED = "released"  # its grace is over; it has no brake until it is well below the threshold
    DOOMED = "doomed"  # chosen for eviction, and having its grace
    PAUSED = "paused"  # frozen and moved to swap, instead of evicted
    KILLED = "killed"  # the manager has sent SIGKILL
    ENDED = "ended"  # its main process has gone, and its report is being made


_ALWAYS = {State.DOOMED, State.PAUSED, State.KILLED, State.ENDED}
MOVES = {
    State.RUNNING: {State.WARNED, *_ALWAYS},
    State.WARNED: {State.RUNNING, State.RELEASED, *_ALWAYS},
    State.RELEASED: {State.RUNNING, *_ALWAYS},
    State.DOOMED: {State.RELEASED, State.KILLED, State.ENDED},
    State.PAUSED: {State.RUNNING, State.DOOMED, State.KILLED, State.ENDED},
    State.KILLED: {State.ENDED},
    State.ENDED: set(),
}


@attrs.frozen
class Life:
    started: float
    state: State = attrs.field(default=State.RUNNING, converter=State)
    intent: Cause | None = None  # why the manager doomed or killed it
    use_when_doomed: int = 0
    warnings: int = 0
    warned_at: float | None = None
    warned_of: Cause | None = None
    warn_at: float | None = None  # above the policy's, for a payload that asked to be warned again up there
    hook_until: float | None = None  # it is frozen for its hook until then, at the latest
    pauses: int = 0
    paused_at: float | None = None  # it stays set if the pause ends in an eviction
    swapping_since: float | None = None  # its move to swap starts again under each new manager
    size_when_paused: int = 0
    is_awake: bool = False  # paused, but thawed to handle a signal
    awake_until: float | None = None  # None: it was told to end, and stays awake for that
    earlier_pauses_seconds: float = 0.0
    killed_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None

    @property
    def is_ending(self) -> bool:
        return self.state in (State.KILLED, State.ENDED)

    @property
    def ending_since(self) -> float:
        return self.killed_at or self.ended_at or 0.0

    def paused_seconds(self, now: float) -> float:
        present_pause = 0 if self.paused_at is None else (self.ended_at or now) - self.paused_at
        return self.earlier_pauses_seconds + present_pause

    def running_seconds(self, now: float) -> float:
        return (self.ended_at or now) - self.started - self.paused_seconds(now)

    def has_had(self, grace: float, now: float) -> bool:
        return self.warned_at is None or now >= self.warned_at + grace

    def moved(self, state: State, **changes: Any) -> Life:
        assert state in MOVES[self.state], f"a payload cannot go from {self.state} to {state}"
        return attrs.evolve(self, state=state, **changes)

    def told(self, cause: Cause, now: float, hook_seconds: float | None) -> Life:
        """The same life, after a warning has been sent."""
        until = None if hook_seconds is None else now + hook_seconds
        return attrs.evolve(
            self, warnings=self.warnings + 1, warned_at=now, warned_of=cause, hook_until=until
        )

    def thawed(self) -> Life:
        return attrs.evolve(self, hook_until=None)

    def taken_over(self, now: float) -> Life:
        return attrs.evolve(self, hook_until=None, swapping_since=now if self.state is State.PAUSED else None)

    def delayed(self, seconds: float) -> Life:
        """The same life, with each deadline that much later."""
        starts = ("warned_at", "hook_until", "swapping_since", "awake_until", "paused_at")
        return attrs.evolve(self, **{name: at + seconds for name in starts if (at := getattr(self, name))})

    def doomed(self, cause: Cause, used: int) -> Life:
        return self.moved(State.DOOMED, intent=cause, use_when_doomed=used)

    def spared(self) -> Life:
        return self.moved(State.RELEASED, intent=None)

    def paused(self, size: int, now: float) -> Life:
        life = self.moved(State.PAUSED, hook_until=None, is_awake=False, pauses=self.pauses + 1)
        return attrs.evolve(life, paused_at=now, swapping_since=now, size_when_paused=size)

    def woken(self, until: float | None = None) -> Life:
        stays_awake = self.is_awake and self.awake_until is None
        return attrs.evolve(self, is_awake=True, awake_until=None if stays_awake else until)

    def asleep_again(self, size: int, now: float) -> Life:
        return attrs.evolve(self, is_awake=False, awake_until=None, swapping_since=now, size_when_paused=size)

    def resumed(self, now: float) -> Life:
        return self.moved(State.RUNNING, paused_at=None, earlier_pauses_seconds=self.paused_seconds(now))

    def killed(self, cause: Cause, now: float) -> Life:
        return self.moved(State.KILLED, intent=cause, killed_at=now, hook_until=None)

    def ended(self, now: float, exit_code: int | None, signal: int | None) -> Life:
        return self.moved(State.ENDED, ended_at=now, exit_code=exit_code, signal=signal, hook_until=None)
