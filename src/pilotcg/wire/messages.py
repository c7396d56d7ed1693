"""Every request, reply and event on the manager's and the site service's sockets.

Servers check each request against its type here. A field that is added must be optional, so that
programs of an earlier release are still understood; any other change needs a new `protocol.VERSION`.
"""

from typing import Annotated, Literal, Optional, TypedDict, Union, final

from pilotcg.base.units import LARGEST_SIZE, LONGEST_DURATION
from pilotcg.wire.documents import (
    Entry,
    JobHooks,
    Mode,
    OnFailure,
    OnMemoryLimit,
    Report,
    Settings,
    Signalled,
    Status,
)
from pilotcg.wire.protocol import MAX_NAME_LENGTH, PRIORITY_RANGE
from pilotcg.wire.shapes import Within

Pid = Annotated[int, Within(1, 2**22)]
Size = Annotated[int, Within(1, LARGEST_SIZE)]
Cpus = Annotated[float, Within(0.01, 100_000)]
Priority = Annotated[int, Within(*PRIORITY_RANGE)]
Signal = Annotated[int, Within(1, 64)]
Word = Annotated[str, Within(1, 256)]
Sentence = Annotated[str, Within(1, 1024)]
Path = Annotated[str, Within(1, 4096)]


class _LaunchOptions(TypedDict, total=False):
    wait: Annotated[float, Within(0, LONGEST_DURATION)]
    waited: Annotated[float, Within(0, 2 * LONGEST_DURATION)]
    headroom: Optional[Annotated[float, Within(1, 100)]]
    warn_signal: Optional[Signal]
    hook: bool
    kind: Optional[str]
    needs_guarantee: bool
    job_request: Optional[Size]
    job_id: Optional[str]
    claim: Optional[str]
    owner: Optional[str]
    slot: Optional[str]
    is_claimed: bool  # a startd has given it a slot, and that claim is its booking
    checkpoint_status: Optional[Annotated[int, Within(-64, 255)]]  # an exit code, or minus a signal
    is_soft: bool  # the request is only an estimate, and sets no limit
    expected_use: Optional[Size]  # what it had reached when it was evicted; it waits until that fits
    has_other_children: bool  # the supervisor may adopt orphans that are not the payload's
    join: Optional[Pid]  # the supervisor of the job that this login belongs to


class Launch(_LaunchOptions):
    """Book room for the caller's child, and confine it. An observing manager also takes the caller itself."""

    op: Literal["launch"]
    pid: Pid
    name: Annotated[str, Within(1, MAX_NAME_LENGTH)]
    memory: Size
    cpus: Cpus
    priority: Priority


@final
class Admitted(TypedDict):
    id: str
    mode: Mode
    limit: Optional[int]
    caution: Optional[str]  # for the job's owner, before it starts
    cgroup: Optional[str]
    seal: bool
    linger: Optional[float]  # None: what outlives the main process is left alone
    linger_max: float
    job_hooks: JobHooks
    on_failure: OnFailure
    on_memory_limit: OnMemoryLimit


@final
class Refused(TypedDict):
    report: Report
    refusal: str  # the kind of error
    on_failure: OnFailure


class Attach(TypedDict):
    """Send this payload's events over this connection. There is no reply."""

    op: Literal["attach"]
    id: Word


class Wake(TypedDict):
    """The batch system has signalled the payload, so it must not stay frozen in a pause. There is no reply."""

    op: Literal["wake"]
    id: Word
    terminated: bool  # by SIGTERM, after which whoever sent it times the grace


class SideTask(TypedDict):
    """Confine a hook or a salvage. Without a pid, it has ended."""

    op: Literal["side_task"]
    id: Word
    pid: Optional[Pid]


class _FinishOptions(TypedDict, total=False):
    exit_code: Optional[Annotated[int, Within(0, 255)]]
    signal: Optional[Signal]
    signalled: list[Signalled]
    leftover_processes: Annotated[int, Within(0, 2**22)]
    terminated: bool
    never_ran: Optional[Sentence]
    salvaged: Optional[list[str]]  # null asks for a draft of the report, and keeps the payload


class Finish(_FinishOptions):
    op: Literal["finish"]
    id: Word
    cpu_seconds: Annotated[float, Within(0, 1e12)]


class Finished(TypedDict):
    report: Optional[Report]


class HoldJob(TypedDict):
    """Ask the startd to hold a job, for as long as this connection lasts."""

    op: Literal["hold"]
    job_id: Optional[str]
    slot: Optional[str]
    reason: Sentence
    subcode: int
    is_due: bool  # until then it is only suspended


