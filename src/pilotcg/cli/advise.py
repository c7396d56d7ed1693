"""pilotcg advise"""

from __future__ import annotations

import functools
import json
import os
from argparse import Namespace
from collections.abc import Callable

import yaml

from pilotcg.analysis import advice, sacct, sample
from pilotcg.analysis.fleet import Fleet
from pilotcg.analysis.reader import Reader
from pilotcg.base.text import tell
from pilotcg.base.units import format_size, parse_cpus, parse_lifetime, parse_number, parse_size
from pilotcg.cli import plots, terminal
from pilotcg.cli.answer import Answer, jobs_that
from pilotcg.cli.parsing import Parser, checked
from pilotcg.errors import Invalid, PilotcgError, explain
from pilotcg.linux import files
from pilotcg.policy.keys import Policy

_POLICY_HEADING = "# Written by `pilotcg advise`.\n"
_USUAL_REPLAYS = 25


def _factors(text: str) -> Policy:
    memory, comma, cpus = text.partition(",")
    if not comma:
        raise Invalid(f"{text!r} is not two factors. Write them as in 1.25,1.25")
    return Policy(overbook=parse_number(memory, 1, 100), overbook_cpus=parse_number(cpus, 1, 100))


def parser() -> Parser:
    result = Parser(
        "advise",
        "Say which jobs enforcement would kill, and what overbooking would gain, by replaying jobs through the\n"
        "manager's own code. It reads `condor_history -long` or `-json`, event logs, `sacct -P`, and journals.",
        "condor_history -long -limit 100000 | pilotcg advise --memory 16G --cpus 8 --write-policy policy.yaml -",
        "pilotcg advise --swap 8G --plot gain.svg logs/",
    )
    add, size = result.add_argument, checked(parse_size)
    add(
        "files", metavar="FILE", nargs="*", help="job history, a journal, a log, a directory, or - for a pipe"
    )
    add(
        "--memory", metavar="SIZE", type=size, help="a pilot's memory (default: that of the journals' pilots)"
    )
    add("--cpus", metavar="N", type=checked(parse_cpus), help="a pilot's cores (likewise)")
    add(
        "--lifetime",
        metavar="DURATION",
        type=checked(parse_lifetime),
        help="a pilot's life (likewise, else 24h)",
    )
    purpose = "the factors that you run today, which the gain is measured from (default: 1,1)"
    add("--today", metavar="MEMORY,CORES", type=checked(_factors), default=Policy(), help=purpose)
    add("--swap", metavar="SIZE", type=size, help="also replay pausing, with this much swap")
    add("--write-policy", metavar="FILE", help="write the recommendation as a policy file")
    add("--plot", metavar="FILE", help="draw the gain and the loss; needs matplotlib")
    add("--json", action="store_true", help="print JSON")
    return result


def _check_policy_path(path: str) -> None:
    """Called before the replays, so that the user hears of a mistake at once."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise Invalid(f"--write-policy: cannot write {path}. Name a file in a directory that exists")
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.readline(100) not in (b"", _POLICY_HEADING.encode()):
                raise Invalid(
                    f"--write-policy: {path} exists, and `advise` did not write it. Name another file"
                )


def _write_policy(path: str, answer: Answer) -> None:
    if not answer.advice:
        raise PilotcgError(f"there is no recommendation, so {path} was not written")
    notes = f"# {answer.method()}\n# {answer.recommendation()}\n"
    policy = yaml.safe_dump(answer.advice.policy(), sort_keys=False, width=1000)
    try:
        files.write_output(path, (_POLICY_HEADING + notes + policy).encode())
    except OSError as error:
        raise PilotcgError(f"--write-policy: cannot write {explain(error)}") from None


def _read(options: Namespace) -> tuple[sample.Sample, Fleet]:
    reader, pilots = Reader(terminal.files_or_pipe(options.files, "advise")), Fleet()
    jobs = sample.Sample(sample.Size(options.memory, options.cpus, options.lifetime))
    with terminal.reading(reader):
        for record in reader.read_with_history():
            jobs.add(record)
            pilots.add(record)
    pilots.finish()
    tell(*reader.complaints())
    lacking = [why for why in jobs.left_out if why in sample.MISSING_FIELDS]
    if jobs.history_command and lacking and not jobs.measured:
        reasons = ", and ".join(jobs_that(jobs.left_out[why], sample.LEFT_OUT[why]) for why in lacking)
        if jobs.history_command == sacct.COMMAND and lacking == ["no_peak"]:
            reasons += ". Only the rows of a job's steps have MaxRSS, and `sacct -X` leaves those out"
        raise PilotcgError(
            f"the history has too few fields: {reasons}. Write it with: {jobs.history_command}"
        )
    if jobs.history_command and not jobs.slot():
        raise Invalid(
            "job history does not say how large your pilots are. Add, for example, --memory 16G --cpus 8"
        )
    return jobs, pilots


def _answer(
    jobs: sample.Sample, pilots: Fleet, options: Namespace, after_replay: Callable[[], object]
) -> Answer:
    if not (slot := jobs.slot()):
        return Answer(jobs, jobs.left_out)
    if slot.limit <= 0:
        raise Invalid(
            f"--memory: {format_size(slot.allocation)} leaves no room for jobs. A bare number is MiB"
        )
    runs, left_out = jobs.runs_for(slot)
    if sum(run.succeeded for run in runs) < advice.FEWEST_RUNS:
        return Answer(jobs, left_out, runs, slot)
    own_slot = jobs.own_slot() or slot
    own_runs = jobs.runs_for(own_slot)[0]
    like_the_real_ones = functools.cache(lambda: advice.Replays(own_runs, own_slot, 1.0, after_replay))
    real = list(advice.checks(pilots, like_the_real_ones)) if own_runs else []
    found = advice.advise(
        runs, slot, options.swap, jobs.overruns.modest_headroom, real, after_replay, options.today
    )
    return Answer(jobs, left_out, runs, slot, found, real, options.today)


def main(arguments: list[str]) -> int:
    options = parser().parse_intermixed_args(arguments)
    if options.plot:
        plots.prepare("--plot", options.plot)
    if options.write_policy:
        _check_policy_path(options.write_policy)
    jobs, pilots = _read(options)
    with terminal.progress() as bar:
        task = bar.add_task("replaying", total=_USUAL_REPLAYS * (1 + (jobs.overruns.modest_headroom > 1)))
        answer = _answer(jobs, pilots, options, lambda: bar.advance(task))
    if options.json:
        print(json.dumps(answer.document()))
    else:
        answer.print()
    if options.plot and answer.advice:
        plots.save(plots.of_advice(answer.advice), options.plot)
    elif options.plot:
        tell(f"there is nothing to draw, so {options.plot} was not written")
    if options.write_policy:
        _write_policy(options.write_policy, answer)
    return 0
