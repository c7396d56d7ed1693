"""Says what the site service would do with a policy on this node."""

from __future__ import annotations

import glob
import os
import re
import shutil
import subprocess
from typing import Literal, TypedDict

from pilotcg.batch import slurm
from pilotcg.batch.slurm import settings as slurm_settings
from pilotcg.errors import Invalid
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy import file as policy_file
from pilotcg.policy import review
from pilotcg.policy.keys import Policy
from pilotcg.policy.merge import merge
from pilotcg.site.access import SitePolicy
from pilotcg.wire.documents import Settings

_FIRST_WITH_A_SPECIAL_TASK = (25, 5)
_GREEDY: Settings = dict.fromkeys(("pool.overbook", "pool.overbook_cpus", "payload.headroom"), "100")


class Allowed(TypedDict):
    users: list[str]
    overbook: float
    overbook_cpus: float | None
    headroom: float


class Verdict(TypedDict):
    schema: int
    service: Literal["serves", "declines", "fails"]
    files: list[str]
    allows: list[Allowed]
    problems: list[str]
    notes: list[str]


def load_trusted(config: str) -> Settings:
    """The policy with its drop-ins, as the service reads it."""
    for path in (paths := policy_file.sites_files(config)):
        policy_file.require_root_control(path)
    return policy_file.load_all(paths)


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


def _slurm_has_special_task(config: str | None) -> bool:
    if _in_slurms_scope(f"*/step_*/user/{slurm.SPECIAL_TASK}"):
        return True
    program = shutil.which("scontrol", path=f"{os.environ.get('PATH', '')}:/usr/bin:/usr/local/bin")
    if not (program and config):
        return False
    said = subprocess.run([program, "-V"], capture_output=True, text=True, env={"SLURM_CONF": config}).stdout
    return tuple(map(int, re.findall(r"\d+", said)[:2])) >= _FIRST_WITH_A_SPECIAL_TASK


def _in_slurms_scope(pattern: str = "") -> list[str]:
    return [
        path for _, top in Mounts().unified[:1] for path in glob.glob(f"{top}/*/*slurmstepd.scope/{pattern}")
    ]


def _scopes_daemon() -> int | None:
    """One slurmstepd keeps Slurm's scope alive, also on an idle node."""
    pids = (pid for path in _in_slurms_scope("system") for pid in Cgroup(path).own_pids())
    return next(filter(slurm.is_step_daemon, pids), None)


def slurms_obstacle(policy: Policy) -> str | None:
    """Why the service declines the pilots of this node's Slurm, if the policy is for those."""
    config = slurm_settings.config_path(daemon := _scopes_daemon())
    if not (any(map(slurm.step_of, policy.site_slots)) and (config or daemon)):
        return None
    is_special = _slurm_has_special_task(config)
    advice = "For admin mode, run `scontrol reconfigure` after you set"
    return slurm_settings.obstacle(config, has_special_task=is_special, advice=advice)


def _suits_slurm(policy: Policy, verdict: Verdict) -> bool:
    if obstacle := slurms_obstacle(policy):
        verdict["problems"].append(obstacle)
    config = slurm_settings.config_path(_scopes_daemon())
    if config and not slurm_settings.constrains_cores(config):
        verdict["notes"].append(
            "without Slurm's ConstrainCores=yes, a pilot may claim all the cores of the node"
        )
    return obstacle is None


def _may_appear(name: str) -> bool:
    """Whether a cgroup that an idle node lacks will come with a job. HTCondor makes its own only then."""
    if name.endswith(".scope"):
        return slurm_settings.config_path() is not None
    return glob.has_magic(name) or (name == "htcondor" and not _in_slurms_scope())


def _fits(pattern: str, top: str, settings: Settings, verdict: Verdict) -> bool | None:
    """Whether pilots in this glob are served. None if the node will have no such cgroup."""
    found, left = _deepest_matches(top, pattern)
    if left and not _may_appear(lacking := pattern.rstrip("/").split("/")[-left]):
        verdict["notes"].append(f"{pattern} matches nothing on this node: there is no {lacking}")
        return None
    if left:
        verdict["notes"].append(f"{pattern} matches no job now")
    is_known = found and (not left or lacking == "*" or lacking.startswith(("job_", "step_")))
    offered = found[0].words("cgroup.subtree_control" if left else "cgroup.controllers") if is_known else []
    for each in review.variants(settings) if offered else ():
        for name, where in missing_controllers(Policy.of(each), offered).items():
            cause = f"the batch system does not enable the {name} controller there"
            verdict["problems"].append(f"{where} has no effect in {pattern}: {cause}")
    return not slurm.step_of(pattern) or _suits_slurm(Policy.of(settings), verdict)


def _examine_node(settings: Settings, verdict: Verdict) -> None:
    site, mounts, problems = SitePolicy(settings), Mounts(), verdict["problems"]
    problems += review.clashes(settings) + unknown_users(site)
    for each in review.variants(settings):
        most, users = Policy.of(merge(each, _GREEDY)), list(Policy.of(each).site_users)
        memory, cpus = most.most_overbook, most.most_overbook_cpus
        if users:
            verdict["allows"].append(
                Allowed(users=users, overbook=memory, overbook_cpus=cpus, headroom=most.headroom)
            )
    if not mounts.unified or mounts.v1_memory:
        problems.append("this node does not offer the memory controller on cgroup v2")
        return
    fits = [_fits(pattern, mounts.unified[0][1], settings, verdict) for pattern in site.common.site_slots]
    if fits and set(fits) == {None}:
        advice = "`pilotcg doctor` in a job suggests one, and site-slurm.yaml has Slurm's"
        problems.append(f"no glob in site.slots fits this node. {advice}")
    if any(fits) and site.knows_anyone:
        verdict["service"] = "serves"


def examine(config: str) -> Verdict:
    paths = policy_file.sites_files(config)
    verdict: Verdict = {
        "schema": 1,
        "service": "declines",
        "files": paths,
        "allows": [],
        "problems": [],
        "notes": [],
    }
    try:
        _examine_node(policy_file.load_all(paths), verdict)
        if os.geteuid() == 0 or os.stat(config).st_uid == 0:  # anyone else's file is a draft
            load_trusted(config)
    except Invalid as error:
        verdict["service"], verdict["problems"] = "fails", [str(error), *verdict["problems"]]
    verdict["problems"] = list(dict.fromkeys(verdict["problems"]))
    verdict["notes"] = list(dict.fromkeys(verdict["notes"]))
    return verdict
