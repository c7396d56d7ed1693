"""What one `pilotcg run` was asked to do. Each field is named after its flag."""

from __future__ import annotations


class Request:
    def __init__(self) -> None:
        self.command: list[str] = []
        self.name = ""
        self.memory: int | None = None
        self.cpus: float | None = None
        self.priority = 0
        self.wait = 0.0
        self.report: str | None = None
        self.warn_signal: int | None = None
        self.on_warning: str | None = None
        self.salvage: list[str] = []
        self.salvage_dir: str | None = None
        self.seal = False
        self.exit_code = False
        self.config: str | None = None
        self.state_dir: str | None = None
        self.progress_fd: int | None = None  # where `pilotcg.pilot` listens
