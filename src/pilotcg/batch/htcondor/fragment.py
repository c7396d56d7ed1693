"""The text that configures a startd for one run of one pilot.

A startd's slots are fixed when it starts, and reconfiguring a glidein cuts its claims off from their broker.
So a partitionable slot is made as large as the pilot may ever book, and two things hold it to what can be booked
now: START, and the `offer` ad, which replaces its free Memory and Cpus in what the startd tells others.
"""

from __future__ import annotations

import math
import re

from pilotcg.base.units import MIB
from pilotcg.batch.htcondor.ads import literal
from pilotcg.batch.htcondor.cron import FIXED_SLOTS
from pilotcg.batch.htcondor.observed import HISTORY_VARIABLE
from pilotcg.policy.keys import Policy
from pilotcg.wire import label
from pilotcg.wire.documents import Status

_SUPERVISORS_MIB = 20  # resident, with its witnesses
# A line that sets one of the pool's knobs, with the lines that continue it
_POOLS_SETTING = re.compile(r"(?mi)^( *)(?!\w*pilotcg)(\w+)( =(?:.*\\\n)*.*\n)")

_COMMON = """\
# Written by `pilotcg htcondor configure`, for one run of one pilot.

STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) PILOTCG
STARTD_CRON_PILOTCG_EXECUTABLE = {scripts}/startd-cron
STARTD_CRON_PILOTCG_MODE = WaitForExit
STARTD_CRON_PILOTCG_PERIOD = 5s
STARTD_CRON_PILOTCG_PREFIX =
STARTD_CRON_PILOTCG_ARGS = $(GLIDEIN_ToDie:0) $(GLIDEIN_ToRetire:0)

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

_HISTORY = f"""
# No supervisor stays with an observed job, so the cron job reads how it ended.
if ! defined STARTD_HISTORY
  STARTD_HISTORY = $(LOG)/startd_history
endif
STARTD_CRON_PILOTCG_ENV = "'{HISTORY_VARIABLE}=$(STARTD_HISTORY)'"
"""

_ENFORCING = """
# pilotcg makes the payloads' cgroups, so HTCondor must not.
BASE_CGROUP =
CREATE_CGROUP_WITHOUT_ROOT = false
CGROUP_ALL_DAEMONS = false

