"""Finds the processes that asked for the warning signal. Catching a signal is not the same as asking for it.

1. A shell script with a trap for the signal has asked. So has a program in a known runtime, such as Python or Java,
   unless that runtime catches the signal for itself.
2. Of any other program that catches it, pilotcg cannot be sure. Such a program gets the signal only if no script above
   it asked, and if it is none of the system's own tools, no launcher or monitor, and no FUSE server.
3. Where one that counts has started another, the inner one gets it, unless both are the same program or the outer one
   holds the memory.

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
_NOTABLE_MEMORY = 32 << 20
_TERMINATING = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP}
_RUNTIMES = {  # the name of its program or library, and the signals that it catches unasked
    "perl|php|lua|tclsh": set(),
    "python": {signal.SIGINT},
    "java|jvm": {*_TERMINATING, signal.SIGUSR2},
    "node|nodejs": {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1},
    "dotnet|coreclr": _TERMINATING,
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
        self.size = sum(proc.resident(pid)[:2])
        self.holds_the_memory = False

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

    def only_serves(self, others: list[_Process]) -> bool:
        """Whether it only launches or watches another program."""

        def ends_with(words: list[str]) -> bool:
            return 0 < len(words) < len(self.words) and self.words[-len(words) :] == words

        children = [o for o in others if o.parent == self.pid and o.program != self.program]
        names_one = any(
            ends_with(w) or ends_with(w[1:] if len(w) > 2 else []) for w in (c.words for c in children)
        )
        is_slight = self.size < max(_NOTABLE_MEMORY, sum(child.size for child in children))
        is_launcher = names_one or bool(children and is_slight and not self.is_known)
        line = " ".join([*self.words, ""])
        is_watcher = len(self.words) > 2 and any(f"--pid {other.pid} " in line for other in others)
        return (is_launcher or is_watcher) and not self.holds_the_memory


def _has_asked(process: _Process, number: int, family: list[_Process]) -> bool:
    if not process.catches(number):
        return False
    catches_everything = process.catches(*_NEVER_WANTED)
    if process.is_shell:
        return process.script_traps(number) if catches_everything or number == signal.SIGINT else True
    return not (catches_everything or process.has_other_use_for(number) or process.only_serves(family))


def _is_harmless_to_tell(process: _Process, number: int, family: list[_Process]) -> bool:
    """A blocked signal just waits, and a Go program ignores a user signal that it did not ask for."""
    is_go = process.catches(*_NEVER_WANTED, _A_REAL_TIME_SIGNAL)
    if not (process.awaits(number) or (is_go and number in (signal.SIGUSR1, signal.SIGUSR2))):
        return False
    return not (process.is_shell or process.has_other_use_for(number) or process.only_serves(family))


def _ancestors(process: _Process, by_pid: dict[int, _Process]) -> list[_Process]:
    found: list[_Process] = []
    while (parent := by_pid.get(process.parent)) and parent not in found:
        found.append(process := parent)
    return found


def find(pids: list[int], number: int, target: str | None, main_pid: int) -> list[int]:
    """`target` is the owner's word instead of the rule: `main`, or a glob for a program's or a script's name."""
    family = [process for process in map(_Process, pids) if process.words]
    if target == "main":
        return [main_pid]
    in_all = sum(process.size for process in family)
    for process in family:
        process.holds_the_memory = process.size > max(_NOTABLE_MEMORY, in_all // 2)
    if target:
        chosen = [p for p in family if fnmatch.filter(_names_of(p), target)]
    else:
        chosen = [p for p in family if _has_asked(p, number, family)]
        chosen = chosen or [p for p in family if _is_harmless_to_tell(p, number, family)]
    by_pid, counted = {process.pid: process for process in family}, set(chosen)
    passed_over = set()
    for process in chosen:
        for above in counted.intersection(_ancestors(process, by_pid)):
            is_its_copy = above.program == process.program and (
                above.words == process.words if above.is_shell else not _runs_another_script(process, above)
            )
            is_in_doubt = above.is_known and not (process.is_known or target)
            passed_over.add(process if is_its_copy or is_in_doubt or above.holds_the_memory else above)
    return [process.pid for process in chosen if process not in passed_over]


def _runs_another_script(inner: _Process, outer: _Process) -> bool:
    """Whether it runs a script of its own. A worker process does not, but has an option such as -c."""
    script = "".join(inner.words[1:2])
    return inner.holds_the_memory and not script.startswith("-") and script not in ("", *outer.words[1:2])


def _names_of(process: _Process) -> list[str]:
    """The names that a target may match. For an interpreter they include its first argument, which is its script."""
    script = process.words[1:2]
    names = process.status.get("Name", ""), process.program, process.words[0], *script
    return [os.path.basename(name) for name in names]
