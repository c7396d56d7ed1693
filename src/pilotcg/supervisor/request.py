"""What one `pilotcg run` was asked to do. Most fields are named after their flags."""

from __future__ import annotations


class Request:
    def __init__(self) -> None:
        self.command: list[str] = []
        self.environment: dict[str, str] = {}  # the payload's, as it was given
        self.name = ""
        self.memory: int | None = None
        self.cpus: float | None = None
        self.priority: int | None = None
        self.job_priority: str | None = None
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
