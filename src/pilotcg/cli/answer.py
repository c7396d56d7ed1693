"""What `advise` found, in words and as JSON."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

import attrs

from pilotcg.analysis import sample
from pilotcg.analysis.advice import FEWEST_RUNS, MOST_WORK_LOST, Advice, Check
from pilotcg.analysis.replay import Forecast
from pilotcg.analysis.replayed_pilot import Slot
from pilotcg.analysis.runs import Run
from pilotcg.base.units import GIB, format_duration, format_size
from pilotcg.cli import terminal
from pilotcg.policy.keys import Policy

_MOST_OWNERS = 10


def jobs_that(count: int, words: str) -> str:
    return f"{count} of the jobs {words}"


def _factor(value: float | None) -> str:
    return "auto" if value is None else f"{value:g}"


@attrs.frozen
class Answer:
    jobs: sample.Sample
    left_out: collections.Counter[str]
    runs: Sequence[Run] = ()
    slot: Slot | None = None
    advice: Advice | None = None
    real: Sequence[Check] = ()
    today: Policy = attrs.field(factory=Policy)

    @property
    def _baseline(self) -> str:
        memory, cpus = self.today.factors["overbook"], self.today.factors["overbook_cpus"]
        return (
            "the work without overbooking"
            if memory == cpus == "1"
            else f"today's work at {memory} and {cpus}"
        )

    def _overruns(self, found: sample.Overruns) -> dict[str, object]:
        return {"payloads": found.payloads, "cpu_share": self._cpu_share(found), "headroom": found.headroom}

    def _cpu_share(self, found: sample.Overruns) -> float:
        return round(found.cpu_seconds / (self.jobs.cpu_seconds or 1), 4)

    def _owners(self) -> list[tuple[str, sample.Overruns]]:
        return sorted(self.jobs.overruns_by_owner.items(), key=lambda item: (-item[1].payloads, item[0]))

    def document(self) -> dict[str, object]:
        owners = [{"owner": owner, **self._overruns(found)} for owner, found in self._owners()]
        common = {
            "schema": 1,
            "over_request": {**self._overruns(self.jobs.overruns), "owners": owners},
            "jobs_read": self.jobs.jobs,
            "payloads": len(self.runs),
            "left_out": +self.left_out,
            "assumed": +self.jobs.assumed,
            "real": [{**each.real._asdict(), "forecast": attrs.asdict(each.forecast)} for each in self.real],
        }
        names = ("forecasts", "cpu_forecasts", "auto", "auto_warm", "auto_pause")
        if not (self.slot and self.advice):
            absent = dict.fromkeys((*names, "slot", "recommended", "recommended_with_cpus", "recommendation"))
            return {**common, **absent, "forecasts": [], "cpu_forecasts": []}
        found, fixed = attrs.asdict(self.advice), self.advice.best_fixed
        return {
            **common,
            "slot": attrs.asdict(self.slot),
            **{name: found[name] for name in names},
            "recommended": self.advice.best_for_memory.overbook,
            "recommended_with_cpus": {"overbook": fixed.overbook, "overbook_cpus": fixed.overbook_cpus},
            "recommendation": {
                "text": self.recommendation(),
                "policy": self.advice.policy(),
                "forecast": found["recommended"],
                "disk": self._disk_needed(),
            },
        }

    def _pilots(self) -> str:
        assert self.slot
        size = f"{format_size(self.slot.allocation)} and {self.slot.cpus:g} cores"
        return f"pilots of {size} that live {format_duration(self.slot.lifetime)}"

    def method(self) -> str:
        return f"{len(self.runs)} jobs, of the {self.jobs.jobs} that were read, are replayed in {self._pilots()}."

    def recommendation(self) -> str:
        assert self.advice
        best, headroom = self.advice.recommended, self.advice.headroom
        if not self.advice.overbooks:
            reason = f"no setting gains much without losing over {MOST_WORK_LOST:.0%} of the work or slowing jobs down"
            if any(each.evicted > MOST_WORK_LOST for each in self.real):
                reason = f"the pilots that did so really lost over {MOST_WORK_LOST:.0%} of their work"
            also = f", and set headroom: {headroom:g}" if headroom > 1 else ""
            return f"Recommended: do not overbook{also}, because {reason}."
        settings = [f"overbook: {_factor(best.overbook)}", f"overbook_cpus: {_factor(best.overbook_cpus)}"]
        if best.overbook is None:
            settings.append("a prior")
        if headroom > 1:
            settings.append(f"headroom: {headroom:g}")
        return (
            f"Recommended: {', '.join(settings[:-1])} and {settings[-1]}, for {best.work:.2f} times {self._baseline}, "
            f"with {best.work_lost:.1%} lost and jobs {max(0, best.slowdown - 1):.0%} slower."
        )

    def print(self) -> None:
        self._print_overruns()
        if not self.advice:
            print(*self._caveats(), sep="\n")
            if self.slot and (self.left_out["too_large"] or self.left_out["too_long"]):
                print(
                    f"That is for {self._pilots()}. A bare --memory is MiB, and a bare --lifetime is seconds."
                )
            count = sum(run.succeeded for run in self.runs)
            print(
                f"There is too little data: {count} successful jobs can be replayed, and it takes {FEWEST_RUNS}. "
                "Add more history, or the journals of more pilots."
            )
            return
        print(self.method(), *self._caveats(), sep="\n")
        print("Assumed: jobs are always waiting, and an evicted one starts over in another pilot.\n")
        self._print_forecasts(self.advice)
        self._print_real()
        print(self.recommendation())

    def _print_overruns(self) -> None:
        whole, owners = self.jobs.overruns, self._owners()
        if not whole.payloads:
            if self.jobs.measured:
                print("No job needed more memory than its slot had, so enforcement itself would kill none.\n")
            return
        print(
            f"Enforcement itself would kill {whole.payloads} of {self.jobs.measured} jobs, with "
            f"{self._cpu_share(whole):.1%} of the CPU time, because they use more memory than they request.\n"
        )
        table = terminal.table("OWNER", ">JOBS", ">CPU TIME", ">HEADROOM")
        for owner, found in owners[:_MOST_OWNERS]:
            needed = f"{found.headroom:g}" if found.headroom else "unknown"
            table.add_row(
                terminal.line(owner[:40]), str(found.payloads), f"{self._cpu_share(found):.1%}", needed
            )
        terminal.console().print(table, "")
        if len(owners) > _MOST_OWNERS:
            print(f"--json lists all {len(owners)} owners.")
        if whole.headroom:
            print(f"`payload.headroom: {whole.headroom:g}` would save all of those that succeed today.")
        if not whole.headroom or whole.headroom > sample.MOST_HEADROOM:
            print(
                f"Jobs that are killed already, or use over {sample.MOST_HEADROOM:g} times their request, "
                "need to ask for more."
            )
        print()

    def _disk_needed(self) -> int | None:
        if not (self.advice and self.slot and self.advice.overbooks and self.jobs.disk_per_core):
            return None
        more_jobs = self.advice.recommended.cores_at_work / (self.advice.forecasts[0].cores_at_work or 1)
        return round(self.jobs.disk_per_core * self.slot.cpus * more_jobs)

    def _caveats(self) -> Iterator[str]:
        for why, count in (+self.left_out).most_common():
            yield f"Left out: {jobs_that(count, sample.LEFT_OUT[why])}."
        for what, count in (+self.jobs.assumed).items():
            yield f"Assumed: {jobs_that(count, sample.ASSUMED[what])}."
        if (disk := self._disk_needed() or 0) > GIB:
            yield f"Assumed: a pilot has the {format_size(disk)} of disk that its jobs request. Disk is not overbooked."
        if self.jobs.history_command and set(self.left_out + self.jobs.assumed) & set(sample.MISSING_FIELDS):
            yield f"A history with all the fields comes from: {self.jobs.history_command}"

    def _print_forecasts(self, found: Advice) -> None:
        rows: list[tuple[str, Forecast | None]] = [
            *(("fixed", each) for each in found.forecasts + found.cpu_forecasts),
            ("from nothing", found.auto),
            ("with a prior", found.auto_warm),
            ("with pausing", found.auto_pause),
            (f"headroom {found.headroom:g}", found.recommended if found.headroom > 1 else None),
        ]
        table = terminal.table(
            "POLICY", ">OVERBOOK", ">CPUS", ">USEFUL", ">WORK", "", ">EVICTED", ">AT LIMIT", ">SLOWDOWN"
        )
        for name, row in rows:
            if row:
                table.add_row(
                    name,
                    _factor(row.overbook),
                    _factor(row.overbook_cpus),
                    f"{row.useful:.2f}",
                    f"{row.work:.2f}",
                    "" if row.margin is None else f"+-{row.margin * row.work:.2f}",
                    f"{row.work_lost - row.lost_at_limit:.1%}",
                    f"{row.lost_at_limit:.1%}",
                    f"{row.slowdown:.2f}",
                    style="bold" if row is found.recommended else "",
                )
        terminal.console().print(table)
        print(
            "\nOVERBOOK, CPUS: the factors for memory and for cores. `auto` learns them in each pilot,\n"
            "either from nothing or with a prior, which is a summary of each kind of job.\n"
            "USEFUL: the CPU time of the jobs that finish, over the core time that the pilots hold.\n"
            f"WORK: what finishes, over {self._baseline}, with its 95% interval. --today sets those factors.\n"
            "EVICTED, AT LIMIT: the shares of core time lost. SLOWDOWN: how many times as long jobs take.\n"
        )

    def _print_real(self) -> None:
        if not self.real:
            return
        headers = (">PILOTS", ">DIED", ">REFUSALS", ">REALLY LOST", ">FORECAST")
        table = terminal.table("OVERBOOKED PILOTS", *headers)
        for real, _, forecast in self.real:
            counts = map(str, (real.pilots, real.pilots_lost, real.refusals))
            table.add_row(
                terminal.line(real.name), *counts, f"{real.work_lost or 0:.1%}", f"{forecast.work_lost:.1%}"
            )
        terminal.console().print(table, "")
        if any(each.evicted > MOST_WORK_LOST for each in self.real):
            print(
                "Some of these pilots lost too much to evictions,\n"
                "so nothing as bold is recommended, whatever its forecast.\n"
            )
