"""pilotcg run. Every payload pays for this module's imports, so argparse is used only for --help."""

from __future__ import annotations

import os

from pilotcg import batch
from pilotcg.base.text import label, tell
from pilotcg.base.units import parse_cpus, parse_duration, parse_integer, parse_size
from pilotcg.batch import slurm
from pilotcg.batch.base import Job
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import proc
from pilotcg.linux.signals import parse_signal
from pilotcg.supervisor.child import FAILED, variables_in
from pilotcg.supervisor.main import Delivery, supervise
from pilotcg.supervisor.request import Request
from pilotcg.wire import client, statedir
from pilotcg.wire.protocol import (
    ENVIRONMENT_FLAG,
    IN_PLACE_FLAG,
    MAX_NAME_LENGTH,
    NOTEBOOK_OPTION,
    PRIORITY_RANGE,
    PROGRESS_FLAG,
)
from pilotcg.wire.report import OUTCOMES, refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pilotcg.batch.base import Option
    from pilotcg.cli.parsing import Parser

_ARGUMENTS_FLAG = "--arguments-fd"
_LONG_COMMAND_LINE = 1 << 16


def _text(text: str) -> str:
    if not text:
        raise Invalid("it is empty. Give a value, or leave the flag out")
    return text


def _name(text: str) -> str:
    if len(text) > MAX_NAME_LENGTH:
        raise Invalid(f"it is over {MAX_NAME_LENGTH} characters. Give a shorter one")
    return _text(text)


def _kind(text: str) -> str:
    if label(text) is None:
        raise Invalid("it must be 1 to 200 plain characters, with no space, comma, quote or backslash")
    return text


def _priority(text: str) -> int:
    return parse_integer(text, *PRIORITY_RANGE)


def _outcome_and_code(text: str) -> dict[str, int]:
    outcome, _, code = text.partition("=")
    if outcome not in OUTCOMES[1:] or not code:
        raise Invalid(
            f"{text!r} is not OUTCOME=N, such as evicted=75. The outcomes are {', '.join(OUTCOMES[1:])}"
        )
    return {outcome: parse_integer(code, 0, 255)}


def _retries(text: str) -> int:
    return parse_integer(text, 0, 1000)


# flag: its metavar (empty for a switch), its parser, its help
FLAGS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "--name": ("NAME", _name, "for status and reports (default: the job's id, or the command)"),
    "--memory": ("SIZE", parse_size, "the request, such as 512 (MiB) or 2G (default: the slot's Memory)"),
    "--soft": (
        "",
        bool,
        "the request is an estimate: it sets no limit, but a payload over it is evicted first",
    ),
    "--cpus": ("N", parse_cpus, "sets its share of CPU (default: the slot's Cpus, or 1)"),
    "--priority": ("N", _priority, "higher is kept longer (default: 0)"),
    "--guaranteed": ("", bool, "with auto, start only in a place within the allocation"),
    "--kind": ("NAME", _kind, "with auto, expect of it what others of this name, request and width did"),
    "--job-kind": ("ATTRIBUTE", _text, "take that name from this attribute of the HTCondor job"),
    "--job-priority": ("EXPR", _text, "take the priority from this ClassAd expression over the HTCondor job"),
    "--job-headroom": (
        "EXPR",
        _text,
        "take its limit, as a multiple of the request, from such an expression",
    ),
    "--report": ("FILE", _text, "write the JSON report here"),
    "--wait": ("DURATION", parse_duration, "queue this long for room, instead of exiting with 75"),
    "--warn-signal": ("SIG", parse_signal, "send this signal before a kill for memory"),
    "--warn-target": ("NAME", _text, "send it to `main`, or to programs so named (default: whoever asked)"),
    "--on-warning": ("COMMAND", _text, "run this shell command before a kill, with the payload frozen"),
    "--salvage": ("GLOB", _text, "save these files after a kill; may be repeated"),
    "--salvage-dir": ("DIR", _text, "copy them here (default: their tails go to standard error)"),
    "--seal": ("", bool, "put the limits out of the payload's reach, with namespaces"),
    "--exit-code": ("", bool, "exit with 128 + n, instead of dying by the payload's signal n"),
    "--exit-code-for": ("OUTCOME=N", _outcome_and_code, "exit with N after that outcome; may be repeated"),
    "--retry-evicted": ("N", _retries, "after an eviction, wait for room and run it again, up to N times"),
    "--batch-job": ("", bool, "the environment is a job's, so its hook and salvage stay within its reach"),
    "--wrapper": ("PATH", _text, "start COMMAND through this program, which may put it in a container"),
    "--config": ("FILE", _text, "the policy file, when there is no manager to call"),
    "--state-dir": ("DIR", _text, "the manager's (default: $PILOTCG_STATE_DIR, else a private manager)"),
}


