"""The HTCondor job that `pilotcg run` wraps: what it asks for, and how its owner is told the outcome."""

from __future__ import annotations

import os
import time

from pilotcg.base.units import MIB
from pilotcg.batch.base import Job
from pilotcg.batch.htcondor.ads import Ad, Expression
from pilotcg.batch.htcondor.chirp import Chirp, split_value
from pilotcg.linux import proc
from pilotcg.wire.protocol import ID_VARIABLE
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, should_run_again

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.batch.base import Option
    from pilotcg.wire.documents import OnMemoryLimit, Report

_ATTRIBUTES: dict[Option, str] = {
    "warn_signal": "PilotcgWarnSignal",
    "warn_target": "PilotcgWarnTarget",
    "on_warning": "PilotcgOnWarning",
    "salvage": "PilotcgSalvage",
}
_CLAIM_KEY_LENGTH = 24  # a claim's id ends with its startd's start time and a serial number
_OVER_ITS_MEMORY = 102  # the subcode of HTCondor's own policy for that
_VACATE_INSTEAD = -1102  # from -1000 down, the job is not held but goes back to its queue
_SALVAGE_PARTS, _MOST_LOST_RUNS = 16, 20
_NEWLINE = "\N{SYMBOL FOR NEWLINE}"  # a schedd refuses a value that has a real one
# A hold may hang on the outcome of a killed job, so the starter gets longer to take that one.
_CHIRP_SECONDS_AFTER_EXIT, _CHIRP_SECONDS_AFTER_KILL = 0.5, 2.0


