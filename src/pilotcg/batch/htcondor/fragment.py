"""The text that configures a startd for one run of one pilot.

A startd's slots are fixed when it starts, and reconfiguring a glidein cuts its claims off from their broker.
So a partitionable slot is made as large as the pilot may ever book, and two things hold it to what can be booked
now: START, and the `offer` ad, which replaces its free Memory and Cpus in what the startd tells others.
"""

from __future__ import annotations

import math

from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.cron import FIXED_SLOTS
from pilotcg.batch.htcondor.job import CLAIM_KEY_LENGTH
from pilotcg.policy.keys import Policy
from pilotcg.wire import label
from pilotcg.wire.documents import Status

_COMMON = """\
# Written by `pilotcg htcondor configure`, for one run of one pilot.

STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) PILOTCG
STARTD_CRON_PILOTCG_EXECUTABLE = {scripts}/startd-cron
STARTD_CRON_PILOTCG_MODE = WaitForExit
STARTD_CRON_PILOTCG_PERIOD = 5s
STARTD_CRON_PILOTCG_PREFIX =

# HTCondor starts the jobs of these universes without a job wrapper.
PilotcgUnmanagedJobs = "docker, vm"
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgUnmanagedJobs

# A schedd that has this in SYSTEM_JOB_MACHINE_ATTRS evaluates it as each job starts, for `pilotcg fleet`.
PilotcgPilot = strcat("{label}", time(), "|", \\
  MY.GLIDEIN_Site ?: MY.GLIDEIN_Entry_Name ?: "", "|", MY.GLIDEIN_Entry_Name ?: "")
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgPilot
"""

_WRAPPER = """
USER_JOB_WRAPPER = {scripts}/job-wrapper
"""

_WRAPPER_UNLESS_THE_STARTD_LIMITS_JOBS = """
# Observing a job in pilotcg's cgroup would take it out of the startd's, and so away from its limit.
if $(CREATE_CGROUP_WITHOUT_ROOT:false)
  PilotcgUnmanagedJobs = "all, since the startd makes their cgroups. Observe with --mode polling"
else
  USER_JOB_WRAPPER = {scripts}/job-wrapper
endif
"""

_ENFORCING = """
# pilotcg makes the payloads' cgroups, so HTCondor must not.
BASE_CGROUP =
CREATE_CGROUP_WITHOUT_ROOT = false
CGROUP_ALL_DAEMONS = false

# Keep away jobs that were just sent back. The negotiator never sees a job's id, so such a job is known by its
# last claim. One that can never run here is known by its request, once it has been sent back from elsewhere too.
# What is behind eval() does not give each job an autocluster of its own.
# No test may fail only once a slot is claimed: the startd of HTCondor 23.9 crashes on that.
PILOTCG_JOB_ID = eval("TARGET.GlobalJobId")
PILOTCG_IS_BARRED = ( \\
  stringListMember(substr(TARGET.LastPublicClaimId ?: "none", -{claim_key}), MY.PilotcgBarredClaims, ",") =?= true || \\
  (TARGET.NumShadowStarts > 1 && \\
    stringListMember(string(int(TARGET.RequestMemory)), MY.PilotcgBarredRequests, ",")) =?= true || \\
  stringListMember($(PILOTCG_JOB_ID), MY.PilotcgBarredJobs, ",") =?= true)
# A schedd reuses a claim by the ad that came with it, which knows of no later bar. So a job that has left this
# pilot since then must go through the negotiator. SlotEval fails everywhere but in the startd.
PILOTCG_AD_IS_TOO_OLD = eval("isError(SlotEval(MY.Name, true)) && \\
  TARGET.JobStatus == 1 && TARGET.EnteredCurrentStatus >= MY.MyCurrentTime && \\
  splitSlotName(TARGET.LastRemoteHost)[1] == splitSlotName(MY.Name)[1]") =?= true
# Overbooking makes room for more jobs, never for a larger one.
PILOTCG_CAN_HOLD = (TARGET.RequestMemory <= {largest}) =!= false
# The claim is the booking, so only a slot that has none asks for room.
PILOTCG_HAS_ROOM = MY.State == "Claimed" || MY.DynamicSlot =?= true || ( \\
  MY.PilotcgAdmitting =!= false && (TARGET.RequestMemory <= MY.PilotcgPoolUnbooked + {extra}) =!= false)
START = ($(START)) && {healthy}($(PILOTCG_CAN_HOLD)) && ($(PILOTCG_HAS_ROOM)) && \\
  !$(PILOTCG_IS_BARRED) && !($(PILOTCG_AD_IS_TOO_OLD))

# Only a startd whose resources are in one partitionable slot can follow a factor that changes.
# glideinWMS numbers the slots that GLIDEIN_Resource_Slots adds from type 3.
PILOTCG_HAS_ONE_SLOT = $(NUM_SLOTS_TYPE_2:0) == 0 && ifThenElse($(NUM_SLOTS_TYPE_1:0) > 0, \\
  $(NUM_SLOTS_TYPE_1:0) == 1 && $(SLOT_TYPE_1_PARTITIONABLE:false), \\
  $(NUM_SLOTS:1) == 1 && $(SLOT_TYPE_0_PARTITIONABLE:true))
if $INT(PILOTCG_HAS_ONE_SLOT)
{one_slot}else
  MEMORY = {fixed_memory}
  STARTD_CRON_PILOTCG_ARGS = {fixed_slots}
endif
MEMORY = $(MEMORY) + $(EXTRA_MEMORY_MB:0)
"""