def parser() -> Parser:
    from pilotcg.cli.parsing import Parser

    result = Parser(
        "run",
        "Run COMMAND under a memory limit, and end as it does. Otherwise exit with 75 (no room now),\n"
        "125 (invalid request, or pilotcg failed), 126 (not executable) or 127 (not found).",
        "pilotcg run --memory 2G -- ./reco input.root",
        "pilotcg run --memory 4G --warn-signal USR1 --salvage '*.log' --report end.json -- ./fit",
        usage="pilotcg run [OPTION]... -- COMMAND [ARG]...",
    )
    for flag, (metavar, _, purpose) in FLAGS.items():
        if metavar:
            result.add_argument(flag, metavar=metavar, help=purpose)
        else:
            result.add_argument(flag, action="store_true", help=purpose)
    return result


def _read_flags(request: Request, arguments: list[str]) -> Invalid | None:
    """Reads on after a mistake, so that the refusal still reaches --report."""
    mistake = None
    while arguments and arguments[0].startswith("-") and (word := arguments.pop(0)) != "--":
        if word in ("-h", "--help"):
            parser().parse_args([word])
        flag, equals, value = word.partition("=")
        try:
            if flag not in FLAGS:
                raise Invalid("there is no such flag. `pilotcg run --help` lists them")
            metavar, parse, _ = FLAGS[flag]
            if metavar and not equals and arguments and not arguments[0].startswith("--"):
                value = arguments.pop(0)
            elif bool(metavar) != bool(equals):
                raise Invalid(f"it needs a {metavar}" if metavar else "it takes no value")
            parsed = parse(value) if metavar else True
            name = flag[2:].replace("-", "_")
            if isinstance(parsed, dict):
                parsed = {**request.exit_code_for, **parsed}
            setattr(request, name, [*request.salvage, value] if flag == "--salvage" else parsed)
        except Invalid as error:
            mistake = mistake or Invalid(f"{flag}: {error}")
    request.command = arguments
    return mistake


def _evaluate(job: Job, key: str, expression: str | None) -> float | None:
    try:
        return job.evaluate(expression) if expression else None
    except (PilotcgError, OSError) as error:
        tell(f"running without {key}: {error}")
        return None


def _take_size(request: Request, job: Job) -> None:
    request.memory, request.soft = request.memory or job.memory, request.soft or job.is_unlimited
    request.cpus = request.cpus or (job.cpus and min(max(job.cpus, 0.01), 100_000))
    if request.priority is None:
        request.priority = int(_evaluate(job, "htcondor.priority", request.job_priority) or 0)
    if (headroom := _evaluate(job, "htcondor.headroom", request.job_headroom)) is not None:
        request.headroom, request.soft = min(max(headroom, 1), 100), request.soft or headroom <= 0


