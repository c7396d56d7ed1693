"""What one `pilotcg run` was asked to do. Most fields are named after their flags."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.batch.base import Job
    from pilotcg.wire import messages as m


class Request:
    def __init__(self) -> None:
        self.command: list[str] = []
        self.environment: dict[str, str] = {}  # the payload's, as it was given
        self.name = ""
        self.memory: int | None = None
        self.cpus: float | None = None
        self.priority: int | None = None
        self.job_priority: str | None = None
        self.job_headroom: str | None = None
        self.headroom: float | None = None  # what that gave
        self.kind: str | None = None
        self.job_kind: str | None = None
        self.guaranteed = False
        self.wait = 0.0
        self.report: str | None = None
        self.warn_signal: int | None = None
        self.warn_target: str | None = None
        self.on_warning: str | None = None
        self.salvage: list[str] = []
        self.salvage_dir: str | None = None
        self.seal = False
        self.soft = False
        self.exit_code = False
        self.exit_code_for: dict[str, int] = {}
        self.retry_evicted = 0  # the attempts that are left
        self.expected_use: int | None = None  # what the last attempt had reached
        self.config: str | None = None
        self.state_dir: str | None = None
        self.batch_job = False
        self.wrapper: str | None = None
        # What a job asked for through its ad or its environment must reach no further than the job can.
        self.hook_is_jobs = False
        self.salvage_within: str | None = None
        self.progress_fd: int | None = None  # where `pilotcg.pilot` listens

    def launch(self, job: Job, pid: int) -> m.Launch:
        return {
            "op": "launch",
            "pid": pid,
            "name": self.name,
            "memory": self.memory or 0,
            "cpus": self.cpus or 1,
            "priority": self.priority or 0,
            "headroom": self.headroom,
            "wait": self.wait,
            "warn_signal": self.warn_signal,
            "hook": self.on_warning is not None,
            "kind": self.kind or (self.job_kind and job.attribute(self.job_kind)),
            "needs_guarantee": self.guaranteed or job.needs_guarantee,
            "is_soft": self.soft,
            "expected_use": self.expected_use,
            "job_request": job.own_request,
            "job_id": job.id,
            "claim": job.claim,
            "owner": job.owner,
            "slot": job.slot,
            "is_claimed": job.is_claimed and not self.wait,
            "checkpoint_status": job.checkpoint_status,
            "join": job.joins,
        }
