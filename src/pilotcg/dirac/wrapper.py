"""Runs DIRAC's job wrapper so that it starts its job's command under `pilotcg run`.

    python -m pilotcg.dirac.wrapper WRAPPER [ARG]...

An extension should be able to replace the wrapper's JobExecutionCoordinator by name. But once DIRAC 9.1 has read its
configuration, it finds its own modules before any extension's. So this extends whichever coordinator DIRAC has chosen.
"""

from __future__ import annotations

import runpy
import shlex
import sys
from typing import Any

from DIRAC.Core.Utilities import DErrno
from DIRAC.Core.Utilities.ObjectLoader import ObjectLoader

from pilotcg import boot, dirac
from pilotcg.base.text import label
from pilotcg.wire.report import NOT_THE_JOBS_FAULT, read_report

_PATIENCE = "1h"  # a job that finds no room in that time is rescheduled
_RESCHEDULE = DErrno.EWMSRESC & 255


def _run_command(job: dict[str, Any], element: dict[str, Any]) -> list[str]:
    needs = dirac.needs_of(job, element)
    return [
        *boot.command_for("pilotcg.cli"),
        "run",
        f"--state-dir={element[dirac.STATE_DIR]}",
        f"--name={dirac.payload_name(job['JobID'])}",
        f"--memory={needs.mib}",
        f"--cpus={needs.processors}",
        f"--wait={_PATIENCE}",
        f"--report={dirac.report_path(element, job['JobID'])}",
        "--exit-code",
        *(f"--exit-code-for={outcome}={_RESCHEDULE}" for outcome in NOT_THE_JOBS_FAULT),
        *["--soft"] * needs.is_estimate,
        *([f"--kind={kind}"] if (kind := label(f"{job.get('Owner')}:{job.get('JobGroup')}")) else []),
        *["--guaranteed"] * (str(job.get("RescheduleCounter", 0)) != "0"),
    ]


def _extended(base: Any) -> type:
    class Coordinator(base):
        def preProcess(self, command: str, exeEnv: dict[str, str]) -> Any:
            result = super().preProcess(command, exeEnv)
            if result["OK"]:
                job = ["/bin/sh", "-c", result["Value"]["command"]]
                result["Value"]["command"] = "exec " + shlex.join(
                    [*_run_command(self.jobArgs, self.ceArgs), "--", *job]
                )
            return result

        def postProcess(self) -> Any:
            # DIRAC's clients may be imported only after the wrapper has read the configuration.
            from DIRAC.WorkloadManagementSystem.Client.JobReport import JobReport

            report = read_report(dirac.report_path(self.ceArgs, job_id := self.jobArgs["JobID"]))
            if report and report["cause"]:
                JobReport(int(job_id), "pilotcg").setApplicationStatus(report["message"])
            return super().postProcess()

    return Coordinator


def main() -> None:
    load = ObjectLoader.loadObject

    def load_and_extend(loader: object, module: str, *arguments: Any, **options: Any) -> Any:
        result = load(loader, module, *arguments, **options)
        if result["OK"] and module.endswith(".JobExecutionCoordinator"):
            result["Value"] = _extended(result["Value"])
        return result

    ObjectLoader.loadObject = load_and_extend
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
