"""What is legal in a policy, but will not do what its author meant."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator

from pilotcg.policy.keys import Policy
from pilotcg.wire.documents import Settings

CONTROLLERS = ("cpu", "cpuset", "dmem", "hugetlb", "io", "memory", "misc", "pids", "rdma")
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
    named = [(name, "user_writable") for name in policy.user_writable] + [
        (name, "payload.files") for name, _ in policy.files
    ]
    needed = {name.split(".")[0]: f"{key}'s {name}" for name, key in named}
    return {**needed, "pids": "payload.pids_max"} if policy.pids_max else needed


def _clashes(settings: Settings) -> Iterator[str]:
    policy = Policy.of(settings)
    for controller, where in controllers_needed(policy).items():
        if not fnmatch.filter(CONTROLLERS, controller):
            yield f"{where} names no cgroup v2 controller, so it has no effect. They are: {', '.join(CONTROLLERS)}"
    fixed = {file: key for key, file in _FILE_OF_KEY.items() if settings.get(key)} | {
        file: "payload.files" for file, _ in policy.files
    }
    for file, key in fixed.items():
        if policy.user_may_write(file):
            yield f"{file} is set by {key} and is also in user_writable, so the user can undo it. Keep one of the two"
    if any(map(policy.user_may_write, ("memory.low", "memory.min"))):
        yield "a writable memory.low or memory.min has no effect, since the pool has no protection to pass on"


def clashes(settings: Settings) -> list[str]:
    return list(dict.fromkeys(text for each in variants(settings) for text in _clashes(each)))