# What is behind eval() does not give each job in the pool an autocluster of its own.
# No test may fail only once a slot is claimed: the startd of HTCondor 23.9 crashes on that.
# A schedd reuses a claim by the ad that came with it, which knows of no later bar. So a job that has left this
# pilot since then must go through the negotiator. SlotEval fails everywhere but in the startd.
PILOTCG_AD_IS_TOO_OLD = MY.PartitionableSlot =?= true ? false : eval("isError(SlotEval(MY.Name, true)) && \\
  TARGET.JobStatus == 1 && TARGET.EnteredCurrentStatus >= MY.MyCurrentTime && \\
  splitSlotName(TARGET.LastRemoteHost)[1] == splitSlotName(MY.Name)[1]") =?= true
PILOTCG_ASKED_MEMORY = TARGET.RequestMemory
PILOTCG_ASKED_CPUS = TARGET.RequestCpus
# Overbooking makes room for more jobs, never for a larger one.
PILOTCG_LARGEST = {largest}
# The claim is the booking, so only a slot that has none asks for room.
PILOTCG_MOST_MEMORY = $(PILOTCG_LARGEST), (MY.State == "Claimed" || MY.DynamicSlot =?= true) ? $(PILOTCG_LARGEST) : \\
  MY.PilotcgAdmitting =?= false ? -1 : ((MY.PilotcgPoolUnbooked + {extra}) ?: $(PILOTCG_LARGEST))
PilotcgMostMemory = min({{$(PILOTCG_MOST_MEMORY)}})
# In each cycle a negotiator follows every reference in every ad, so what a job asks for is named only once.
# In a full pool most jobs are too wide for most slots, and that is the cheapest test.
PilotcgAccepts = (MY.PartitionableSlot =!= true || TARGET.RequestCpus <= MY.Cpus) =!= false && {healthy}\\
  ($(PILOTCG_ASKED_MEMORY) <= MY.PilotcgMostMemory) =!= false && \\
  MY.PilotcgIsBarred =!= true && !($(PILOTCG_AD_IS_TOO_OLD))
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgMostMemory PilotcgAccepts
START = ($(START)) && MY.PilotcgAccepts

# Only a startd whose resources are in one partitionable slot can follow a factor that changes.
# glideinWMS numbers the slots that GLIDEIN_Resource_Slots adds from type 3.
PILOTCG_HAS_ONE_SLOT = $(NUM_SLOTS_TYPE_2:0) == 0 && ifThenElse($(NUM_SLOTS_TYPE_1:0) > 0, \\
  $(NUM_SLOTS_TYPE_1:0) == 1 && $(SLOT_TYPE_1_PARTITIONABLE:false), \\
  $(NUM_SLOTS:1) == 1 && $(SLOT_TYPE_0_PARTITIONABLE:true))
if $INT(PILOTCG_HAS_ONE_SLOT)
{one_slot}else
  MEMORY = {fixed_memory}
  STARTD_CRON_PILOTCG_ARGS = $(STARTD_CRON_PILOTCG_ARGS) {fixed_slots}
endif
if defined EXTRA_MEMORY_MB
  MEMORY = $(MEMORY) + $(EXTRA_MEMORY_MB)
endif

# For the schedds' switches. no-overbooking.config reads what this slot can give within the pilot's real size.
PilotcgRealMemoryLeft = {real_memory}
PilotcgRealCpusLeft = {real_cpus}
# With no-limits.config, a schedd copies this into each job that it starts.
PilotcgUnlimitedAt = time()
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgRealMemoryLeft PilotcgRealCpusLeft PilotcgUnlimitedAt

# The pool's rules see a job's memory without its supervisor's, and a job that was killed at its limit as above it.
MEMORY_USAGE_METRIC = max({{1, ($(MEMORY_USAGE_METRIC)) - {supervisor}, MY.ChirpPilotcgMemoryUsage ?: 0}})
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
PILOTCG_IS_MAIN_SLOT = (MY.PartitionableSlot =?= true && MY.SlotID == 1)
PILOTCG_MOST_MEMORY = $(PILOTCG_MOST_MEMORY), $(PILOTCG_IS_MAIN_SLOT) ? MY.PilotcgFreeMemory : $(PILOTCG_LARGEST)
PILOTCG_MAIN_SLOT_TAKES = (!($(PILOTCG_IS_UNMANAGED)) || \\
  MY.TotalSlotMemory - MY.Memory + TARGET.RequestMemory <= {allocation})
PilotcgAccepts = $(PilotcgAccepts) && (!$(PILOTCG_IS_MAIN_SLOT) || $(PILOTCG_MAIN_SLOT_TAKES))
{classes}# A booking is taken back between two jobs, so that none is turned away.
CLAIM_WORKLIFE = ifThenElse((MY.DynamicSlot && MY.PilotcgEndsClaim) =?= true, 0, $(CLAIM_WORKLIFE))

STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) PILOTCG_OFFER
STARTD_CRON_PILOTCG_OFFER_EXECUTABLE = {scripts}/startd-offer
STARTD_CRON_PILOTCG_OFFER_MODE = OneShot
STARTD_CRON_PILOTCG_OFFER_PREFIX =
# With its cache of expressions, the startd would send references in place of that job's numbers.
STARTD.ENABLE_CLASSAD_CACHING = false
"""

_CLASSES = """\
# With auto, the cron job's PilotcgTakes says which jobs there is room for. It is written in these terms.
PilotcgCpusSpare = MY.PilotcgFreeCpus - $(PILOTCG_ASKED_CPUS)
PilotcgMemorySpare = MY.PilotcgFreeMemory - $(PILOTCG_ASKED_MEMORY)
PilotcgMayBeExtra = TARGET.LastJobStatus =!= 2 && TARGET.PilotcgGuaranteed =!= true
PilotcgJobsKind = strcat(TARGET.Owner, "/", quantize(TARGET.RequestMemory, 128), "/", TARGET.RequestCpus, "/"{name})
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgCpusSpare PilotcgMemorySpare PilotcgMayBeExtra PilotcgJobsKind
PILOTCG_MAIN_SLOT_TAKES = $(PILOTCG_MAIN_SLOT_TAKES) && MY.PilotcgTakes =!= false
"""

_CORES = """\
# The cores times pool.overbook_cpus, likewise. glideinWMS builds its slot from this name.
GLIDEIN_CPUS = {most}
PILOTCG_CPUS = $(GLIDEIN_CPUS) + $(EXTRA_SLOTS_NUM:0) + $(EXTRA_CPUS_NUM:0)
# A slot type that names this needs a plain number.
NUM_CPUS = $INT(PILOTCG_CPUS)
# A job that takes as many cores as its slot offers is asked again, with the most that one job can have.
PILOTCG_WIDEST = min({{{widest}, MY.PartitionableSlot =?= true ? MY.PilotcgFreeCpus : MY.Cpus}})
PILOTCG_IS_TOO_WIDE = (MY.SlotID == 1 && min({{MY.Cpus, TARGET.RequestCpus}}) > $(PILOTCG_WIDEST)) =?= true
# That is slow, so it is done only in a slot that offers more than that.
PilotcgAskedCpus = $(PILOTCG_IS_TOO_WIDE) ? {asked_cpus} : TARGET.RequestCpus
PilotcgAskedMemory = $(PILOTCG_IS_TOO_WIDE) ? {asked_memory} : TARGET.RequestMemory
PilotcgMostCpus = MY.SlotID != 1 ? undefined : MY.PartitionableSlot =?= true ? $(PILOTCG_WIDEST) : {widest}
STARTD_ATTRS = $(STARTD_ATTRS) PilotcgAskedCpus PilotcgAskedMemory PilotcgMostCpus
PILOTCG_ASKED_CPUS = MY.PilotcgAskedCpus
PILOTCG_ASKED_MEMORY = MY.PilotcgAskedMemory
PilotcgAccepts = $(PilotcgAccepts) && (MY.PilotcgAskedCpus <= MY.PilotcgMostCpus) =!= false
PILOTCG_OFFERED = min({{{widest}, TARGET.PilotcgFreeCpus}})
# The schedd of HTCondor 23.9 sends only the numbers that the job came to. Others that are too large never match.
MODIFY_REQUEST_EXPR_REQUESTCPUS = (TARGET.SlotID == 1 && RequestCpus > $(PILOTCG_OFFERED)) =?= true ? \\
  min({{{widest}, {given_cpus}}}) : ($(MODIFY_REQUEST_EXPR_REQUESTCPUS))