_ONE_SLOT = """\
# The allocation times pool.overbook, or times the most that auto may reach.
MEMORY = {memory}
{cores}
# What slot 1 can give to new claims. The startd's own books are never behind, even when many jobs match at once.
PILOTCG_OTHER_SLOTS_MEMORY = ($(NUM_SLOTS_TYPE_3:0) > 0) * (MY.TotalMemory - MY.TotalSlotMemory - {extra})
PilotcgFreeMemory = (MY.PilotcgAdmitting =!= false) * max({{0, min({{MY.Memory, \\
  int((MY.PilotcgPoolForSlots ?: {bookable}) * {memory_factor}) - $(PILOTCG_OTHER_SLOTS_MEMORY) - \\
  (MY.TotalSlotMemory - MY.Memory)}})}})
PilotcgFreeCpus = max({{0, min({{MY.Cpus, \\
  (MY.PilotcgPoolBookableCpus ?: {bookable_cpus}) - (MY.TotalSlotCpus - MY.Cpus)}})}})
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgFreeMemory PilotcgFreeCpus
# A job that pilotcg will not manage gets no overbooked memory.
PILOTCG_IS_UNMANAGED = TARGET.WantDocker =?= true || TARGET.JobUniverse =?= 13 || \\
  (TARGET.WantDockerImage =?= true && MY.HasDocker =?= true)
PILOTCG_CAN_BOOK = MY.PartitionableSlot =!= true || MY.SlotID != 1 || ( \\
  TARGET.RequestMemory <= MY.PilotcgFreeMemory && TARGET.RequestCpus <= MY.PilotcgFreeCpus && \\
  (!($(PILOTCG_IS_UNMANAGED)) || MY.TotalSlotMemory - MY.Memory + TARGET.RequestMemory <= {allocation}))
START = ($(START)) && ($(PILOTCG_CAN_BOOK))
# A booking is taken back between two jobs, so that none is turned away.
CLAIM_WORKLIFE = ifThenElse((MY.DynamicSlot && MY.PilotcgEndsClaim) =?= true, 0, $(CLAIM_WORKLIFE))

STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) PILOTCG_OFFER
STARTD_CRON_PILOTCG_OFFER_EXECUTABLE = {scripts}/startd-offer
STARTD_CRON_PILOTCG_OFFER_MODE = OneShot
STARTD_CRON_PILOTCG_OFFER_PREFIX =
# With its cache of expressions, the startd would send references in place of that job's numbers.
STARTD.ENABLE_CLASSAD_CACHING = false
"""

_CORES = """\
# The cores times pool.overbook_cpus, likewise. glideinWMS builds its slot from this name.
GLIDEIN_CPUS = {most}
NUM_CPUS = $(GLIDEIN_CPUS) + $(EXTRA_SLOTS_NUM:0) + $(EXTRA_CPUS_NUM:0)
START = ($(START)) && (MY.SlotID != 1 || (TARGET.RequestCpus <= {widest}) =!= false)
"""

