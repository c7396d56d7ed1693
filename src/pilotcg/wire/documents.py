"""The JSON that users read: reports, the status and the journal. docs/reference.md explains each field.

`pilotcg run` imports this only for type checking, because `typing` would slow every launch.
"""

from typing import Literal, Optional, TypedDict, Union

Mode = Literal["admin", "delegated", "polling"]
Outcome = Literal[
    "exited", "signaled", "memory_limit", "evicted", "host_oom", "stalled", "refused", "unknown"
]
_ForMemory = Literal["own_limit", "nested_limit", "pool", "host_short", "host"]
PayloadClass = Literal["guaranteed", "extra"]
Cause = Literal[_ForMemory, "starved", "stall", "pilot_stopped", "supervisor_lost", "parent_ended"]
StallKind = Literal["d_state", "memory_thrash"]
ShownState = Literal["running", "warned", "stalled", "paused"]
OnFailure = Literal["refuse", "run_unmanaged"]
OnMemoryLimit = Literal["finish", "hold"]
JobHooks = Literal["contained", "anywhere", "never"]
# Policy values stay as the text that was written, so the site service checks a pilot's with the same code.
PlainValue = Union[str, list[str], dict[str, str], None]
Value = Union[PlainValue, list[dict[str, PlainValue]]]
Settings = dict[str, Value]


class ReportMemory(TypedDict):
    request: Optional[int]
    job_request: Optional[int]
    limit: Optional[int]
    peak: Optional[int]
    left_behind: Optional[int]


class ProcessUse(TypedDict):
    pid: int
    name: str
    used: int


class Signalled(TypedDict):
    pid: int
    name: str


_Classed = TypedDict("_Classed", {"class": PayloadClass})


class Report(_Classed):
    """How one payload ended."""

    schema: int
    id: Optional[str]
    name: str
    mode: Optional[Mode]
    outcome: Outcome
    cause: Optional[Cause]
    exit_code: Optional[int]
    signal: Optional[int]
    message: str
    memory: ReportMemory
    suggested_request: Optional[int]
    largest_processes: list[ProcessUse]
    cpu_seconds: Optional[float]
    wall_seconds: Optional[float]
    warnings: int
    grace_seconds: Optional[float]
    oom_kills: Optional[int]
    stalled: bool
    stall_kind: Optional[StallKind]
    tampered: list[str]
    survivors: list[int]
    salvaged: list[str]
    signalled: list[Signalled]
    leftover_processes: int
    pauses: int
    paused_seconds: float
    job_id: Optional[str]
    would_have: Optional[Outcome]
    kind: Optional[str]
    cpu_wait_seconds: Optional[float]
    checkpointed: bool
    terminated: bool


class PayloadMemory(TypedDict):
    request: int
    limit: Optional[int]
    used: int
    cache: int
    peak: Optional[int]


class StallStatus(TypedDict):
    kind: StallKind
    detail: str


class PayloadStatus(_Classed):
    id: str
    name: str
    cgroup: Optional[str]
    pid: int
    supervisor_pid: int
    parent: Optional[str]
    kind: Optional[str]
    state: ShownState
    stall: Optional[StallStatus]
    priority: int
    cpu_weight: int
    cpu_seconds: Optional[float]
    wall_seconds: float
    pressure: Optional[float]
    warnings: int
    memory: PayloadMemory
    trend: list[int]
    terminated: bool
    job_id: Optional[str]
    slot: Optional[str]
    ends_claim: bool


class Opening(_Classed):
    """What more may be booked in one class."""

    kind: Optional[str]  # None: any, or as an extra payload any that is not listed
    memory: int
    cpus: Optional[float]
    # How wide a payload must be to get it. With None, it must also fit as an extra one.
    least_cpus: Optional[float]


class PoolStatus(TypedDict):
    cgroup: Optional[str]
    allocation: int
    limit: int
    backstop: int
    reserve: int
    bookable: int
    booked: int
    unbooked: int
    used: int
    room: int
    admitting: bool
    waiting: int
    leftovers: int
    usable: bool
    overbook: float
    overbook_reason: str
    most_bookable: int
    cpus: float
    overbook_cpus: Optional[float]
    overbook_cpus_reason: Optional[str]
    booked_cpus: float
    slowdown: Optional[float]
    openings: list[Opening]
    lifetime: Optional[float]


class Ended(TypedDict):
    """Sums over the payloads that have ended."""

    cpu_seconds: float
    cpu_seconds_finished: float
    cpu_seconds_lost: float
    cpu_seconds_lost_at_limit: float
    timed_seconds: float  # the wall time of those whose wait for cores was measured
    cpu_wait_seconds: float
    outcomes: dict[str, int]


class Sums(Ended):
    """What a pilot is compared with others by."""

    started_at: float
    seconds: float  # that the next four are summed over
    idle_seconds: float
    booked_core_seconds: float
    booked_mib_seconds: float
    used_mib_seconds: float


class Totals(Sums):
    """Counts over the pilot's whole life."""

    managers: int
    warnings: int
    most_used: int
    most_booked: int