MODIFY_REQUEST_EXPR_REQUESTMEMORY = min({{$(PILOTCG_LARGEST), $(MODIFY_REQUEST_EXPR_REQUESTMEMORY)}})
"""

_HOLD = """
# An ended job is suspended for a moment, which sends its attributes home, and is then taken off its slot.
PILOTCG_HAS_ENDED = ((MY.PilotcgHoldJob == eval("TARGET.GlobalJobId")) =?= true)
PILOTCG_HOLD = ($(PILOTCG_HAS_ENDED) && MY.PilotcgHoldIsDue =?= true)
WANT_SUSPEND = ifThenElse($(PILOTCG_HAS_ENDED), !$(PILOTCG_HOLD), $(WANT_SUSPEND:false))
SUSPEND = ifThenElse($(PILOTCG_HAS_ENDED), !$(PILOTCG_HOLD), $(SUSPEND:false))
CONTINUE = $(PILOTCG_HAS_ENDED) || ($(CONTINUE:true))
PREEMPT = ifThenElse($(PILOTCG_HAS_ENDED), $(PILOTCG_HOLD), $(PREEMPT:false))
WANT_HOLD = $(PILOTCG_HAS_ENDED) || ($(WANT_HOLD:false))
WANT_HOLD_REASON = ifThenElse($(PILOTCG_HAS_ENDED), MY.PilotcgHoldReason, $(WANT_HOLD_REASON:undefined))
WANT_HOLD_SUBCODE = ifThenElse($(PILOTCG_HAS_ENDED), MY.PilotcgHoldSubCode, $(WANT_HOLD_SUBCODE:undefined))
MAXJOBRETIREMENTTIME = ifThenElse($(PILOTCG_HOLD), 0, $(MAXJOBRETIREMENTTIME:0))
# This startd can also send a job back with a reason. An older one leaves that to the wrapper's error file.
if version >= 25.14
  PilotcgStartdVacates = true
  STARTD_ATTRS = $(STARTD_ATTRS) PilotcgStartdVacates
