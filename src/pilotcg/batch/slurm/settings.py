"""Whether Slurm, as it is set up on this node, would still account for payloads in a pool and signal their pilot."""

from __future__ import annotations

import glob
import os
import re

from pilotcg.batch import slurm
from pilotcg.linux import files, proc
from pilotcg.linux.cgroup import Cgroup

_USUAL_PLACES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf")
_MOST_INCLUDES = 8
_YES = ("yes", "true", "up", "1")


def _read(path: str, depth: int = 0) -> dict[str, str]:
    """Names and values in lower case. The last value counts."""
    found: dict[str, str] = {}
    for line in re.sub(r"#.*", "", files.try_read(path) or "").splitlines():
        if (included := re.fullmatch(r"(?i)\s*include\s+(\S+)\s*", line)) and depth < _MOST_INCLUDES:
            pattern = os.path.join(os.path.dirname(path), included[1].replace("%c", "*"))
            for each in sorted(glob.glob(pattern)):
                found |= _read(each, depth + 1)
        found.update(re.findall(r'(\w+)\s*=\s*"?([^\s"]*)', line.lower()))
    return found


def config_path(daemon: int | None = None) -> str | None:
    """`daemon` is one of root's slurmstepd, which may know of another place."""
    variables = proc.environment(daemon) if daemon else []
    told = [each.removeprefix("SLURM_CONF=") for each in variables if "SLURM_CONF=" in each]
    beside = [os.path.dirname(proc.link(f"/proc/{daemon}/exe")) + "/../etc/slurm.conf"] if daemon else []
    places = (os.environ.get("SLURM_CONF", ""), *told, *_USUAL_PLACES, *beside)
    return next((path for path in places if os.path.isabs(path) and os.access(path, os.R_OK)), None)


def obstacle(
    config: str | None, *, has_special_task: bool, advice: str = "Ask the site to set"
) -> str | None:
    """Why pilots must poll, with the setting that would give them admin mode."""
    if config is None:
        return "Slurm's settings cannot be read. Ask the site to give the service SLURM_CONF, the path of slurm.conf"
    wanted = []
    if _read(config).get("jobacctgathertype", "").endswith("linux"):
        wanted.append("JobAcctGatherType=jobacct_gather/cgroup in slurm.conf")
    signals = _read(os.path.join(os.path.dirname(config), "cgroup.conf")).get("signalchildrenprocesses")
    if not has_special_task and signals not in _YES:
        wanted.append("SignalChildrenProcesses=yes in cgroup.conf")
    if not wanted:
        return None
    return (
        f"Slurm would lose the payloads from its accounting, so pilots poll. {advice} {' and '.join(wanted)}"
    )


def obstacle_in(slot: Cgroup) -> str | None:
    if not (daemon := slurm.step_daemon(slot.path)):
        return None
    if slurm.is_task(slot) and not slot.has("cgroup.kill"):
        return "Slurm could not end the job, since this kernel has no cgroup.kill. That takes Linux 5.14, or Slurm 25.05"
    return obstacle(config_path(daemon), has_special_task=not slurm.is_task(slot))


def constrains_cores(config: str) -> bool:
    return _read(os.path.join(os.path.dirname(config), "cgroup.conf")).get("constraincores") in _YES
