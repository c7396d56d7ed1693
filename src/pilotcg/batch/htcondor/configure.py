"""Writes the startd's configuration fragment, the job wrapper and the cron job."""

from __future__ import annotations

import os
import re
import shlex

from pilotcg import boot
from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.job import CLAIM_KEY_LENGTH
from pilotcg.errors import Invalid
from pilotcg.linux import files
from pilotcg.policy.keys import Policy
from pilotcg.wire.documents import Status

FRAGMENT = "90-pilotcg.config"
SCRIPTS = "pilotcg.d"  # HTCondor reads every file in its configuration directory, but no subdirectory

_FRAGMENT_TEXT = """\
# Written by `pilotcg htcondor configure`, for one run of one pilot.

USER_JOB_WRAPPER = {scripts}/job-wrapper

# pilotcg makes the payloads' cgroups, so HTCondor must not.
BASE_CGROUP =
CREATE_CGROUP_WITHOUT_ROOT = false
CGROUP_ALL_DAEMONS = false

STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) PILOTCG
STARTD_CRON_PILOTCG_EXECUTABLE = {scripts}/startd-cron
STARTD_CRON_PILOTCG_ARGS = $(CONDOR_VERSION)
STARTD_CRON_PILOTCG_MODE = WaitForExit
STARTD_CRON_PILOTCG_PERIOD = 5s
STARTD_CRON_PILOTCG_PREFIX =
"""

_ENFORCING_TEXT = """
# The allocation times pool.overbook, or times the most that auto may reach.
MEMORY = {memory}
# What glideinWMS's GLIDEIN_Resource_Slots add stays.
MEMORY = $(MEMORY) + $(EXTRA_MEMORY_MB:0)
{cores}
# Behind eval(), or the negotiator would count the id as significant, and give each job its own autocluster.
PILOTCG_JOB_ID = eval("TARGET.GlobalJobId")

# Keep away jobs that would be refused, and jobs that were just sent back. A claimed slot's own
# job is already booked, so it is compared with the room only when it has no payload.
PILOTCG_HAS_ROOM = (MY.PilotcgState ?: "idle") != "idle" || (TARGET.RequestMemory <= MY.PilotcgPoolRoom) =!= false
# The negotiator never sees a job's id, and a match that the startd then refuses costs the pilot a whole cycle.
# So a job that was sent back is known by its last claim, which also sets it apart from its siblings.
# One that can never run here is known by its request, once it has been sent back from elsewhere too.
PILOTCG_IS_BARRED = ( \\
  stringListMember(substr(TARGET.LastPublicClaimId ?: "none", -{claim_key}), MY.PilotcgBarredClaims, ",") =?= true || \\
  (TARGET.NumShadowStarts > 1 && \\
    stringListMember(string(int(TARGET.RequestMemory)), MY.PilotcgBarredRequests, ",")) =?= true || \\
  (MY.State == "Claimed" && stringListMember($(PILOTCG_JOB_ID), MY.PilotcgBarredJobs, ",")) =?= true)
# Overbooking makes room for more jobs, never for a larger one.
PILOTCG_CAN_HOLD = (TARGET.RequestMemory <= {largest}) =!= false
# The startd's own books are never behind, even when many jobs are matched at once.
PILOTCG_CAN_BOOK = MY.PartitionableSlot =!= true || MY.Cpus == MY.TotalSlotCpus || ( \\
  (MY.TotalSlotMemory - MY.Memory + TARGET.RequestMemory <= MY.PilotcgPoolBookable) =!= false && \\
  (MY.TotalSlotCpus - MY.Cpus + TARGET.RequestCpus <= MY.PilotcgPoolBookableCpus) =!= false)
START = ($(START)) && {healthy}($(PILOTCG_CAN_HOLD)) && ($(PILOTCG_CAN_BOOK)) && \\
  ($(PILOTCG_HAS_ROOM)) && !$(PILOTCG_IS_BARRED)
"""

