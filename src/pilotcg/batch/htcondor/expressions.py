"""Has HTCondor evaluate the operator's expressions over a job's ad.

A glidein's HTCondor has only the daemons, and no classad_eval. But a daemon evaluates `$INT()` in its
configuration, so the starter is given a log file that cannot exist, and names the result as it gives up.
An `error` line would be plainer, but comes before HTCondor has its string-list functions.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess

from pilotcg.batch.htcondor.ads import Ad
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import libc

_SECONDS = 20.0
_LARGEST, _NO_NUMBER = 10**6, 2 * 10**9  # the answer is in thousandths, and must fit in 31 bits
_MOST_AD_CHARACTERS = 64 * 1024
_STRING_OR_NAME = re.compile(r'"(?:\\"|[^"])*"|([a-z_]\w*)', re.IGNORECASE | re.ASCII)
_RESERVED = frozenset({"my", "target", "self", "parent", "true", "false", "undefined", "error", "is", "isnt"})


def _names_in(expression: str) -> set[str]:
    return {name.lower() for name in _STRING_OR_NAME.findall(expression) if name} - _RESERVED


def _quoted(expression: str) -> str:
    """The expression as a string for eval(), so that no macro or bracket in it affects the line around it."""
    inner = re.sub(r'\\"(?!$)|[\\$]', lambda found: f"\\{ord(found[0][-1]):03o}", expression)
    return 'eval("(' + re.sub(r"[\x00-\x1f]", " ", inner).replace('"', '\\"') + ')")'


def _over(job: Ad, expression: str) -> str:
    """The expression as a number, with the job's attributes that it needs in scope."""
    used: dict[str, str] = {}
    texts, size = [expression], 0
    while texts:
        for name in sorted(_names_in(texts.pop()) - used.keys()):
            if (text := job.expression(name)) and size + len(text) <= _MOST_AD_CHARACTERS:
                used[name], size = text, size + len(text)
                texts.append(text)
    scope = "".join(f"{name} = {_quoted(text)}; " for name, text in used.items())
    return f"real([{scope}TARGET = self; MY = self; _asked = {_quoted(expression)}]._asked)"


def _ask(starter: str, expression: str) -> int:
    lib = os.path.join(os.path.dirname(os.path.dirname(starter)), "lib")
    with open(libc.memory_file("pilotcg-expression"), "wb", buffering=0) as config:
        config.write(os.fsencode(f"ASKED = {expression}\nSTARTER_LOG = /dev/null/answer=$INT(ASKED)\n"))
        libraries, path = f"{lib}:{lib}/condor", f"/proc/self/fd/{config.fileno()}"
        try:
            output = subprocess.run(
                [starter, "-classad"],
                env={"CONDOR_CONFIG": path, "LD_LIBRARY_PATH": libraries},
                pass_fds=[config.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise PilotcgError(f"{starter} did not run: {error}") from None
    if answer := re.search(rb"'/dev/null/answer=(-?\d+)", output.stderr):
        return int(answer[1])
    raise PilotcgError(f"{starter} gave no answer: {os.fsdecode(output.stderr[-200:])}")


def _installed_starter(path: str) -> str | None:
    return shutil.which("condor_starter", path=f"{path}:/usr/sbin")


def _own_starter() -> str | None:
    """The starter's program. It is never taken from the environment, which is the job's. Root's starter hides its path."""
    parent = f"/proc/{os.getppid()}/exe"
    program = os.readlink(parent) if os.path.exists(parent) else ""
    return program if os.path.basename(program) == "condor_starter" else _installed_starter("/usr/local/sbin")


def evaluate(expression: str, job: Ad) -> float | None:
    """None if the result is no number."""
    if not (starter := _own_starter()):
        raise PilotcgError("there is no condor_starter to evaluate it")
    thousandths = f"round(1000 * max({{-{_LARGEST}, min({{v, {_LARGEST}}})}}))"
    answer = _ask(starter, f"[v = {_over(job, expression)}; n = isReal(v) ? {thousandths} : {_NO_NUMBER}].n")
    return None if answer == _NO_NUMBER else answer / 1000


def check(key: str, expression: str) -> str | None:
    """Refuses a bad expression. Returns a caution if there is no HTCondor here to ask."""
    if not (starter := _installed_starter(os.environ.get("PATH", os.defpath))):
        return f"{key} was not checked, since there is no condor_starter on PATH. A bad one has no effect"
    names = _names_in(expression)
    samples = [Ad("".join(f"{name} = {value}\n" for name in names)) for value in ("undefined", 1, '"a"')]
    always_fails = " && ".join(f"isError({_over(sample, expression)})" for sample in samples)
    is_whole = f"{_quoted(f'size({{{expression}}})')} =?= 1"
    try:
        is_good = _ask(starter, f"int({is_whole} && !({always_fails}))")
    except PilotcgError as error:
        return f"{key} was not checked: {error}"
    if not is_good:
        raise Invalid(
            f"{key}: HTCondor cannot evaluate {expression!r} to a number. "
            'Write a ClassAd expression over the job, such as ifThenElse(Owner == "production", 2, 1)'
        )
    return None


def check_all(expressions: dict[str, str]) -> list[str]:
    return list(filter(None, (check(key, expression) for key, expression in expressions.items())))
