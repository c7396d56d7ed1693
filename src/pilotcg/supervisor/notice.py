"""What the job's owner reads on standard error. Nothing, if the payload simply ended."""

from __future__ import annotations

from pilotcg.base.units import MIB, format_duration, format_size
from pilotcg.linux.proc import is_out_of_reach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import Report


def _about_the_signal(report: Report, target: str | None) -> str:
    if names := ", ".join(f"{each['name']} (pid {each['pid']})" for each in report["signalled"]):
        return f"the signal went to {names}"
    if target:
        return f"the signal went to nobody, since no program or script was named {target}"
    return "the signal went to nobody, since no process had asked for it; name one with --warn-target"


def lines(report: Report, warn_signal: int | None, warn_target: str | None) -> list[str]:
    memory, told = report["memory"], []
    is_notable = report["cause"] or report["oom_kills"] or report["leftover_processes"]
    was_slowed = report["suggested_request"] and memory["limit"]
    is_over = (memory["peak"] or 0) > (memory["limit"] or float("inf"))
    was_over = is_over and "another user" in report["message"]
    if is_notable or was_slowed or was_over or report["outcome"] in ("refused", "unknown"):
        told.append(f"{report['name']}: {report['message']}")
    if (report["cause"] or report["oom_kills"]) and memory["peak"] is not None:
        limit = f"limit {format_size(memory['limit'])}" if memory["limit"] else "no limit of its own"
        sampled = " (found by sampling, best effort)" if report["mode"] == "polling" else ""
        request = format_size(memory["request"])
        if (own := memory.get("job_request")) and own != memory["request"]:
            request = f"{format_size(own)} in a slot of {request}"
        told.append(
            f"  memory: peak {format_size(memory['peak'])}{sampled}, {limit}, "
            f"requested {request}; ran for {format_duration(report['wall_seconds'])}"
        )
        if largest := report["largest_processes"]:
            names = ", ".join(f"{p['name']} (pid {p['pid']}) {format_size(p['used'])}" for p in largest)
            told.append(f"  largest processes when last seen: {names}")
        if report["warnings"]:
            told.append(f"  it was warned {format_duration(report['grace_seconds'])} before its end")
        if report["warnings"] and warn_signal:
            told.append(f"  {_about_the_signal(report, warn_target)}")
    if warn_signal and report["signalled"] and report["signal"] == warn_signal:
        told.append(f"{report['name']} was ended by its own warning signal, since it had no handler for that")
    if (memory["left_behind"] or 0) >= MIB:
        told.append(
            f"{report['name']} left {format_size(memory['left_behind'])} in tmpfs or shared memory, "
            "which other payloads now lack. Delete its files in /dev/shm"
        )
    if report["tampered"]:
        told.append(f"{report['name']} changed {', '.join(report['tampered'])}, which pilotcg put back")
    foreign = list(filter(is_out_of_reach, report["survivors"]))
    stuck = [pid for pid in report["survivors"] if pid not in foreign]
    for cause, pids in (("running as another user", foreign), ("stuck in the kernel", stuck)):
        if pids:
            told.append(f"{cause}, and could not be killed: {' '.join(map(str, pids))}")
    return told