class Happening(TypedDict):
    time: float
    name: Optional[str]
    text: str


class Hold(TypedDict):
    """A job that the startd is asked to put on hold."""

    job_id: Optional[str]
    slot: Optional[str]
    reason: str
    subcode: int
    is_due: bool


class Factors(TypedDict):
    """As the policy gave them: a number, or auto."""

    observing: bool
    overbook: str
    overbook_cpus: str


class Status(TypedDict):
    """A pilot's pool and its running payloads."""

    schema: int
    version: str
    pilot_id: str
    mode: Mode
    observing: bool
    factors: Factors
    manager_pid: int
    watchdog_pid: int
    pool: PoolStatus
    payloads: list[PayloadStatus]
    next_victim: Optional[str]
    totals: Totals
    limitations: list[str]
    problems: list[str]
    events: list[Happening]
    barred_jobs: list[str]
    barred_claims: list[str]
    barred_requests: list[int]
    holds: list[Hold]
    policy: Settings


class EntryPool(TypedDict):
    id: str
    allocation: int
    limit: int
    overbook: float
    cpus: float
    admit_below: float
    factors: Factors
    lifetime: Optional[float]


class Entry(TypedDict):
    """One line of the journal."""

    schema: int
    ended_at: float
    priority: int
    cpus: float
    nested: bool
    owner: Optional[str]
    report: Report
    timeline: list[tuple[float, str]]
    profile: list[tuple[float, int]]
    pool: EntryPool


class PilotSummary(Factors, Sums):
    """The first line of a packed journal."""

    schema: int
    id: str
    site: str
    entry: str  # the factory's
    host: str
    mode: str
    allocation: int
    cpus: float
    left_out: int  # the payloads whose entries do not follow


class ProcessLimits(TypedDict):
    place: str  # the boot, the pid namespace and the user
    cgroups: str
    resources: list[tuple[int, int, int]]  # each with its soft and its hard limit
    nice: int
    cpus: list[int]


class Plan(TypedDict):
    """Everything that is fixed when a pilot starts. Each of its managers works from the same plan."""

    version: int
    id: str
    mode: Mode
    directory: str  # holds the socket and the journal: the state directory, or root's stand-in for it
    state_dir: str
    settings: Settings
    uid: int
    gid: int
    allocation: int
    claim: int  # how much of the slot this pilot wants, as other pilots in it see
    cpus: float
    slot_cpus: Optional[float]  # in admin mode, the cores that all the slot's pilots share
    lifetime: Optional[float]  # seconds from the start, if known
    oom_floor: int
    pilot: Optional[tuple[int, int]]  # the pid and start time of the process to end with
    starter: Optional[tuple[int, int]]  # where nothing else shows that the pilot has ended
    started_at: float
    process_limits: ProcessLimits  # the pilot's, for keepers that another process brings back
    is_narrowed: bool  # the present keepers could not get those
    within: Optional[str]  # the id of the payload that the pilot itself runs as
    is_private: bool
    pilots_job_ad: Optional[str]
    pool: Optional[str]
    pilot_cgroup: Optional[str]  # the child of the slot that the pilot is in, if it is to be braked
    manager_cgroup: Optional[str]
    started_in_slot: bool
    controllers_before: list[str]
    ownership_records: Optional[str]
    owns_payload_brakes: bool
    kill_first: bool  # the site marks the whole pilot if the kernel kills anything in it


class ManagerInfo(TypedDict, total=False):
    """pilot.json: what a command may need when the manager does not answer."""

    keepers: list[tuple[int, int]]  # the pid and start time of the watchdog and the manager
    is_dormant: bool  # the manager has ended for want of work, and `run` may start another
    is_narrowed: bool
    within: Optional[str]
    mode: Mode
    state_dir: str
    pool: Optional[str]
    on_failure: OnFailure
    pilots_job_ad: Optional[str]


class _PoolExtras(TypedDict, total=False):
    lifetime: Optional[float]
    factors: Factors


class _ReadablePool(_PoolExtras):
    id: str
    allocation: int
    limit: int
    overbook: float
    cpus: float
    admit_below: float


class _MemoryExtras(TypedDict, total=False):
    job_request: Optional[int]


class _ReadableMemory(_MemoryExtras):
    request: int
    limit: Optional[float]
    peak: Optional[float]


class _ReportExtras(TypedDict, total=False):
    paused_seconds: Optional[float]
    cpu_wait_seconds: Optional[float]
    would_have: Optional[str]
    kind: Optional[str]


class _ReadableReport(_ReportExtras):
    id: str
    name: str
    mode: str
    outcome: str
    message: str
    cpu_seconds: Optional[float]
    wall_seconds: Optional[float]
    memory: _ReadableMemory


class _EntryExtras(TypedDict, total=False):
    owner: Optional[str]


class ReadableEntry(_EntryExtras):
    """What a line must have to count as an entry. `upgrade` stands in for the other fields."""

    ended_at: float
    priority: int
    cpus: float
    nested: bool
    timeline: list[tuple[float, str]]
    profile: list[tuple[float, float]]
    pool: _ReadablePool
    report: _ReadableReport