endif
"""

# The startd keeps its books in an ad of its own, and builds a fresh copy for everyone else. Only copies may take
# these attributes, or they would refer to themselves. This test cannot hold for the own ad, which SlotEval reads.
_IS_A_COPY = 'isUndefined(TARGET.CLAIM_WORKLIFE) && SlotEval("slot1", !isUndefined(CLAIM_WORKLIFE))'
# No job can be too wide for such a slot, so none has to be asked again.
_IS_NARROW = 'SlotEval("slot1", PilotcgPoolBookableCpus > 0 && PilotcgFreeCpus <= PilotcgCpus)'
# Most of a pool's slots are like this. Only early preemption gives one to another job, which stays within its booking.
_IS_TAKEN = 'DynamicSlot && Activity == "Busy" && RetirementTimeRemaining > 0'
_BARS_NOBODY = 'SlotEval("slot1", PilotcgHealthy && PilotcgBarredJobs == "")'
# As the startd sends a copy, it replaces each SlotEval with its value, so readers get plain numbers.
# In a copy, what is free is then simply Memory and Cpus, which spares a negotiator the formulas.
OFFER_ADS = f"""\
SlotMergeConstraint = {_IS_A_COPY} && SlotID == 1 && PartitionableSlot
Memory = SlotEval("slot1", PilotcgFreeMemory)
Cpus = SlotEval("slot1", PilotcgFreeCpus)
TotalSlotMemory = SlotEval("slot1", TotalSlotMemory - Memory + PilotcgFreeMemory)
TotalSlotCpus = SlotEval("slot1", TotalSlotCpus - Cpus + PilotcgFreeCpus)
PilotcgFreeMemory = MY.Memory
PilotcgFreeCpus = MY.Cpus
PilotcgMostMemory = SlotEval("slot1", PilotcgMostMemory)
- slot
SlotMergeConstraint = {_IS_A_COPY} && SlotID == 1 && PartitionableSlot && {_IS_NARROW}
PilotcgAskedCpus = TARGET.RequestCpus
PilotcgAskedMemory = TARGET.RequestMemory
PilotcgMostCpus = SlotEval("slot1", ceiling(PilotcgCpus))
- narrow
SlotMergeConstraint = {_IS_A_COPY} && {_IS_TAKEN} && {_BARS_NOBODY}
PilotcgAccepts = true
- busy
SlotMergeConstraint = {_IS_A_COPY}
TotalMemory = SlotEval("slot1", TotalMemory - Memory + PilotcgFreeMemory)
TotalCpus = SlotEval("slot1", TotalCpus - Cpus + PilotcgFreeCpus)
- machine
"""


def _resized(attribute: str, cores: str) -> str:
    """In a job's scope: its attribute, had the slot only that many cores. WMAgent's go through RequestResizedCpus."""
    names = ("RequestResizedCpus", "RequestCpus", "RequestMemory")
    copies = "".join(f'"; {name} = ", size(unparse({name})) > 0 ? unparse({name}) : "0", ' for name in names)
    return f'eval(strcat("[Cpus = ", {cores}, "; TARGET = [Cpus = ", {cores}, "]", {copies}"].{attribute}"))'


def _cores(most: int, widest: int) -> str:
    def from_the_slot(attribute: str) -> str:
        pieces = f"evalInEachContext({_resized(attribute, '@')}, {{TARGET}})[0]".split("@")
        # If nothing of the job's were named outside the strings, the negotiator would work this out without a job.
        cores = ", min({$(PILOTCG_WIDEST), TARGET.RequestCpus}), "
        return f"eval(strcat({cores.join(map(literal, pieces))}))"

    return _CORES.format(
        most=most,
        widest=widest,
        asked_cpus=from_the_slot("RequestCpus"),
        asked_memory=from_the_slot("RequestMemory"),
        given_cpus=_resized("RequestCpus", "$(PILOTCG_OFFERED)"),
    )


def _really_left(resource: str, real: int, of_others: str) -> str:
    return (
        f"PartitionableSlot =?= true && SlotID == 1 ? {real} - TotalSlot{resource} + {resource} : {of_others}"
    )


def _label(status: Status, policy: Policy) -> str:
    """glideinWMS draws the glidein's end only after pilotcg has started."""
    started, planned = round(status["totals"]["started_at"]), round(status["pool"]["lifetime"] or 0)
    drawn = f"$(GLIDEIN_ToDie:0) - {started}"
    lifetime = f"{drawn} > 0 ? min({{{drawn}, {planned or drawn}}}) : {planned}"
    return label.fixed_part(status, policy.factors, f'", {lifetime}, "')


