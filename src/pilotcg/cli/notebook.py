"""pilotcg notebook install"""

from __future__ import annotations

import json
import os
import re
import sys

from pilotcg.base.text import tell
from pilotcg.base.units import GIB, MIB, format_size, parse_size
from pilotcg.cli.parsing import Parser, checked, text_for
from pilotcg.errors import Invalid
from pilotcg.linux import files
from pilotcg.wire.protocol import NOTEBOOK_OPTION


def _check_size(text: str) -> None:
    if not 96 * MIB <= (size := parse_size(text)) <= 16 * 1024 * GIB:
        raise Invalid(
            f"{text!r} is {format_size(size)}, which cannot suit a kernel. A bare number is MiB; give a size such as 4G"
        )


def _kernel_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
        raise Invalid(f"Jupyter does not accept {text!r}. Use letters, digits, dots and dashes")
    return text


def parser() -> Parser:
    result = Parser(
        "notebook",
        "Install a Jupyter kernel that runs this Python's ipykernel under a memory limit.",
        "pilotcg notebook install --memory 4G",
    )
    add = result.add_argument
    add("action", choices=["install"])
    add("--memory", metavar="SIZE", type=text_for(_check_size), required=True, help="the kernel's limit")
    add("--name", metavar="NAME", type=checked(_kernel_name), default="pilotcg", help="(default: pilotcg)")
    add("--prefix", metavar="DIR", help="install under DIR/share/jupyter, instead of for this user")
    return result


def kernelspec(python: str, memory: str) -> dict[str, object]:
    run = ["run", "--name", "notebook", "--memory", memory, "--warn-signal", "USR1", "--warn-target", "main"]
    run += ["--report", "{connection_file}.end"]
    # ipykernel's own kernel has the -X option too, for the debugger.
    kernel = [python, "-Xfrozen_modules=off", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.append(NOTEBOOK_OPTION)
    return {
        "argv": [python, "-m", "pilotcg", *run, "--", *kernel],
        "display_name": f"Python 3 ({format_size(parse_size(memory))})",
        "language": "python",
        "metadata": {"debugger": True},
    }


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    data = os.environ.get("JUPYTER_DATA_DIR") or f"{shared}/jupyter"
    home = f"{options.prefix}/share/jupyter" if options.prefix else data
    directory = os.path.join(home, "kernels", options.name)
    os.makedirs(directory, exist_ok=True)
    spec, path = kernelspec(sys.executable, options.memory), f"{directory}/kernel.json"
    replaces = os.path.exists(path)
    files.replace(path, json.dumps(spec, indent=2).encode() + b"\n")
    tell(f"wrote {path}", f'in Jupyter, choose the kernel "{spec["display_name"]}"')
    if replaces:
        tell("it replaces the earlier kernel of that --name. Give another name to have several sizes")
    return 0
