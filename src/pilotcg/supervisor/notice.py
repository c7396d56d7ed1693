"""What the job's owner reads on standard error. Nothing, if the payload simply ended."""

from __future__ import annotations

from pilotcg.base.units import MIB, format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import Report


def lines(report: Report, *, had_signal: bool) -> list[str]:
    memory, told = report["memory"], []
    is_notable = report["cause"] or report["oom_kills"] or report["leftover_processes"]
    was_slowed = report["suggested_request"] and memory["limit"]
    if is_notable or was_slowed or report["outcome"] in ("refused", "unknown"):
        told.append(f"{report['name']}: {report['message']}")
    if (report["cause"] or report["oom_kills"]) and memory["peak"] is not None:
        limit = f"limit {format_size(memory['limit'])}" if memory["limit"] else "no limit of its own"
        sampled = " (found by sampling, best effort)" if report["mode"] == "polling" else ""
        told.append(
            f"  memory: peak {format_size(memory['peak'])}{sampled}, {limit}, "
            f"requested {format_size(memory['request'])}; ran for {format_duration(report['wall_seconds'])}"
        )
        if largest := report["largest_processes"]:
            names = ", ".join(f"{p['name']} (pid {p['pid']}) {format_size(p['used'])}" for p in largest)
            told.append(f"  largest processes when last seen: {names}")
        if report["warnings"]:
            told.append(f"  it was warned {format_duration(report['grace_seconds'])} before its end")
        if report["warnings"] and had_signal:
            names = ", ".join(f"{each['name']} (pid {each['pid']})" for each in report["signalled"])
            nobody = "nobody, since no process had asked for it; name one with --warn-target"
            told.append(f"  the signal went to {names or nobody}")
    if (memory["left_behind"] or 0) >= MIB:
        told.append(
            f"{report['name']} left {format_size(memory['left_behind'])} in tmpfs or shared memory, "
            "which other payloads now lack. Delete its files in /dev/shm"
        )
    if report["tampered"]:
        told.append(f"{report['name']} changed {', '.join(report['tampered'])}, which pilotcg put back")
    if survivors := " ".join(map(str, report["survivors"])):
        told.append(f"stuck in the kernel, and could not be killed: {survivors}")
    return told
