"""Starts a pilotcg module in an interpreter that the environment cannot redirect.

    python -I -S boot.py SEARCH_PATH MODULE [ARG]...

A job chooses its own PYTHONPATH and PYTHONHOME, and must still see them, so they are ignored, not unset.
"""

import os
import sys


def command_for(module: str) -> "list[str]":
    """The command line that calls `module.main()` with this interpreter and these libraries."""
    script = os.path.abspath(__file__)
    home = os.path.dirname(os.path.dirname(script))
    standard = os.path.dirname(os.__file__)
    libraries = [
        path
        for path in sys.path
        if os.path.isabs(path) and os.path.isdir(path) and path != standard and _holds_a_dependency(path)
    ]
    return [sys.executable, "-I", "-S", script, ":".join(dict.fromkeys([home, *libraries])), module]


def _holds_a_dependency(path: str) -> bool:
    names = ("attrs", "psutil", "yaml", "rich", "pygments", "markdown_it", "mdurl")
    return any(os.path.isdir(os.path.join(path, name)) for name in names)


if __name__ == "__main__":
    _, search_path, module_name, *arguments = sys.argv
    sys.path += search_path.split(":")
    sys.argv = ["pilotcg", *arguments]
    raise SystemExit(__import__(module_name, fromlist=["main"]).main())
