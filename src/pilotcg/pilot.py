"""For pilots written in Python. docs/python-pilots.md has a whole example.

    with Pilot.start(memory="16G", overbook=1.25) as pilot:
        job = pilot.run(["./reco", "in.root"], memory="4G", name="reco")
        report = job.wait()

Every method may be called from any thread. Nothing here prints, or installs a signal handler.
Failures are the exceptions of `pilotcg.errors`, which all derive from `PilotcgError`.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal, TypeVar, Union

from pilotcg import batch, boot
from pilotcg.base import units
from pilotcg.base.text import label
from pilotcg.errors import (
    Denied,
    Incompatible,
    Invalid,
    NoRoom,
    NotFound,
    PilotcgError,
    StillRunning,
    Unreachable,
    explain,
)
from pilotcg.job import Job
from pilotcg.linux import files, proc
from pilotcg.linux.signals import parse_signal
from pilotcg.wire import client, protocol, statedir
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Entry, Mode, Report, Status
from pilotcg.wire.report import needs_a_larger_pilot, should_run_again

__all__ = [
    "Denied",
    "Incompatible",
    "Invalid",
    "Job",
    "NoRoom",
    "NotFound",
    "Pilot",
    "PilotcgError",
    "Report",
    "Status",
    "StillRunning",
    "Unreachable",
    "needs_a_larger_pilot",
    "should_run_again",
]

T = TypeVar("T")
Size = Union[int, str]  # MiB, or text such as "4G"
Path = Union[str, "os.PathLike[str]"]
Stream = Union[int, IO[Any], None]  # as for subprocess.Popen


def _parsed(name: str, parse: Callable[[str], T], value: object) -> T:
    try:
        return parse(str(value))
    except Invalid as error:
        raise Invalid(f"{name}: {error}") from None


def _priority(text: str) -> int:
    return units.parse_integer(text, *protocol.PRIORITY_RANGE)


@contextlib.contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        files.fill_standard_fds()  # or one of our own descriptors could become a child's standard stream
        yield
    except OSError as error:
        raise PilotcgError(explain(error)) from error
    except (ValueError, TypeError) as error:  # such as a NUL in an argument
        raise Invalid(str(error)) from error


class Pilot:
    """A handle on one manager. Get one from `start` or `connect`."""

    def __init__(self, state_dir: str, *, stop_at_exit: bool = False, notes: Sequence[str] = ()) -> None:
        self.state_dir = state_dir
        self.notes = list(notes)
        """Why `start` got no stronger mode, and what it had to assume, for the pilot's own log."""
        self.unwritten: list[Entry] = []
        """After `stop`, the journal entries that a full or hung disk did not take."""
        self._stop_at_exit = stop_at_exit
        self._owner: int | None = os.getpid()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_owner": None}

    @property
    def _is_a_copy(self) -> bool:
        """Whether a fork or pickling made this handle. A copy can run payloads, but may not stop the manager."""
        return self._owner != os.getpid()

    @classmethod
    def start(
        cls,
        *,
        memory: Size | None = None,
        cpus: float | None = None,
        lifetime: float | str | None = None,
        overbook: float | str | None = None,
        overbook_cpus: float | str | None = None,
        observe: bool = False,
        mode: Mode | Literal["auto"] = "auto",
        config: Path | None = None,
        state_dir: Path | None = None,
        cgroup: Path | None = None,
        pilot_pid: int | Literal["self"] | None = "self",
        log_to_stderr: bool = False,
    ) -> Pilot:
        """As `pilotcg start`. By default the manager has a new state directory, and ends with this process."""
        # Imported here, so that the commands which only ask a manager start quickly.
        from pilotcg.policy import file as policy_file
        from pilotcg.policy.keys import Policy
        from pilotcg.startup import ensure, modes

        if mode not in ("auto", *modes.MODES):
            raise Invalid(f"mode: {mode!r} is not a choice. Write auto, {', '.join(modes.MODES)}")
        settings = policy_file.load(None if config is None else os.fspath(config))
        for key, factor in (("pool.overbook", overbook), ("pool.overbook_cpus", overbook_cpus)):
            if factor is not None:
                settings[key] = str(factor)
        if observe:
            settings["observe"] = "true"
        wants_to_observe = Policy.of(settings).observe
        allocation = batch.granted_memory() if memory is None else _parsed("memory", units.parse_size, memory)
        cpus = batch.granted_cpus() if cpus is None else _parsed("cpus", units.parse_cpus, cpus)
        seconds = (
            batch.granted_lifetime()
            if lifetime is None
            else _parsed("lifetime", units.parse_lifetime, lifetime)
        )
        named = None if state_dir is None else os.fspath(state_dir)
        with _typed_errors(), ensure.state_directory(named) as path:
            request: m.Start = {
                "op": "start",
                "settings": settings,
                "state_dir": path,
                "allocation": allocation,
                "cpus": cpus or len(os.sched_getaffinity(0)),
                "lifetime": seconds,
                "pilot_pid": os.getpid() if pilot_pid == "self" else pilot_pid,
                "starter_pid": None if pilot_pid else ensure.starter() or None,
                "kill_first": batch.marks_kernel_kills(),
                "pilots_job_ad": batch.own_job(),
                "job_id": batch.job_id(),
            }
            slot = None if cgroup is None else os.fspath(cgroup)
            is_new, notes = ensure.start_or_find(request, mode, slot, log_to_stderr=log_to_stderr)
        pilot = cls(path, stop_at_exit=is_new, notes=notes)
        pilot.notes += batch.notes_on_size(allocation, cpus) if is_new else []
        if is_new and wants_to_observe and not pilot.status(fresh=False)["observing"]:
            pilot.notes.append("not observing: in admin mode the site's policy decides that, and it enforces")
        return pilot

    @classmethod
    def connect(cls, state_dir: Path | None = None) -> Pilot:
        """Connect to a running manager, by default the one in `PILOTCG_STATE_DIR`."""
        pilot = cls(statedir.required(None if state_dir is None else os.fspath(state_dir)))
        info = statedir.read_info(client.locate(pilot.state_dir))
        if not (statedir.is_tended(info) or info.get("is_dormant")):
            pilot.status(fresh=False)  # which says why not
        return pilot

    def __enter__(self) -> Pilot:
        return self

    def __exit__(self, *_: object) -> None:
        """Stops the manager, if `start` began it."""
        if self._stop_at_exit and not self._is_a_copy:
            with contextlib.suppress(Unreachable):
                self.stop()

    def run(
        self,
        command: Sequence[Path],
        *,
        memory: Size,
        name: str | None = None,
        cpus: float | None = None,
        priority: int = 0,
        wait: float | str = 0,
        warn_signal: int | str | None = None,
        warn_target: str | None = None,
        on_warning: str | None = None,
        salvage: Sequence[str] = (),
        salvage_dir: Path | None = None,
        seal: bool = False,
        soft: bool = False,
        guaranteed: bool = False,
        kind: str | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> Job:
        """As `pilotcg run`, but it returns as soon as the payload has started.

        It raises `NoRoom` if there is none within `wait`, and `Invalid` if there never can be.
        """
        if isinstance(command, (str, bytes)) or not command or isinstance(salvage, str):
            raise Invalid('command and salvage are lists, such as ["./reco", "in.root"] and ["*.log"]')
        if "" in salvage or (kind is not None and label(kind) is None):
            raise Invalid(
                "a salvage glob or the kind is empty, or the kind has a space, comma, quote or backslash"
            )
        if name is not None and not 0 < len(name) <= protocol.MAX_NAME_LENGTH:
            raise Invalid(f"name: give 1 to {protocol.MAX_NAME_LENGTH} characters")
        flags = {
            "state-dir": self.state_dir,
            "memory": f"{_parsed('memory', units.parse_size, memory) / units.KIB:f}K",
            "name": name,
            "cpus": None if cpus is None else _parsed("cpus", units.parse_cpus, cpus),
            "priority": _parsed("priority", _priority, priority),
            "wait": f"{_parsed('wait', units.parse_duration, wait):f}",
            "warn-signal": warn_signal
            and _parsed("warn_signal", parse_signal, getattr(warn_signal, "value", warn_signal)),
            "kind": kind,
            "warn-target": warn_target,
            "on-warning": on_warning,
            "salvage-dir": salvage_dir and os.fspath(salvage_dir),
        }
        arguments = [f"--{flag}={value}" for flag, value in flags.items() if value]
        arguments += [f"--salvage={pattern}" for pattern in salvage]
        switches = {"--seal": seal, "--soft": soft, "--guaranteed": guaranteed}
        arguments += [flag for flag, is_on in switches.items() if is_on]
        with _typed_errors():
            ours, theirs = os.pipe()
            run = [*boot.command_for("pilotcg.cli"), "run", protocol.PROGRESS_FLAG, str(theirs), *arguments]
            streams: dict[str, Any] = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            try:
                words = [*run, "--", *command]
                # It takes a process group of its own, in which it could not read from a terminal. Without one it
                # stays in this session, by which PBS and Torque know the processes of a job.
                has_terminal = bool((own := proc.stat(os.getpid())) and own.has_terminal)
                supervisor = subprocess.Popen(
                    words, pass_fds=[theirs], cwd=cwd, env=env, start_new_session=has_terminal, **streams
                )
            except BaseException:
                os.close(ours)
                raise
            finally:
                os.close(theirs)
        return Job(self, supervisor, ours, name or os.path.basename(command[0]))

    def status(self, *, fresh: bool = True) -> Status:
        """As `pilotcg status --json`. Without `fresh`, the figures are from the manager's last look."""
        return client.ask(self.state_dir, {"op": "status", "fresh": fresh})["status"]

    def set(self, name: str, key: str, value: object) -> None:
        """As `pilotcg set`: `key` is `priority`, or a cgroup file that the policy lets the pilot write."""
        if key == "priority":
            priority = _parsed("priority", _priority, value)
            client.ask(self.state_dir, {"op": "prioritise", "name": name, "priority": priority})
        else:
            client.ask(self.state_dir, {"op": "set", "name": name, "file": key, "value": str(value)})

    def resize(self, name: str, memory: Size) -> None:
        """As `pilotcg resize`. It raises `NoRoom` if that much cannot be booked, or the payload uses more."""
        size = _parsed("memory", units.parse_size, memory)
        client.ask(self.state_dir, {"op": "resize", "name": name, "memory": size})

    def stop(self) -> Status:
        """Kill what still runs, give the slot back, and return the last status."""
        if self._is_a_copy:
            raise Denied(
                "a copy of a Pilot may not stop its manager. If that is meant, use Pilot.connect(state_dir).stop()"
            )
        reply = client.ask(self.state_dir, {"op": "stop"})
        status, self.unwritten = reply["status"], reply.get("unwritten", [])
        keepers = map(proc.Process.find, (status["watchdog_pid"], status["manager_pid"]))
        statedir.await_exit({"keepers": [process.identity for process in keepers if process]})
        if self._stop_at_exit:
            from pilotcg.startup.launch import reap_watchdogs

            self._stop_at_exit = False
            reap_watchdogs()
        with _typed_errors():
            statedir.replace_links(self.state_dir)
        return status
