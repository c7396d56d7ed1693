"""Finds the processes that asked for the warning signal. Catching a signal is not the same as asking for it.

1. A shell script with a trap for the signal has asked, and so has a process that called `payload.on_warning`.
2. Only if there is none, the programs that catch the signal get it. That leaves out their own workers, a runtime that
   catches it for itself, and the system's tools, launchers and monitors.

If none counts, nobody is signalled, because the signal could only do harm.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re

from pilotcg.linux import proc
from pilotcg.linux.files import try_read
from pilotcg.linux.signals import signal

_SHELLS = frozenset({"sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"})
_SYSTEM_DIRECTORIES = re.compile(r"/usr/(?!local/)|/s?bin/")
_TIDYING_UP = (signal.SIGHUP, signal.SIGPIPE, signal.SIGXCPU, signal.SIGXFSZ)  # tools catch all of these
_TERMINATING = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP}
_RUNTIMES = {  # the name of its program or library, and the signals that it catches unasked
    "perl|php|lua|tclsh": set(),
    "python": {signal.SIGINT},
    "java|jvm": {*_TERMINATING, signal.SIGUSR2},
    "node|nodejs": {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1},
    "dotnet|coreclr": _TERMINATING,
    "Core": {signal.SIGUSR2, signal.SIGALRM},  # ROOT, which answers SIGUSR2 by starting gdb
    "R|ruby": {*_TERMINATING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE, signal.SIGALRM},
}
_NEVER_WANTED = (signal.SIGVTALRM, signal.SIGSYS)
_A_REAL_TIME_SIGNAL = 40
_MOST_SCRIPT_BYTES, _MOST_SOURCED_FILES = 1 << 20, 16
_SOURCING = re.compile(r"(?:^|[;&])[ \t]*(?:source|\.)[ \t]+([^\n;&|]{1,300})", re.MULTILINE)


def _names_runtime(paths: str, names: str) -> bool:
    return bool(re.search(rf"/(lib)?({names})[-\d.]*(\.so.*)?( \(deleted\))?$", paths, re.MULTILINE))


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid, self.status, self.words = pid, proc.status(pid), proc.command_line(pid)
        self.parent = int(self.status.get("PPid", 0))
        self.program = proc.link(f"/proc/{pid}/exe")
        self.is_shell = os.path.basename(self.program) in _SHELLS
        self.is_known = self.is_shell or any(_names_runtime(self.program, names) for names in _RUNTIMES)

    def catches(self, *numbers: int) -> bool:
        return all(proc.has_signal(self.status, number, "SigCgt") for number in numbers)

    def awaits(self, number: int) -> bool:
        """Whether it takes the signal by sigwait or a signalfd.

        One that blocks every signal is a supervisor, or about to fork.
        """
        blocks_all = proc.has_signal(self.status, signal.SIGSYS, "SigBlk")
        return proc.has_signal(self.status, number, "SigBlk") and not blocks_all

    def _text_of(self, path: str) -> str:
        if path.startswith("/") and os.path.isfile(path := f"/proc/{self.pid}/root{path}"):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                return file.read(_MOST_SCRIPT_BYTES)
        return ""

    def script_traps(self, number: int) -> bool:
        known = (name for name in dir(signal) if name.isalnum() and name.startswith("SIG"))
        names = [name[3:] for name in known if getattr(signal, name) == number]
        scripts = [proc.link(f"/proc/{self.pid}/fd/{fd}") for fd in (255, 10)]  # where shells keep theirs
        texts = [*self.words, *map(self._text_of, scripts)]
        homes = [proc.link(f"/proc/{self.pid}/cwd"), *map(os.path.dirname, filter(None, scripts))]
        for line in _SOURCING.findall("\n".join(texts))[:_MOST_SOURCED_FILES]:
            path = re.sub(r"[\"']", "", line)
            tail = re.sub(r".*(\)|}|\$\w+)/", "", path)  # a variable in front most likely names one of these
            texts += [self._text_of(os.path.join(home, tail.split()[0])) for home in homes if tail.split()]
        spellings = "|".join([*names, str(number)])
        trap = rf"""^[^#\n]*\btrap\s+('[^']*'|"[^"]*"|\S+)([ \t]+\w+)*[ \t]+(SIG)?({spellings})\b"""
        return any(re.search(trap, text, re.MULTILINE | re.IGNORECASE) for text in texts)

    def has_other_use_for(self, number: int) -> bool:
        if not self.is_known and (_SYSTEM_DIRECTORIES.match(self.program) or self.catches(*_TIDYING_UP)):
            return True
        maps = try_read(f"/proc/{self.pid}/maps") or ""
        is_unasked = any(number in each and _names_runtime(maps, names) for names, each in _RUNTIMES.items())
        return is_unasked or proc.serves_fuse(self.pid)

    def only_serves(self, family: list[_Process]) -> bool:
        """Whether it is an unknown program that launches or watches another one."""
        children = [each for each in family if each.parent == self.pid and each.program != self.program]
        launches = any(self.words[-1] == child.words[-1] or self.size < child.size for child in children)
        return not self.is_known and (launches or "--pid" in self.words)

    @property
    def size(self) -> int:
        return sum(proc.resident(self.pid)[:2])

    def is_worker_of(self, parent: _Process) -> bool:
        """A worker is a fork of its parent, or the same interpreter with an option such as -c in place of a script."""
        has_own_script = self.words[1:2] != parent.words[1:2] and not "".join(self.words[1:2]).startswith("-")
        return self.program == parent.program and (
            self.words == parent.words or not (self.is_shell or has_own_script)
        )


def _is_trapping_script(process: _Process, number: int) -> bool:
    """A shell with a trap on EXIT catches every signal, and each catches SIGINT, so then only the script can tell."""
    if not (process.is_shell and process.catches(number)):
        return False
    return (
        process.script_traps(number) if process.catches(*_NEVER_WANTED) or number == signal.SIGINT else True
    )


def _is_catching_program(process: _Process, number: int, family: list[_Process]) -> bool:
    """A blocked signal just waits, and a Go program ignores a user signal that it did not ask for."""
    if process.catches(*_NEVER_WANTED):
        takes_it = process.catches(_A_REAL_TIME_SIGNAL) and number in (signal.SIGUSR1, signal.SIGUSR2)
    else:
        takes_it = process.catches(number) or process.awaits(number)
    return takes_it and not (
        process.is_shell or process.has_other_use_for(number) or process.only_serves(family)
    )


def find(pids: list[int], number: int, target: str | None, main_pid: int, listeners: list[int]) -> list[int]:
    """`target` is the owner's word instead of the rule: `main`, or a glob for a program's or a script's name."""
    if target == "main":
        return [main_pid]
    family = [process for process in map(_Process, pids) if process.words]
    listening = [p.pid for p in family if p.pid in listeners and p.catches(number) and not target]
    if target:
        chosen = [p for p in family if fnmatch.filter(_names_of(p), target)]
    else:
        chosen = [p for p in family if _is_trapping_script(p, number)]
    if not (target or chosen or listening):
        chosen = [p for p in family if _is_catching_program(p, number, family)]
    by_pid = {process.pid: process for process in chosen}
    return listening + [
        p.pid for p in chosen if not (p.parent in by_pid and p.is_worker_of(by_pid[p.parent]))
    ]


def _names_of(process: _Process) -> list[str]:
    """The names that a target may match. For an interpreter they include its first argument, which is its script."""
    script = process.words[1:2]
    names = process.status.get("Name", ""), process.program, process.words[0], *script
    return [os.path.basename(name) for name in names]