_HOLD = """
# htcondor.on_memory_limit: hold
PILOTCG_HOLD = ((MY.PilotcgHoldJob == $(PILOTCG_JOB_ID)) =?= true)
PREEMPT = $(PILOTCG_HOLD) || ($(PREEMPT:false))
WANT_HOLD = $(PILOTCG_HOLD) || ($(WANT_HOLD:false))
WANT_SUSPEND = !$(PILOTCG_HOLD) && ($(WANT_SUSPEND:false))
WANT_HOLD_REASON = ifThenElse($(PILOTCG_HOLD), MY.PilotcgHoldReason, $(WANT_HOLD_REASON:undefined))
WANT_HOLD_SUBCODE = ifThenElse($(PILOTCG_HOLD), 102, $(WANT_HOLD_SUBCODE:undefined))
MAXJOBRETIREMENTTIME = ifThenElse($(PILOTCG_HOLD), 0, $(MAXJOBRETIREMENTTIME:0))
"""

# The startd keeps its books in an ad of its own, and builds a fresh copy for everyone else. Only copies may take
# these attributes, or they would refer to themselves. This test cannot hold for the own ad, which SlotEval reads.
_IS_A_COPY = 'isUndefined(TARGET.CLAIM_WORKLIFE) && SlotEval("slot1", !isUndefined(CLAIM_WORKLIFE))'
# As the startd sends a copy, it replaces each SlotEval with its value, so readers get plain numbers.
OFFER_ADS = f"""\
SlotMergeConstraint = {_IS_A_COPY} && SlotID == 1 && PartitionableSlot
Memory = SlotEval("slot1", PilotcgFreeMemory)
Cpus = SlotEval("slot1", PilotcgFreeCpus)
TotalSlotMemory = SlotEval("slot1", TotalSlotMemory - Memory + PilotcgFreeMemory)
TotalSlotCpus = SlotEval("slot1", TotalSlotCpus - Cpus + PilotcgFreeCpus)
- slot
SlotMergeConstraint = {_IS_A_COPY}
TotalMemory = SlotEval("slot1", TotalMemory - Memory + PilotcgFreeMemory)
TotalCpus = SlotEval("slot1", TotalCpus - Cpus + PilotcgFreeCpus)
- machine
"""


def render(scripts: str, status: Status, policy: Policy, memory_factor: float) -> str:
    text = _COMMON.format(scripts=scripts, label=label.fixed_part(status, policy.factors))
    if policy.observe:
        moves_jobs = status["pool"]["cgroup"] is not None
        wrapper = _WRAPPER_UNLESS_THE_STARTD_LIMITS_JOBS if moves_jobs else _WRAPPER
        return text + wrapper.format(scripts=scripts)
    hold = _HOLD if policy.on_memory_limit == "hold" else ""
    return text + _WRAPPER.format(scripts=scripts) + _enforcing(scripts, status, policy, memory_factor) + hold


def _enforcing(scripts: str, status: Status, policy: Policy, memory_factor: float) -> str:
    pool = status["pool"]
    # Root's manager books no more than the policy allows, whatever slots the pilot adds.
    extra = "0" if status["mode"] == "admin" else "$(EXTRA_MEMORY_MB:0)"
    books_cores = "pool.overbook_cpus" in status["policy"]
    most = max(1, int(pool["cpus"] * policy.most_overbook_cpus + 0.01))
    sure = max(1, int(pool["cpus"] * (policy.overbook_cpus or 1) + 0.01))
    share = pool["most_bookable"] / policy.most_overbook / MIB
    certain = share * (policy.overbook or 1)
    one_slot = _ONE_SLOT.format(
        scripts=scripts,
        memory=round(pool["most_bookable"] // MIB * memory_factor),
        memory_factor=memory_factor,
        bookable=int(certain),
        allocation=pool["allocation"] // MIB,
        extra=extra,
        cores=_CORES.format(most=most, widest=math.ceil(pool["cpus"])) if books_cores else "",
        bookable_cpus=sure if books_cores else "MY.TotalSlotCpus",
    )
    return _ENFORCING.format(
        claim_key=CLAIM_KEY_LENGTH,
        largest=min(pool["allocation"], policy.memory_max or pool["allocation"]) // MIB,
        extra=extra,
        healthy="" if policy.on_failure == "run_unmanaged" else "MY.PilotcgHealthy =!= false && ",
        one_slot=one_slot,
        fixed_memory=round(int(certain + 0.01) * memory_factor),
        fixed_slots=FIXED_SLOTS,
    )
