"""What pilotcg needs from a batch system. The defaults here are what holds without one."""

from __future__ import annotations

import os

from pilotcg.linux import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from pilotcg.wire.documents import OnMemoryLimit, Report

    Option = Literal["warn_signal", "warn_target", "on_warning", "salvage"]


def whole_number(variable: str, base: int = 10) -> int:
    """0 if it is unset or no number, which is also how Slurm says `the whole node`."""
    try:
        number = int(os.environ.get(variable, "")[:20], base)
    except ValueError:
        return 0
    return number if 0 < number < 2**60 else 0


class Site:
    """The batch system that runs the pilot."""

    def memory(self) -> int | None:
        """The bytes that it granted."""
        return None

    def cpus(self) -> float | None:
        return None

    def restate(self, environment: dict[str, str], memory: int, cpus: int | None) -> dict[str, str]:
        """In a payload's process: say its size wherever the pilot's is said. Returns the variables for that."""
        return {}

    def lifetimes(self) -> list[float]:
        """The seconds that each of its limits leaves the pilot."""
        return []

    def cautions(self) -> list[str]:
        """What an operator should know about running pilotcg under it."""
        return []

    def marks_kernel_kills(self) -> bool:
        """Whether it holds the whole pilot to blame when the kernel kills any process in it for memory."""
        return False

    def job_id(self) -> str | None:
        return None

    def own_job(self) -> str | None:
        """A mark by which the pilot's own batch job can be told from the jobs that it runs."""
        return None


class Job:
    """The job that one `pilotcg run` wraps: what it asks for, and how its owner is told the outcome."""

    id: str | None = None
    name: str | None = None
    owner: str | None = None
    slot: str | None = None
    claim: str | None = None  # by this the matchmaker knows the job again, if it is sent back
    memory: int | None = None
    own_request: int | None = None  # what its owner asked for, where the batch system may have given it more
    cpus: float | None = None
    joins: int | None = None  # for a login, the supervisor of the job that it belongs to
    is_unlimited = False  # the pool's operator has switched pilotcg's limits off
    needs_guarantee = False  # it has run before, or says so
    is_claimed = False  # the batch system has set its resources aside, so it must not be refused
    checkpoint_status: int | None = None  # the exit code, or minus the signal, that means "restart me"

    sets_environment = False  # the job's owner, not the pilot, chose this process's environment
    sandbox: str | None = None  # None: the current directory

    def salvage_within(self) -> str:
        """The directory that salvage must stay in.

        A job can forge its sandbox, so that counts only below the current directory.
        """
        here, named = (os.path.realpath(files.absolute(path)) for path in (".", self.sandbox or "."))
        return named if os.path.commonpath([here, named]) == here else here

    def option(self, name: Option) -> str | None:
        return None

    def attribute(self, name: str) -> str | None:
        return None

    def evaluate(self, expression: str) -> float | None:
        return None

    def note_warnings(self, count: int) -> None:
        """Never waits."""

    def note_stall(self, is_stalled: bool, detail: str) -> None:
        """Never waits."""

    def conclude(self, report: Report, *, is_jobs_fault: bool) -> None:
        """Publish the outcome, and send the job back to its queue if it should run again."""

    def hold_subcode(self, report: Report, on_memory_limit: OnMemoryLimit) -> int | None:
        """If the batch system should take the job off its slot itself, the code that says why."""
        return None

    def can_be_taken_off(self, subcode: int) -> bool:
        """If not, the batch system only fetches the job's attributes."""
        return False

    def note_salvage(self, tails: str) -> None:
        """For a job that is taken off its slot, and so loses its standard error."""

    def note_taken_off(self) -> None:
        """The batch system has done that."""
