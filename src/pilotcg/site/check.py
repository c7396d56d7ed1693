"""Holds a site's policy against the node that it is on."""

from __future__ import annotations

import glob
import os

from pilotcg.batch import slurm
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy import review
from pilotcg.policy.keys import Policy
from pilotcg.site.access import SitePolicy
from pilotcg.wire.documents import Settings


def unknown_users(site: SitePolicy) -> list[str]:
    problems = [f"the policy names {entry!r}, which this host does not know" for entry in site.unknown_users]
    if not (site.common.site_slots and (site.common.site_users or site.common.site_groups)):
        problems.append("site.users or site.slots is empty, so every pilot will be refused")
    return problems


def missing_controllers(policy: Policy, offered: list[str]) -> dict[str, str]:
    needed = {"memory": "every limit", **review.controllers_needed(policy)}
    return {name: why for name, why in needed.items() if name in review.CONTROLLERS and name not in offered}


def _deepest_matches(top: str, pattern: str) -> tuple[list[Cgroup], int]:
    """The cgroups that match as much of the glob as any do now, and how many of its names are left over."""
    names = (pattern[len(top) :] if is_within(pattern, top) else pattern).strip("/").split("/")
    for depth in range(len(names), 0, -1):
        paths = glob.glob(os.path.join(top, *names[:depth]))
        if found := [Cgroup(path) for path in paths if os.path.isdir(path)]:
            return found, len(names) - depth
    return [], len(names)


def _about_slurm(running: list[Cgroup]) -> list[str]:
    loss = "the payloads' CPU time and memory are lost from Slurm's accounting; take them from `pilotcg site usage`"
    slots = [slurm.safe_slot(cgroup) for cgroup in running]
    if not slots:
        return [f"unless this Slurm gives its steps a {slurm.SPECIAL_TASK} cgroup, as 26.05 does, {loss}"]
    notes = []
    if not any(slot.child(slurm.SPECIAL_TASK).exists() for slot in slots):
        notes.append(f"this Slurm gives its steps no {slurm.SPECIAL_TASK} cgroup, so {loss}")
    if not any(slot.read("cpuset.cpus") for slot in slots):
        notes.append("without Slurm's ConstrainCores=yes, a pilot may claim all the cores of the node")
    return notes


def examine(settings: Settings) -> tuple[list[str], list[str]]:
    """The problems, and notes on what could not be checked."""
    site, mounts = SitePolicy(settings), Mounts()
    problems = review.clashes(settings) + unknown_users(site)
    notes: list[str] = []
    if not mounts.unified or mounts.v1_memory:
        return [*problems, "this node does not offer the memory controller on cgroup v2"], notes
    is_any_likely = False
    for pattern in site.common.site_slots:
        found, left = _deepest_matches(mounts.unified[0][1], pattern)
        rest = pattern.rstrip("/").split("/")[-left] if left else ""
        # Only what differs from job to job may be absent from an idle node.
        if not found or not (rest == "" or (glob.has_magic(rest) and not rest.endswith(".scope"))):
            notes.append(f"{pattern} matches nothing on this node: there is no {rest or pattern}")
            continue
        is_any_likely = True
        if slurm.step_of(pattern):
            notes += _about_slurm([] if left else found)
        if left:
            notes.append(f"{pattern} matches no job now; run this again while one runs")
            offered = found[0].words("cgroup.subtree_control")
        else:
            offered = slurm.safe_slot(found[0]).words("cgroup.controllers")
        for each in review.variants(settings) if offered else ():
            for name, where in missing_controllers(Policy.of(each), offered).items():
                cause = f"the batch system does not enable the {name} controller there"
                problems.append(f"{where} has no effect in {pattern}: {cause}")
    if site.common.site_slots and not is_any_likely:
        problems.append("no glob in site.slots fits this node. `pilotcg doctor` in a job suggests one")
    return list(dict.fromkeys(problems)), list(dict.fromkeys(notes))