def _fill_in(request: Request, job: Job) -> None:
    """What the flags leave open comes from the environment, then from the batch job."""
    if not request.command:
        raise Invalid("there is no command. Write it after the flags: pilotcg run --memory 1G -- COMMAND")
    if caution := slurm.caution_about(request.command):
        tell(caution)
    if request.memory is None:
        raise Invalid("there is no memory request. Pass --memory, such as --memory 2G")

    def option(name: Option) -> str | None:
        return os.environ.get(f"PILOTCG_{name.upper()}") or job.option(name)

    is_jobs = request.batch_job or job.sets_environment
    request.warn_target = request.warn_target or option("warn_target")
    if not request.on_warning:
        request.on_warning, request.hook_is_jobs = option("on_warning") or None, is_jobs
    if not request.salvage:
        request.salvage = [glob.strip() for glob in (option("salvage") or "").split(",") if glob.strip()]
        if request.salvage and is_jobs:
            request.salvage_within = job.salvage_within()
    if request.warn_signal is None and (text := option("warn_signal")):
        try:
            request.warn_signal = parse_signal(text)
        except Invalid as error:
            if not is_jobs:
                raise Invalid(f"PILOTCG_WARN_SIGNAL: {error}") from None
            tell(f"running without a warning signal: {error}")  # a refused job would come back for ever


def _start_afresh(arguments: list[str]) -> None:
    """Python keeps several copies of its command line, which for a long one would outweigh the supervisor itself."""
    from pilotcg import boot
    from pilotcg.linux import libc

    with open(libc.memory_file("pilotcg-arguments"), "w+b") as file:
        file.write(os.fsencode("\0".join(arguments)))
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        command = [*boot.command_for("pilotcg.cli"), "run", _ARGUMENTS_FLAG, str(file.fileno())]
        os.execve(command[0], command, variables_in(proc.environment()))


def main(arguments: list[str]) -> int:
    request = Request()
    if arguments[:1] == [_ARGUMENTS_FLAG]:
        with open(int(arguments[1]), "rb") as file:
            arguments = os.fsdecode(file.read()).split("\0")
    elif sum(map(len, arguments)) > _LONG_COMMAND_LINE:
        _start_afresh(arguments)
    if arguments[:1] == [PROGRESS_FLAG]:
        request.progress_fd, arguments = int(arguments[1]), arguments[2:]
        os.set_inheritable(request.progress_fd, False)
        if os.getpgrp() != os.getpid():
            os.setpgrp()  # or a payload's `kill 0` would reach the pilot
    if arguments[:1] == [ENVIRONMENT_FLAG]:
        with open(int(arguments[1])) as dump:
            request.environment = variables_in(os.fsdecode(bytes.fromhex(dump.read())).split("\0"))
        os.environ.update(request.environment)  # too late to affect this interpreter
        arguments = arguments[2:]
    else:
        request.environment = variables_in(proc.environment())
    is_in_place = arguments[:1] == [IN_PLACE_FLAG]
    mistake = _read_flags(request, arguments[is_in_place:])
    if request.batch_job:
        os.environ.pop("PILOTCG_SITE_SOCKET", None)  # for this process only: the payload gets the original
    try:
        request.state_dir = statedir.named(request.state_dir)
    except Invalid as error:
        request.state_dir, mistake = None, error
    info = statedir.read_info(client.locate(request.state_dir)) if request.state_dir else {}
    if slurm.runs_apart_from(info.get("pool")):
        tell(
            "this step is apart from the pilot's pool, so the payload gets its own manager and books nothing"
        )
        request.state_dir = None
    job = batch.wrapped_job(info.get("pilots_job_ad"), is_certain=request.batch_job)
    program = os.path.basename("".join(request.command[:1]))
    request.name = request.name or (job.name or program or "payload")[:MAX_NAME_LENGTH]
    _take_size(request, job)
    if is_in_place:
        from pilotcg.supervisor import in_place

        return in_place.become(request, job)
    try:
        if mistake:
            raise mistake
        _fill_in(request, job)
    except Invalid as error:
        Delivery(request, job).deliver(refusal(request.name, info.get("mode"), request.memory, str(error)))
        return request.exit_code_for.get("refused", FAILED)
    if NOTEBOOK_OPTION in request.command and request.report:
        from pilotcg.ipython.supervisor import supervise_kernel

        os._exit(supervise_kernel(request, job))
    os._exit(supervise(request, job))  # nothing is buffered, and the interpreter's tidying up takes time
