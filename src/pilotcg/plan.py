"""Everything that is fixed when a pilot starts. Each of its managers works from the same plan."""

from __future__ import annotations

import attrs

from pilotcg.config import Settings


@attrs.frozen
class Wish:
    """What `start` asks for. In admin mode it comes from the user, and the site service checks it."""

    settings: Settings
    state_dir: str  # the site service uses it only as a label
    allocation: int | None
    cpus: float
    pilot_pid: int | None
    private_request: int | None = None  # set when `run` starts a manager for its one payload
    pilots_job_ad: str | None = None


@attrs.frozen
class Plan:
    id: str
    mode: str
    home: str  # holds the socket and the journal: the state directory, or root's stand-in for it
    state_dir: str
    settings: Settings
    uid: int
    gid: int
    allocation: int
    claim: int
    cpus: float
    oom_floor: int
    pilot: list[int] | None
    is_private: bool
    pilots_job_ad: str | None
    pool: str | None = None
    started_in_slot: bool = False
    controllers_before: list[str] = attrs.field(factory=list)
    custody_records: str | None = None
    owns_payload_brakes: bool = True