_CORES_TEXT = """\
# The cores times pool.overbook_cpus, likewise. glideinWMS builds its slots from this name.
GLIDEIN_CPUS = {cpus}
NUM_CPUS = $(GLIDEIN_CPUS) + $(EXTRA_SLOTS_NUM:0) + $(EXTRA_CPUS_NUM:0)
"""

_HOLD_TEXT = """
# htcondor.on_memory_limit: hold
PILOTCG_HOLD = ((MY.PilotcgHoldJob == $(PILOTCG_JOB_ID)) =?= true)
PREEMPT = $(PILOTCG_HOLD) || ($(PREEMPT:false))
WANT_HOLD = $(PILOTCG_HOLD) || ($(WANT_HOLD:false))
WANT_SUSPEND = !$(PILOTCG_HOLD) && ($(WANT_SUSPEND:false))
WANT_HOLD_REASON = ifThenElse($(PILOTCG_HOLD), MY.PilotcgHoldReason, $(WANT_HOLD_REASON:undefined))
WANT_HOLD_SUBCODE = ifThenElse($(PILOTCG_HOLD), 102, $(WANT_HOLD_SUBCODE:undefined))
MAXJOBRETIREMENTTIME = ifThenElse($(PILOTCG_HOLD), 0, $(MAXJOBRETIREMENTTIME:0))
"""


def _script(purpose: str, command: list[str], arguments: str = "") -> bytes:
    return os.fsencode(f"#!/bin/sh\n# {purpose}\nexec {shlex.join(command)}{arguments}\n")


def _fragment(scripts: str, status: Status, policy: Policy, memory_factor: float) -> str:
    text, pool = _FRAGMENT_TEXT.format(scripts=scripts), status["pool"]
    if policy.observe:
        return text
    return (
        text
        + _ENFORCING_TEXT.format(
            memory=round(pool["most_bookable"] // MIB * memory_factor),
            cores=_CORES_TEXT.format(cpus=max(1, int(pool["cpus"] * policy.most_overbook_cpus)))
            if pool["overbook_cpus"]
            else "",
            claim_key=CLAIM_KEY_LENGTH,
            largest=min(pool["allocation"], policy.memory_max or pool["allocation"]) // MIB,
            healthy="" if policy.on_failure == "run_unmanaged" else "MY.PilotcgHealthy =!= false && ",
        )
        + _HOLD_TEXT * (policy.on_memory_limit == "hold")
    )


def configure(
    directory: str,
    state_dir: str,
    status: Status,
    policy: Policy,
    next_wrapper: str | None,
    memory_factor: float,
) -> list[str]:
    """Returns the files written. The fragment comes last, so a failure leaves the startd as it was."""
    scripts = os.path.join(os.path.abspath(directory), SCRIPTS)
    if re.search(r"\$[\w$]*\(|[\x00-\x1f]", scripts):
        raise Invalid(f"HTCondor's configuration cannot hold the path {scripts!r}. Use a plainer directory")
    chain = [os.path.abspath(next_wrapper)] if next_wrapper else []
    if chain == [f"{scripts}/job-wrapper"]:
        raise Invalid("--next-wrapper names pilotcg's own wrapper. Name the one that the startd had before")
    run = [
        *boot.command_for("pilotcg.cli"),
        "run",
        "--state-dir",
        state_dir,
        "--batch-job",
        *([f"--job-priority={policy.priority}"] if policy.priority else []),
        *(f"--wrapper={path}" for path in chain),
        "--",
    ]
    cron = [*boot.command_for("pilotcg.batch.htcondor.cron"), state_dir]
    fragment = _fragment(scripts, status, policy, memory_factor)
    contents = {
        f"{scripts}/job-wrapper": (_script("Runs each job under pilotcg.", run, ' "$@"'), 0o755),
        f"{scripts}/startd-cron": (
            _script("Publishes pilotcg's state in the startd's ads.", cron, ' "$@"'),
            0o755,
        ),
        os.path.join(os.path.dirname(scripts), FRAGMENT): (os.fsencode(fragment), 0o644),
    }
    os.makedirs(scripts, exist_ok=True)
    for path, (data, mode) in contents.items():
        files.replace(path, data, mode)
    return list(contents)