def render(scripts: str, status: Status, policy: Policy, memory_factor: float) -> str:
    """A daemon that has a knob under its own prefix, as in STARTD.START, ignores the plain one. So both are set."""
    with_prefix = r"\g<0>\1if defined $(SUBSYSTEM).\2\n\1  $(SUBSYSTEM).\2\3\1endif\n"
    return _POOLS_SETTING.sub(with_prefix, _settings(scripts, status, policy, memory_factor))


def _settings(scripts: str, status: Status, policy: Policy, memory_factor: float) -> str:
    text = _COMMON.format(scripts=scripts, label=_label(status, policy))
    if policy.observe:
        moves_jobs = status["pool"]["cgroup"] is not None
        wrapper = _WRAPPER_UNLESS_THE_STARTD_LIMITS_JOBS if moves_jobs else _WRAPPER
        return text + wrapper.format(scripts=scripts) + _HISTORY
    return (
        text + _WRAPPER.format(scripts=scripts) + _enforcing(scripts, status, policy, memory_factor) + _HOLD
    )


def _enforcing(scripts: str, status: Status, policy: Policy, memory_factor: float) -> str:
    pool = status["pool"]
    # Root's manager books no more than the policy allows, whatever slots the pilot adds.
    extra = "0" if status["mode"] == "admin" else "$(EXTRA_MEMORY_MB:0)"
    books_cores = policy.overbook_cpus is not None
    most = max(1, int(pool["cpus"] * (policy.most_overbook_cpus or 1) + 0.01))
    sure = max(1, int(pool["cpus"] + 0.01)) if policy.learns_cpus else most
    share = pool["most_bookable"] / policy.most_overbook / MIB
    certain = share * policy.sure_overbook
    real = round(share * memory_factor)
    of_others = f'SlotType == "Static" ? Memory * {real} / TotalMemory : Memory'
    one_slot = _ONE_SLOT.format(
        scripts=scripts,
        memory=round(pool["most_bookable"] // MIB * memory_factor),
        memory_factor=memory_factor,
        bookable=int(certain),
        allocation=pool["allocation"] // MIB,
        extra=extra,
        classes=_CLASSES.format(name=f', TARGET.{policy.kind} ?: ""' if policy.kind else "")
        if policy.is_learning
        else "",
        cores=_cores(most, math.ceil(pool["cpus"])) if books_cores else "",
        bookable_cpus=sure if books_cores else "MY.TotalSlotCpus",
    )
    return _ENFORCING.format(
        largest=min(pool["allocation"], policy.memory_max or pool["allocation"]) // MIB,
        extra=extra,
        healthy="" if policy.on_failure == "run_unmanaged" else "MY.PilotcgHealthy =!= false && ",
        one_slot=one_slot,
        fixed_memory=round(int(certain + 0.01) * memory_factor),
        fixed_slots=FIXED_SLOTS,
        real_memory=_really_left("Memory", real, of_others),
        real_cpus=_really_left("Cpus", math.ceil(pool["cpus"]), "Cpus") if books_cores else "Cpus",
        supervisor=_SUPERVISORS_MIB,
    )
