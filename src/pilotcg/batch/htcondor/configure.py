"""Writes the startd's configuration fragment, the job wrapper and the cron jobs."""

from __future__ import annotations

import os
import re
import shlex

from pilotcg import boot
from pilotcg.batch.htcondor import fragment
from pilotcg.errors import Invalid
from pilotcg.linux import files
from pilotcg.policy.keys import Policy
from pilotcg.wire.documents import Status
from pilotcg.wire.protocol import ENVIRONMENT_FLAG, IN_PLACE_FLAG

FRAGMENT = "90-pilotcg.config"
SCRIPTS = "pilotcg.d"  # HTCondor reads every file in its configuration directory, but no subdirectory

_WRAPPER_TEXT = """\
#!/bin/sh{privileged}
# Runs each job under pilotcg.

# The supervisor starts without the job's environment, which could break it, and reads that from descriptor 9.
# /proc has it as it was before this shell changed it. _CONDOR_JOB_AD is how a login finds this supervisor.
unset pilotcg_dump
if [ -x {python} ] && [ -r {boot} ] &&
  pilotcg_dump=$(unset LD_PRELOAD LD_AUDIT LD_LIBRARY_PATH; command -p od -An -v -tx1 /proc/$$/environ); then
  unset LD_PRELOAD LD_AUDIT LD_LIBRARY_PATH
  exec /usr/bin/env -i "_CONDOR_JOB_AD=$_CONDOR_JOB_AD" {run} "$@" 9<<END
$pilotcg_dump
END
fi

# That is no fault of the job's.
{without_pilotcg}
"""
_SEND_BACK_TEXT = """\
echo "pilotcg: its supervisor cannot be started on this node" >"${_CONDOR_WRAPPER_ERROR_FILE:-/dev/stderr}"
exit 125"""


def _wrapper(state_dir: str, policy: Policy, chain: list[str]) -> str:
    python = boot.command_for("pilotcg.cli")
    if "=" in python[0]:
        raise Invalid(f"`env` cannot start {python[0]}, which has a = in its path. Use another Python")
    libraries = os.environ.get("LD_LIBRARY_PATH")  # the pilot's, which its Python may need
    variables = [f"LD_LIBRARY_PATH={libraries}"] if libraries else []
    flags = [
        ENVIRONMENT_FLAG,
        "9",
        *[IN_PLACE_FLAG] * policy.observe,
        "--state-dir",
        state_dir,
        "--batch-job",
    ]
    flags += [f"--job-{key.partition('.')[2]}={text}" for key, text in policy.job_expressions.items()]
    flags += [f"--job-kind={policy.kind}"] if policy.kind else []
    flags += [f"--wrapper={path}" for path in chain]
    unmanaged = shlex.join(["exec", *chain]) + ' "$@"'
    return _WRAPPER_TEXT.format(
        # Without -p, bash would take options and functions from the job's environment.
        privileged=" -p" if os.path.realpath("/bin/sh").endswith("/bash") else "",
        python=shlex.quote(python[0]),
        boot=shlex.quote(os.path.abspath(boot.__file__)),
        without_pilotcg=unmanaged if policy.on_failure == "run_unmanaged" else _SEND_BACK_TEXT,
        run=shlex.join([*variables, *python, "run", *flags, "--"]),
    )


def _refuse_overrides(settings: str) -> None:
    """The environment beats every file, and is read after them all."""
    knobs = re.findall(r"(?m)^ *(?:STARTD\.)?(\w+) =|\$\((\w+)", settings)
    taken = {f"_CONDOR_{written or read}".upper() for written, read in knobs}
    if clashes := sorted(name for name in os.environ if name.upper() in taken):
        raise Invalid(
            f"the environment sets {', '.join(clashes)}, which the startd would obey in place of pilotcg's "
            f"configuration. Unset them, and put their values in a file that sorts before {FRAGMENT}"
        )


def configure(
    directory: str,
    state_dir: str,
    status: Status,
    policy: Policy,
    next_wrapper: str | None,
    memory_factor: float,
) -> list[str]:
    """Returns the files written. The fragment comes last, so a failure leaves the startd as it was."""
    scripts = os.path.join(os.path.abspath(directory), SCRIPTS)
    if re.search(r"\$[\w$]*\(|[\x00-\x1f]", scripts):
        raise Invalid(f"HTCondor's configuration cannot hold the path {scripts!r}. Use a plainer directory")
    chain = [os.path.abspath(next_wrapper)] if next_wrapper else []
    if chain == [f"{scripts}/job-wrapper"]:
        raise Invalid("--next-wrapper names pilotcg's own wrapper. Name the one that the startd had before")
    cron = shlex.join([*boot.command_for("pilotcg.batch.htcondor.cron"), state_dir])
    programs = {
        "job-wrapper": _wrapper(state_dir, policy, chain),
        "startd-cron": f"#!/bin/sh\n# Publishes pilotcg's state in the startd's ads.\nexec {cron} \"$@\"\n",
        # A shell is quick enough to come before the startd's first update, which Python may not be.
        "startd-offer": "#!/bin/sh\n# Makes the startd advertise only what can be booked now.\n"
        f"printf %s {shlex.quote(fragment.OFFER_ADS)}\n",
    }
    contents = {f"{scripts}/{name}": (text, 0o755) for name, text in programs.items()}
    settings = fragment.render(scripts, status, policy, memory_factor)
    _refuse_overrides(settings)
    contents[os.path.join(os.path.dirname(scripts), FRAGMENT)] = settings, 0o644
    os.makedirs(scripts, exist_ok=True)
    for path, (text, mode) in contents.items():
        files.replace(path, os.fsencode(text), mode)
    return list(contents)
