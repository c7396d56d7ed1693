"""All that goes into the core, and all that comes out of it."""

from __future__ import annotations

from typing import Any, NamedTuple, Union

from pilotcg.backends.base import GroupReader, Wakeup
from pilotcg.decide.budget import Budget
from pilotcg.decide.limits import Limits
from pilotcg.linux.proc import Process
from pilotcg.manager.core.payload import Payload
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire import protocol
from pilotcg.wire.documents import Entry, Status


class Asked(NamedTuple):
    """A request that has passed its access rule."""

    caller: Caller
    request: Any
    inside: Payload | None = None  # the payload that the caller runs in
    child: Process | None = None  # the process that the request names


class HungUp(NamedTuple):
    caller: Caller


class Done(NamedTuple):
    """How an effect turned out, for the few whose result matters."""

    effect: Any
    result: Any = None


Event = Union[Asked, HungUp, Done, Wakeup]


class Save(NamedTuple):
    """Write a record to the ledger, or erase it."""

    key: str
    record: dict[str, Any] | None


class Remind(NamedTuple):
    """Send the wake-up back after `seconds`, unless it is already due sooner."""

    wakeup: Wakeup
    seconds: float


class Answer(NamedTuple):
    caller: Caller
    reply: m.Reply


class Tell(NamedTuple):
    caller: Caller
    message: m.Event | protocol.Failure


class Confine(NamedTuple):
    """Put a payload, or its hook, under its limits. The result is an error or None."""

    payload: Payload
    group: GroupReader
    limits: Limits
    caller: Caller


class Apply(NamedTuple):
    group: GroupReader
    limits: Limits


class WriteFile(NamedTuple):
    """Write one cgroup file for a caller. The result is an error or None."""

    payload: Payload
    file: str
    value: str
    caller: Caller


class Squeeze(NamedTuple):
    """Make room for a lower limit, which takes a while. The result says whether the payload fits in it."""

    payload: Payload
    limit: int
    asked: Asked


class Repair(NamedTuple):
    """Undo tampering. The result names the files that were put back."""

    payload: Payload


class Kill(NamedTuple):
    group: GroupReader
    nested: bool = True  # also the payloads that run inside it
    spares_janitors: bool = False


class KillOne(NamedTuple):
    group: GroupReader
    pid: int


class Remove(NamedTuple):
    """Remove a group. The result is False while processes are left in it."""

    group: GroupReader
    payload: Payload | None = None  # None for a hook's, and for a second try


class SetPool(NamedTuple):
    budget: Budget
    brake: int


class RestrainPilot(NamedTuple):
    has_payloads: bool


class Sweep(NamedTuple):
    """End whatever is in the pool and belongs to none of these payloads."""

    ids: set[str]


class Rank(NamedTuple):
    """Bring the kernel's OOM scores in line with the eviction order. A newcomer gets its score at once."""

    newcomer: Payload | None = None


class Log(NamedTuple):
    text: str


class Audit(NamedTuple):
    """A line for the system's log, if the manager is root's."""

    event: str
    fields: dict[str, object]


class Store(NamedTuple):
    """Tend the state directory, and journal these. The result is how many were written, and what went wrong."""

    entries: list[Entry]


class Leave(NamedTuple):
    """Give the slot back, answer those who asked for the stop, and exit."""

    status: Status
    unwritten: list[Entry]
    callers: list[Caller]
    is_dormant: bool = False  # the next `run` may start another manager for the same pilot


_OnPayloads = Union[Confine, Apply, WriteFile, Squeeze, Repair, Kill, KillOne, Remove, Rank]
_OnThePool = Union[SetPool, RestrainPilot, Sweep]
Effect = Union[Save, Remind, Answer, Tell, Log, Audit, Store, Leave, _OnThePool, _OnPayloads]
