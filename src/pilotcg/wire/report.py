"""The report that every payload ends with."""

from __future__ import annotations

import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import Mode, Outcome, Report

LOST_TO_A_SHORTAGE: tuple[Outcome, ...] = ("evicted", "host_oom")
NOT_THE_JOBS_FAULT: tuple[Outcome, ...] = (*LOST_TO_A_SHORTAGE, "stalled", "refused")
OUTCOMES: tuple[Outcome, ...] = ("exited", "signaled", "memory_limit", *NOT_THE_JOBS_FAULT, "unknown")


def new_report(name: str, mode: Mode | None, request: int | None, outcome: Outcome, message: str) -> Report:
    """A report in which nothing has been measured yet."""
    return {
        "schema": 1,
        "id": None,
        "name": name,
        "mode": mode,
        "outcome": outcome,
        "cause": None,
        "exit_code": None,
        "signal": None,
        "message": message,
        "memory": {"request": request, "job_request": None, "limit": None, "peak": None, "left_behind": None},
        "suggested_request": None,
        "largest_processes": [],
        "cpu_seconds": None,
        "wall_seconds": None,
        "warnings": 0,
        "grace_seconds": None,
        "oom_kills": None,
        "stalled": False,
        "stall_kind": None,
        "tampered": [],
        "survivors": [],
        "salvaged": [],
        "signalled": [],
        "leftover_processes": 0,
        "pauses": 0,
        "paused_seconds": 0.0,
        "job_id": None,
        "would_have": None,
        "class": "guaranteed",
        "kind": None,
        "cpu_wait_seconds": None,
        "checkpointed": False,
        "terminated": False,
    }


def has_succeeded(report: Report) -> bool:
    """Whether it ran to its own successful end. A job that is vacated may well exit with 0."""
    return report["outcome"] == "exited" and not (report["exit_code"] or report["terminated"])


def is_work(report: Report) -> bool:
    """What a job did before a checkpoint is kept, and its next run counts only the rest."""
    return has_succeeded(report) or bool(report["checkpointed"])


def should_run_again(report: Report) -> bool:
    """Whether it ended through no fault of its own. That leaves out a command that could not be started."""
    was_ended_for_others = report["outcome"] in NOT_THE_JOBS_FAULT and report["outcome"] != "refused"
    return was_ended_for_others or report["cause"] in ("pilot_stopped", "supervisor_lost", "parent_ended")


def fills(used: int, room: int) -> bool:
    return used >= 0.95 * room


def needs_a_larger_pilot(report: Report) -> bool:
    """Whether it was evicted for filling all that this pilot could give it, so that here it would be again."""
    memory = report["memory"]
    room = memory["limit"] or 0
    is_cut_down = 0 < room < (memory["request"] or 0)
    return report["outcome"] == "evicted" and is_cut_down and fills(memory["peak"] or 0, room)


def refusal(name: str, mode: Mode | None, request: int | None, reason: str) -> Report:
    return new_report(name, mode, request, "refused", f"The payload did not start: {reason.rstrip('.')}.")


def leftovers_sentence(count: int) -> str:
    sentence = f" {count} of its processes still ran after that, and were ended; it should wait for them."
    return sentence if count else ""


def read_report(path: str) -> Report | None:
    """What `run --report` wrote. None if the file is missing or cut short."""
    try:
        with open(path) as file:
            report: Report = json.load(file)
    except (OSError, ValueError):
        return None
    return report


def take_report(path: str) -> Report | None:
    """Read it and delete it, so that it is not taken for that of a later run with the same path."""
    report = read_report(path)
    try:
        os.unlink(path)
    except OSError:
        pass
    return report
