"""DIRAC's pool computing element, with pilotcg's limits and overbooking. `/LocalSite/LocalCE = Pilotcg` chooses it."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from DIRAC import S_ERROR, S_OK
from DIRAC.Core.Utilities.CGroups2 import CG2Manager
from DIRAC.Resources.Computing.PoolComputingElement import PoolComputingElement
from DIRAC.WorkloadManagementSystem.JobWrapper.JobWrapper import RESCHEDULED

from pilotcg import dirac
from pilotcg.base.units import MIB
from pilotcg.pilot import Pilot, PilotcgError
from pilotcg.policy.keys import Policy
from pilotcg.wire.report import should_run_again, take_report


class PilotcgComputingElement(PoolComputingElement):
    """If pilotcg cannot start, it is the plain pool."""

    def __init__(self, ceUniqueID: str) -> None:
        super().__init__(ceUniqueID)
        self._pilot: Pilot | None = None
        self._cores = self._most_processors = 0
        self._jobs: dict[int, tuple[str, dirac.Needs]] = {}  # by task

    def _reset(self) -> Any:
        result = super()._reset()
        if self._pilot is None and "InnerCESubmissionType" in self.ceParameters:  # the agent sets that last
            try:
                self._start()
            except PilotcgError as error:
                self.log.error("Running without pilotcg, and without overbooking:", str(error))
        if self._pilot:
            self.processors = self.ceParameters["MaxTotalJobs"] = self._most_processors
        return result

    def _start(self) -> None:
        if self.innerCESubmissionType != "InProcess":
            raise PilotcgError(f"a job wrapper under {self.innerCESubmissionType} cannot reach the manager")
        parameters, self._cores = self.ceParameters, self.processors
        pilot = Pilot.start(
            memory=self.ram or None,
            cpus=self._cores,
            overbook=parameters.get("Overbook"),
            overbook_cpus=parameters.get("OverbookProcessors"),
            config=parameters.get("Policy"),
            state_dir=parameters.get("StateDirectory"),
        )
        status = pilot.status()
        self._pilot, mib = pilot, status["pool"]["allocation"] // MIB
        self._most_processors = int(self._cores * (Policy.of(status["policy"]).most_overbook_cpus or 1))
        parameters[dirac.STATE_DIR] = pilot.state_dir
        parameters[dirac.LARGEST_MIB], parameters[dirac.MIB_PER_CORE] = mib, max(1, mib // self._cores)
        self.log.info("pilotcg has started:", "; ".join([f"{status['mode']} mode", *pilot.notes]))
        # The agent calls this next. It would move the pilot's processes into cgroups that pilotcg cannot put back.
        CG2Manager().setUp = lambda: S_ERROR("pilotcg manages this pilot's cgroups")

    def getCEStatus(self) -> Any:
        result = super().getCEStatus()
        if self._pilot is None:
            return result
        try:
            status = self._pilot.status(fresh=False)
        except PilotcgError as error:
            self.log.error("No job is taken while pilotcg does not answer:", str(error))
            result.update(AvailableProcessors=0, AvailableRAM=0)
            return result
        pool, started = status["pool"], {payload["name"] for payload in status["payloads"]}
        # A job books its memory only after its wrapper has fetched its input.
        coming = sum(
            needs.mib for id, needs in list(self._jobs.values()) if dirac.payload_name(id) not in started
        )
        room = max(
            0,
            min(pool["room"] // MIB, pool["unbooked"] // MIB - coming, self.ceParameters[dirac.LARGEST_MIB]),
        )
        processors = int(self._cores * (pool["overbook_cpus"] or 1)) - result["UsedProcessors"]
        result.update(
            UsedRAM=pool["booked"] // MIB + coming,
            AvailableRAM=room,
            AvailableProcessors=max(0, min(processors, self._cores)) if room else 0,
        )
        return result

    def _getProcessorsForJobs(self, kwargs: dict[str, Any]) -> int:
        """Overbooking makes room for more jobs, never for a wider one."""
        return int(min(super()._getProcessorsForJobs(kwargs), self._cores or self.processors))

    def submitJob(self, executableFile: str, proxy: Any = None, inputs: Any = None, **kwargs: Any) -> Any:
        if self._pilot is None:
            return super().submitJob(executableFile, proxy, inputs, **kwargs)
        script, wrapper = Path(executableFile), str(inputs[0])
        script.write_text(script.read_text().replace(wrapper, f"-m pilotcg.dirac.wrapper {wrapper}", 1))
        task, job = self.taskID, kwargs["jobDesc"]
        self._jobs[task] = job["jobID"], dirac.needs_of(job["jobParams"], self.ceParameters)
        result = super().submitJob(executableFile, proxy, inputs, **kwargs)
        if task in self.taskResults:  # it was turned away at once
            self._jobs.pop(task, None)
        return result

    def finalizeJob(self, taskID: int, future: Future[Any]) -> None:
        """A failed job stops the agent.

        A runaway or an eviction is not the node's fault, so the agent is told of no failure.
        """
        if job := self._jobs.pop(taskID, None):
            report = take_report(dirac.report_path(self.ceParameters, job[0]))
            if report and (result := future.result())["OK"]:
                if should_run_again(report) or report["outcome"] == "refused":
                    result.update(S_OK(RESCHEDULED))
                elif report["outcome"] == "memory_limit":
                    result.update(S_OK(0))
        super().finalizeJob(taskID, future)

    def shutdown(self) -> Any:
        result = super().shutdown()
        if self._pilot:
            with contextlib.suppress(PilotcgError):
                self._pilot.stop()
        return result
