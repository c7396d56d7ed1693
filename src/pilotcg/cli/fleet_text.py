"""A fleet's figures in words and cells, for the terminal and for the report."""

from __future__ import annotations

from pilotcg.analysis import comparison, fleet, tally
from pilotcg.base.text import printable


def share(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:.{digits}%}"


def counted(counts: dict[str, int]) -> str:
    return printable(", ".join(f"{count} {name}" for name, count in counts.items()) or "none")


def cells(row: tally.Row) -> dict[str, str]:
    return {
        "PILOTS": str(row.pilots),
        "DIED": str(row.pilots_lost),
        "JOBS": str(row.payloads),
        "CORE-H": f"{row.core_hours:.{0 if row.core_hours >= 100 else 2}f}",
        "WORK": "-" if row.work_per_core_hour is None else f"{row.work_per_core_hour:.2f}",
        "SHARE": share(row.share_of_work),
        "BOOKED": share(row.cores_booked),
        "IDLE": share(row.idle),
        "MEMORY": share(row.memory_used_of_booked),
        "LOST": share(row.work_lost, 1),
        "SLOW": "-" if row.slowdown is None else f"{row.slowdown:.2f}",
        "EVICT": str(row.outcomes.get("evicted", 0)),
        "LIMIT": str(row.outcomes.get("memory_limit", 0)),
        "REFUSED": str(row.refusals),
        "MODES": counted(row.modes),
    }


def legend(by: str) -> list[str]:
    cores, memory = (
        ("booked", "peaks over requests") if fleet.is_of_jobs(by) else ("allocated", "used over booked")
    )
    return [
        f"WORK: CPU hours of the jobs that succeeded, per {cores} core-hour. SHARE: of all the work.",
        f"MEMORY: {memory}. SLOW: how many times as long jobs took. DIED: pilots that were lost.",
        "JOBS: those that have ended. LOST: the CPU time of jobs that were evicted or killed at their limit.",
    ]


def verdict(found: comparison.Comparison) -> str:
    pilots = f"{found.overbooked_pilots} overbooked and {found.baseline_pilots} baseline pilots"
    if found.gain is None or found.low is None or found.high is None:
        return (
            f"There is too little data to say whether overbooking pays. Only {pilots} can be compared. It takes "
            f"{comparison.FEWEST_PILOTS} of each that finished work, "
            f"at sites with at least {comparison.FEWEST_AT_A_SITE} of each "
            "in the same period."
        )
    answer = "It costs work." if found.high < 0 else "That is too little data to tell."
    answer = "It pays." if found.low > 0 else answer
    return (
        f"Overbooking changed the work per allocated core-hour by {found.gain:+.1%} "
        f"(95% interval {found.low:+.1%} to {found.high:+.1%}; {pilots}, compared site by site). {answer}"
    )
