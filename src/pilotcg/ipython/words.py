"""The sentences that a notebook's user reads. Lines are short, because JupyterLab breaks a long one within a word."""

from __future__ import annotations

import math
import shlex
import sys

from pilotcg.base.text import printable
from pilotcg.base.units import MIB, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.ipython.variables import Holder
    from pilotcg.wire.documents import Report

LOSS_VARIABLE = "PILOTCG_PREVIOUS_KERNEL"  # by which a supervisor tells a new kernel what became of the last
INTERRUPTED = "pilotcg interrupted this cell.\nThe kernel is close to its memory limit"
EVICTING = "This machine is short of memory.\nThe kernel will be stopped, so save your work now."


def use(used: int, limit: int) -> str:
    return f"{format_size(used)} of its {format_size(limit)}"


def holders(largest: list[Holder]) -> str:
    """What holds the memory, and what to type to free it."""
    if not largest:
        return "No variable holds much of it. If that lasts, restart the kernel."
    lines = ["These variables hold the most:"]
    for holder in largest:
        labels = [*holder.names, *(f"Out[{number}]" for number in holder.outputs)]
        lines.append(f"  {format_size(holder.size):>9}  {printable(', '.join(labels[:6]))}")
    if named := [holder.names[0] for holder in largest if holder.names]:
        lines.append(f"To free one, run `%xdel {printable(named[0])}`.")
        lines.append("Plain `del` frees nothing once a cell has shown the value.")
    if any(not holder.names for holder in largest):
        lines.append("To free the results that cells have shown, run `%reset -f out`.")
    return "\n".join(lines)


def _another_kernel(size: float) -> str:
    mib = math.ceil(size / (64 * MIB)) * 64
    command = (
        f"{shlex.quote(sys.executable)} -m pilotcg notebook install --memory {mib}M --name pilotcg-{mib}"
    )
    title = f"Python 3 ({format_size(mib * MIB)})"
    return f'run this in a terminal:\n  {command}\nThen reload the page, and choose the kernel "{title}".'


def temporary_data(used: int, limit: int) -> str:
    """For an interrupted cell whose memory was in no variable, and went when the cell was stopped."""
    return (
        f"The cell's own temporary data has been freed, which leaves {format_size(used)}.\n"
        f"Work in smaller pieces. Or, for a larger kernel, {_another_kernel(limit * 1.5)}"
    )


def loss(report: Report | None) -> str | None:
    """Why the previous kernel died, if that was not its own choice."""
    if not (report and report["cause"]):
        return None
    memory, gone = report["memory"], "Its variables are gone."
    if report["cause"] == "own_limit":
        size = max(report["suggested_request"] or 0, (memory["peak"] or 0) * 1.25)
        return (
            f"The previous kernel went over its memory limit of {format_size(memory['limit'])}.\n"
            f"It was killed. {gone} How much it needed is not known.\n"
            f"For a larger kernel, {_another_kernel(size)}"
        )
    if report["outcome"] in ("evicted", "host_oom"):
        return (
            "The previous kernel was stopped: this machine ran short of memory.\n"
            f"It was within its own limit, so your code was not at fault.\n{gone} Run your cells again."
        )
    return f"The previous kernel was stopped, though not for its memory.\n{gone} Run your cells again."


def refusal(report: Report, room: int | None) -> str:
    """`room` is the largest kernel that would start now, if the want of room is the reason."""
    if room is None:
        return f"This kernel could not start: {report['message'].partition(': ')[2]}"
    smaller = room // (64 * MIB) * 64 * MIB
    other = (
        f"\nFor a smaller kernel, which would fit, {_another_kernel(smaller)}" if smaller >= 128 * MIB else ""
    )
    return (
        f"There is no room now for a kernel of {format_size(report['memory']['request'])}, so no cell can run.\n"
        f"Shut down another kernel, or wait. Then restart this one.{other}"
    )
