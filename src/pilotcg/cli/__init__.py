"""The command line. Each command is a module, imported only when it is the one that runs."""

from __future__ import annotations

import gc
import os
import sys

from pilotcg import __version__
from pilotcg.base.text import tell
from pilotcg.errors import Invalid, NoRoom, PilotcgError, explain
from pilotcg.linux import files

COMMANDS = {
    "start": "start a manager for this pilot",
    "run": "run one payload under a memory limit",
    "status": "show the pool and its payloads",
    "top": "watch the pool live",
    "set": "change a running payload's priority or cpu.weight",
    "resize": "change a running payload's memory request",
    "history": "show ended payloads, or one payload's timeline",
    "advise": "replay job history or journals, to choose how far to overbook",
    "fleet": "sum up many pilots' logs, and show whether overbooking pays",
    "stop": "end the payloads and the manager",
    "doctor": "say which mode this host gives, and why",
    "config": "check a policy file",
    "htcondor": "configure a startd to run its jobs under pilotcg",
    "notebook": "install a Jupyter kernel with a memory limit",
    "site": "serve pilots as root, check that policy, or list the node's pilots and their usage",
}

_HELP = """\
usage: pilotcg COMMAND [OPTION]...

Runs a pilot's payloads, each under its own memory limit, so that one cannot kill the rest.

commands:
{commands}
examples:
  eval "$(pilotcg start --overbook 1.25)"
  pilotcg run --memory 2G -- ./reco input.root
  pilotcg stop

`pilotcg COMMAND --help` says more. `pilotcg --version` prints the version.
"""


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    if name in COMMANDS:
        # Importing makes many objects and no garbage, so looking for any would only slow each launch.
        gc.disable()
        command = __import__(f"pilotcg.cli.{name}", fromlist=["main"])
        gc.freeze()
        gc.enable()
        return int(command.main(arguments[1:]))
    if name == "--version":
        print(f"pilotcg {__version__}")
        return 0
    if name not in ("", "-h", "--help", "help"):
        import difflib

        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "`pilotcg --help` lists them"
        raise Invalid(f"there is no command {name!r}. {hint}")
    commands = "".join(f"  {command:10}{summary}\n" for command, summary in COMMANDS.items())
    print(_HELP.format(commands=commands), end="", file=sys.stdout if name else sys.stderr)
    return 0 if name else 2


def main() -> int:
    try:
        files.fill_standard_fds()
        sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115 (None if the caller closed it)
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        from pilotcg.supervisor.main import die_by

        return die_by(2)
    except (PilotcgError, OSError) as error:
        if not isinstance(error, BrokenPipeError):
            tell(explain(error))
        if isinstance(error, OSError):  # or Python would report at exit that it cannot flush
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 2 if isinstance(error, Invalid) else 75 if isinstance(error, NoRoom) else 1
    return status