def in_mib(size: int | None) -> int | None:
    return None if size is None else -(-size // MIB)


def factors_in(machine: Ad) -> dict[str, object]:
    """The factors that were in force when the slot's job started, as attributes of that job."""
    return {
        f"ChirpPilotcg{name}": machine.positive_number(f"Pilotcg{name}")
        for name in ("Overbook", "OverbookCpus")
    }


class HTCondorJob(Job):
    def __init__(self, pilots_job_ad: str | None, *, is_certain: bool) -> None:
        job, machine = Ad.named_by("_CONDOR_JOB_AD"), Ad.named_by("_CONDOR_MACHINE_AD")
        memory = machine.positive_number("Memory") or job.positive_number("RequestMemory")
        self.memory = int(memory * MIB) if memory else None
        self.cpus = machine.positive_number("Cpus") or job.positive_number("RequestCpus")
        self.joins = _running_job()

        # A pilot without a startd has its own job's ads, and a nested `run` has its payload's.
        is_pilot = pilots_job_ad is not None and os.environ.get("_CONDOR_JOB_AD") == pilots_job_ad
        speaks_for_job = not self.joins and (is_certain or not (is_pilot or ID_VARIABLE in os.environ))
        self.sets_environment = "_CONDOR_JOB_AD" in os.environ and not is_pilot
        ads_directory = os.path.dirname(os.environ.get("_CONDOR_JOB_AD", ""))
        if scratch := os.environ.get("_CONDOR_SCRATCH_DIR"):  # this may be its path inside a container
            self.sandbox = scratch if os.path.isdir(scratch) else ads_directory
        self._ad = job if speaks_for_job else Ad()
        self.own_request = int((self._ad.positive_number("RequestMemory") or 0) * MIB) or None
        self.id = self._ad.string("GlobalJobId")
        self.owner = self._ad.string("Owner")
        self.claim = (self._ad.string("PublicClaimId") or "")[-_CLAIM_KEY_LENGTH:] or None
        self.slot = machine.string("Name") if self.id else None
        self.is_claimed = is_certain and self.slot is not None
        has_run_before = (self._ad.positive_number("NumShadowStarts") or 0) > 1
        self.needs_guarantee = has_run_before or self._ad.is_true("PilotcgGuaranteed")
        # The copy stays in the ad after the switch is undone, so it counts only for the run that it was made for.
        unlimited_at, began = map(
            self._ad.positive_number, ("MachineAttrPilotcgUnlimitedAt0", "JobCurrentStartDate")
        )
        self.is_unlimited = bool(unlimited_at and began and abs(unlimited_at - began) <= 1)
        self.checkpoint_status = _checkpoint_status(self._ad)
        cluster, process = self._ad.text("ClusterId"), self._ad.text("ProcId")
        self.name = f"{cluster}.{process}" if cluster and process else None

        environment = os.environ if speaks_for_job else {}
        self._error_file = environment.get("_CONDOR_WRAPPER_ERROR_FILE")
        if self._error_file and not _is_in(self._error_file, self.sandbox, ads_directory):
            self._error_file = None
        updates_at_once = job.is_true("WantIOProxy") or job.is_true("WantRemoteUpdates")
        config = environment.get("_CONDOR_CHIRP_CONFIG")
        self._chirp = Chirp(config, at_once=updates_at_once) if config else None
        self._startd_can_vacate = machine.is_true("PilotcgStartdVacates")
        self._has_written_error, self._machine = False, machine

    def salvage_within(self) -> str:
        is_starters_word = self.sandbox and proc.status(os.getppid()).get("Name") == "condor_starter"
        return os.path.realpath(self.sandbox or "") if is_starters_word else super().salvage_within()

    def option(self, name: Option) -> str | None:
        return self._ad.text(_ATTRIBUTES[name])

    def attribute(self, name: str) -> str | None:
        return self._ad.text(name)

    def evaluate(self, expression: str) -> float | None:
        from pilotcg.batch.htcondor import expressions

        return expressions.evaluate(expression, self._ad) if self.id else None

    def note_warnings(self, count: int) -> None:
        self._update(Warnings=count)

    def note_stall(self, is_stalled: bool, detail: str) -> None:
        since = int(time.time()) if is_stalled else None
        self._update(StallReason=detail, StalledAt=since, Stalled=is_stalled)

    def _update(self, **attributes: object) -> None:
        if self._chirp:
            self._chirp.publish_in_background({f"ChirpPilotcg{name}": v for name, v in attributes.items()})

    def _losses(self, report: Report) -> dict[str, object]:
        """Over all the job's runs. The time in a run's label tells `fleet` which pilot it was lost in."""
        is_lost = report["outcome"] in LOST_TO_A_SHORTAGE
        seconds_lost = 0 if report["checkpointed"] else round(report["cpu_seconds"] or 0)
        this_run = {"ChirpPilotcgEvictions": 1, "ChirpPilotcgCpuSecondsLost": seconds_lost}
        runs = (self._ad.string("ChirpPilotcgLostRuns") or "").split()
        label = (self._ad.string("MachineAttrPilotcgPilot0") or "").split("|")
        if report["outcome"] not in ("exited", "signaled") and not report["checkpointed"]:
            runs += [f"{began}:{report['outcome']}" for began in label[8:9]]
        return {
            **{
                name: int(self._ad.positive_number(name) or 0) + more * is_lost
                for name, more in this_run.items()
            },
            "ChirpPilotcgLostRuns": " ".join(runs[-_MOST_LOST_RUNS:]),
        }

    def _publish(self, report: Report) -> None:
        outcome = report["outcome"]
        if self._chirp:
            attributes: dict[str, object] = {
                "ChirpPilotcgOutcome": outcome,
                "ChirpPilotcgReason": report["message"],
                "ChirpPilotcgPeakMemory": in_mib(report["memory"]["peak"]),
                "ChirpPilotcgWarnings": report["warnings"],
                "ChirpPilotcgStalled": outcome == "stalled",
                "ChirpPilotcgStallKind": report["stall_kind"],
                "ChirpPilotcgClass": report["class"],
                "ChirpPilotcgKind": report["kind"],
                "ChirpPilotcgCpuWaitSeconds": report["cpu_wait_seconds"],
                **factors_in(self._machine),
                **self._losses(report),
            }
            # Without a new suggestion, that of an earlier run stands.
            if report["suggested_request"] and report["memory"]["limit"]:
                attributes["ChirpPilotcgSuggestedMemory"] = in_mib(report["suggested_request"])
            if report["cause"] == "own_limit":  # it wanted more than that
                attributes["ChirpPilotcgMemoryUsage"] = self._in_this_run(report["memory"]["limit"] or 0)
            seconds = _CHIRP_SECONDS_AFTER_KILL if report["cause"] else _CHIRP_SECONDS_AFTER_EXIT
            self._chirp.publish(attributes, seconds)

    def conclude(self, report: Report, *, is_jobs_fault: bool) -> None:
        self._publish(report)
        outcome = report["outcome"]
        # The starter uploads no checkpoint if it finds the error file, and runs such a job again by itself.
        if report["checkpointed"] or is_jobs_fault:
            return
        goes_back = should_run_again(report) or outcome == "refused"
        if self._error_file and goes_back and not os.path.lexists(self._error_file):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(self._error_file, flags, 0o644), "w", errors="backslashreplace") as file:
                # The starter puts "The job wrapper failed to execute the job:" before this.
                aside = "(no, it ran) " if outcome != "refused" else ""
                file.write(f"{aside}pilotcg: {outcome}: {report['message']}\n")
            self._has_written_error = True

    def _in_this_run(self, limit: int) -> Expression:
        """A chirped attribute outlives its run, and must not get the next one held.

        In a larger slot it lasts until the job has started, so that a request which was scaled from it stays as matched.
        """
        run, mib = int(self._ad.positive_number("NumShadowStarts") or 1), limit // MIB
        starts = int(self._ad.positive_number("NumJobStarts") or 0) + 1
        is_still_needed = (
            f"((TARGET.Memory ?: MemoryProvisioned) > {mib} && NumJobStarts <= {starts}) =?= true"
        )
        return Expression(f"ifThenElse(NumShadowStarts <= {run} || {is_still_needed}, {mib + 1}, 0)")

    def hold_subcode(self, report: Report, on_memory_limit: OnMemoryLimit) -> int | None:
        if not (self.id and self.slot and self._error_file) or report["checkpointed"]:
            return None
        if report["outcome"] == "memory_limit":
            return _OVER_ITS_MEMORY if on_memory_limit == "hold" and not self._handles_it_itself() else None
        has_run = self._has_written_error and report["outcome"] in (*LOST_TO_A_SHORTAGE, "stalled")
        return _VACATE_INSTEAD if has_run else None

    def can_be_taken_off(self, subcode: int) -> bool:
        return subcode != _VACATE_INSTEAD or self._startd_can_vacate

    def _handles_it_itself(self) -> bool:
        """Whether the job's own rules act on the outcome at its exit. A missing output file would get it held first."""
        rules = self._ad.expression("OnExitHold") + self._ad.expression("OnExitRemove")
        outputs = filter(None, map(str.strip, (self._ad.string("TransferOutput") or "").split(",")))
        has_outputs = all(os.path.exists(os.path.join(self.sandbox or ".", name)) for name in outputs)
        return "chirppilotcg" in rules.lower() and has_outputs

    def note_salvage(self, tails: str) -> None:
        if self._chirp:
            parts = split_value(tails.replace("\n", _NEWLINE))[-_SALVAGE_PARTS:]
            named: dict[str, object] = {f"ChirpPilotcgSalvage{n}": part for n, part in enumerate(parts)}
            whole = Expression(f'replaceAll("{_NEWLINE}", strcat({", ".join(named)}), formatTime(0, "%n"))')
            self._chirp.publish({**named, "ChirpPilotcgSalvage": whole}, _CHIRP_SECONDS_AFTER_KILL)

    def note_taken_off(self) -> None:
        if self._error_file and self._has_written_error:
            os.unlink(self._error_file)


def _checkpoint_status(job: Ad) -> int | None:
    if not job.is_true("WantFTOnCheckpoint"):
        return None
    if job.is_true("SuccessCheckpointExitBySignal"):
        return -min(int(job.positive_number("SuccessCheckpointExitSignal") or 0), 64)
    return int(job.positive_number("SuccessCheckpointExitCode") or 0) % 256


def _is_in(path: str, *directories: str | None) -> bool:
    return os.path.realpath(os.path.dirname(path)) in [os.path.realpath(each) for each in directories if each]


def _running_job() -> int | None:
    """For condor_ssh_to_job, the wrapper of the job to join: it has the same starter, and the same ad.

    A restarted job's old pids are dead.
    """
    own_ad = f"_CONDOR_JOB_AD={os.environ.get('_CONDOR_JOB_AD')}"
    words = os.environ.get("_CONDOR_JOB_PIDS", "").split()
    for pid in {int(word) for word in words if word.isdecimal() and len(word) < 8} - {os.getpid()}:
        found = proc.stat(pid)
        if found and not found.ended and found.parent == os.getppid() and own_ad in proc.environment(pid):
            return pid
    return None