class _OwnOptions(TypedDict, total=False):
    rearm: bool  # warn it again if it grows any further
    listens: bool  # the caller has a handler for the warning signal


class AskOwn(_OwnOptions):
    op: Literal["own"]


class Own(TypedDict):
    used: int
    limit: int
    evicting: bool
    warn_signal: Optional[int]


class _StatusOptions(TypedDict, total=False):
    fresh: bool  # measure every payload first


class AskStatus(_StatusOptions):
    op: Literal["status"]


class _AfterStop(TypedDict, total=False):
    unwritten: list[Entry]  # the journal entries that the disk did not take


class HasStatus(_AfterStop):
    status: Status


class _WatchOptions(TypedDict, total=False):
    is_startd_cron: bool
    has_fixed_slots: bool
    ends_at: float  # the time of day at which the startd shuts down, or 0
    retires_at: float  # likewise, from which it takes no more jobs


class Watch(_WatchOptions):
    """One `changed` event, at the next change. There is no reply."""

    op: Literal["watch"]


class SetFile(TypedDict):
    op: Literal["set"]
    name: Word
    file: Annotated[str, Within(1, 64)]
    value: Word


class SetPriority(TypedDict):
    op: Literal["prioritise"]
    name: Word
    priority: Priority


class Resize(TypedDict):
    op: Literal["resize"]
    name: Word
    memory: Size


class Stop(TypedDict):
    op: Literal["stop"]


class Done(TypedDict):
    """A reply that says no more than that."""


class _StartOptions(TypedDict, total=False):
    allocation: Optional[Size]
    lifetime: Optional[Annotated[float, Within(1, LONGEST_DURATION)]]
    pilot_pid: Optional[Pid]
    starter_pid: Optional[Pid]  # the shell that ran `start`, if no pilot is named
    private_request: Optional[Size]  # set when `run` starts a manager for its one payload
    pilots_job_ad: Optional[Path]
    kill_first: bool
    job_id: Optional[Word]  # for the usage record, where root cannot find it out


class Start(_StartOptions):
    """What a pilot asks for. In admin mode it goes to the site service."""

    op: Literal["start"]
    settings: Settings
    state_dir: Path  # the site service uses it only as a label
    cpus: Cpus


class Find(TypedDict):
    """Where is root's manager for this state directory?"""

    op: Literal["find"]
    tag: Path


class Found(TypedDict):
    home: str  # the directory with the manager's socket


class Probe(TypedDict):
    op: Literal["probe"]
    settings: Settings


class Probed(TypedDict):
    slot: str
    settings: Settings


class Release(TypedDict):
    """Lift the brakes in the caller's slot that a dead manager left on."""

    op: Literal["release"]


class Released(TypedDict):
    is_reviving: bool


class AskSite(TypedDict):
    op: Literal["site"]


class Refusal(TypedDict):
    time: float
    uid: int
    reason: str


class SiteState(TypedDict):
    """Since the service started."""

    starts: int
    refusals: int
    recent_refusals: list[Refusal]
    reload_error: Optional[str]
    obstacle: Optional[str]  # why it declines the pilots of this node's batch system


class PrivateOrders(TypedDict):
    """From a `run` that has no manager, to the helper that reads its policy file and starts one."""

    start: bool
    config: Optional[str]
    memory: Optional[int]
    pilot_pid: int


class PrivateAnswer(TypedDict, total=False):
    on_failure: OnFailure
    state_dir: str
    error: str


class Progress(TypedDict, total=False):
    """From a supervisor to the `pilotcg.pilot` that started it: `id` once it runs, and then the report."""

    id: str
    main: tuple[int, int]  # its pid and start time
    cgroup: Optional[str]
    report: Report
    refusal: Optional[str]


class WarningEvent(TypedDict):
    event: Literal["warning"]
    reason: Literal["limit", "eviction"]
    used: int
    limit: int
    hook_seconds: float
    pids: list[int]
    listeners: list[int]


class StallEvent(TypedDict):
    event: Literal["stall"]
    stalled: bool
    detail: str


class PlainEvent(TypedDict):
    event: Literal["changed", "give_up"]  # give_up: the payload cannot be killed


Event = Union[WarningEvent, StallEvent, PlainEvent]
PlainRequest = Union[SideTask, HoldJob, SetFile, SetPriority, Resize, Release]
_ForTheSite = Union[Start, Find, AskSite, Probe]
Request = Union[Launch, Attach, Wake, Finish, AskOwn, AskStatus, Watch, Stop, PlainRequest, _ForTheSite]
Reply = Union[Admitted, Refused, Finished, Own, HasStatus, Found, Probed, Released, SiteState, Done]
