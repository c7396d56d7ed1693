"""Runs a DIRAC job's command under `pilotcg run`. Under any other computing element it changes nothing."""

from __future__ import annotations

import shlex
from typing import Any

from DIRAC.Core.Utilities import DErrno
from DIRAC.Core.Utilities.Extensions import extensionsByPriority, recurseImport
from DIRAC.WorkloadManagementSystem.Client.JobReport import JobReport

from pilotcg import boot, dirac
from pilotcg.wire.report import NOT_THE_JOBS_FAULT

_PATIENCE = "1h"  # a job that finds no room in that time is rescheduled
_RESCHEDULE = DErrno.EWMSRESC & 255


def _next_coordinator() -> Any:
    """That of the community's own extension, or else DIRAC's."""
    names = [name for name in extensionsByPriority() if name != "pilotcg"]
    found = (
        recurseImport(f"{name}.WorkloadManagementSystem.JobWrapper.JobExecutionCoordinator") for name in names
    )
    return next(filter(None, (result.get("Value") for result in found))).JobExecutionCoordinator


_Next = _next_coordinator()


class JobExecutionCoordinator(_Next):  # type: ignore[valid-type, misc]
    def preProcess(self, command: str, exeEnv: dict[str, str]) -> Any:
        result = super().preProcess(command, exeEnv)
        if result["OK"] and dirac.STATE_DIR in self.ceArgs:
            run = [*boot.command_for("pilotcg.cli"), "run", *self._flags(), "--", "/bin/sh", "-c"]
            result["Value"]["command"] = "exec " + shlex.join([*run, result["Value"]["command"]])
        return result

    def _flags(self) -> list[str]:
        needs, job_id = dirac.needs_of(self.jobArgs, self.ceArgs), self.jobArgs["JobID"]
        return [
            f"--state-dir={self.ceArgs[dirac.STATE_DIR]}",
            f"--name={dirac.payload_name(job_id)}",
            f"--memory={needs.mib}",
            f"--cpus={needs.processors}",
            f"--wait={_PATIENCE}",
            f"--report={dirac.report_path(self.ceArgs, job_id)}",
            "--exit-code",
            *(f"--exit-code-for={outcome}={_RESCHEDULE}" for outcome in NOT_THE_JOBS_FAULT),
            *["--soft"] * needs.is_estimate,
        ]

    def postProcess(self) -> Any:
        if dirac.STATE_DIR in self.ceArgs:
            report = dirac.read_report(dirac.report_path(self.ceArgs, job_id := self.jobArgs["JobID"]))
            if report and report["cause"]:
                JobReport(int(job_id), "pilotcg").setApplicationStatus(report["message"])
        return super().postProcess()
