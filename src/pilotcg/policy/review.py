"""What is legal in a policy, but will not do what its author meant."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterator

from pilotcg.policy.keys import Policy
from pilotcg.wire.documents import Settings

CONTROLLERS = ("cpu", "cpuset", "dmem", "hugetlb", "io", "memory", "misc", "pids", "rdma")
# What the kernel lets one write, apart from the files of hugetlb, which are named after page sizes.
_SETTINGS = """
    cpu.weight cpu.weight.nice cpu.max cpu.max.burst cpu.idle cpu.uclamp.min cpu.uclamp.max cpu.pressure
    cpuset.cpus cpuset.mems cpuset.cpus.partition cpuset.cpus.exclusive dmem.max dmem.min dmem.low
    io.weight io.max io.latency io.prio.class io.bfq.weight io.pressure misc.max pids.max rdma.max
    memory.min memory.low memory.high memory.max memory.reclaim memory.peak memory.oom.group memory.pressure
    memory.swap.high memory.swap.max memory.swap.peak memory.zswap.max memory.zswap.writeback
""".split()  # noqa: SIM905
_FILE_OF_KEY = {
    "payload.pids_max": "pids.max",
    "payload.swap_max": "memory.swap.max",
    "payload.memory_max": "memory.max",
    "payload.oom_group": "memory.oom.group",
}


def variants(settings: Settings) -> list[Settings]:
    """The settings of each group, and last those of everyone else."""
    return [*({**settings, **group} for group in Policy.of(settings).site_groups), settings]


def controllers_needed(policy: Policy) -> dict[str, str]:
    """Each controller that the policy names, and where."""
    named = [(name, "user_writable") for name in policy.user_writable]
    named += [(name, "payload.files") for name, _ in policy.files]
    needed = {name.split(".")[0]: f"{key}'s {name}" for name, key in named}
    return {**needed, "pids": "payload.pids_max"} if policy.pids_max else needed


def _clashes(settings: Settings) -> Iterator[str]:
    policy = Policy.of(settings)
    for controller, where in controllers_needed(policy).items():
        if not fnmatch.filter(CONTROLLERS, controller):
            yield f"{where} names no cgroup v2 controller, so it has no effect. They are: {', '.join(CONTROLLERS)}"
    for name in (*policy.user_writable, *dict(policy.files)):
        is_checked = "." in name and name.split(".")[0] in set(CONTROLLERS) - {"hugetlb"}
        if is_checked and not fnmatch.filter(_SETTINGS, name):
            nearest = difflib.get_close_matches(name, _SETTINGS, n=1, cutoff=0)[0]
            yield f"{name} is no cgroup file that can be written, so it has no effect. Did you mean {nearest}?"
    fixed = {file: key for key, file in _FILE_OF_KEY.items() if settings.get(key)}
    fixed |= {file: "payload.files" for file, _ in policy.files}
    for file, key in fixed.items():
        if policy.user_may_write(file):
            yield f"{file} is set by {key} and is also in user_writable, so the user can undo it. Keep one of the two"
    if any(map(policy.user_may_write, ("memory.low", "memory.min"))):
        yield "a writable memory.low or memory.min has no effect, since the pool has no protection to pass on"


def clashes(settings: Settings) -> list[str]:
    return list(dict.fromkeys(text for each in variants(settings) for text in _clashes(each)))
