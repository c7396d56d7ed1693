"""Starts a pilotcg module in an interpreter that the environment cannot redirect.

    python -I -S boot.py SEARCH_PATH MODULE [ARG]...

A job chooses its own PYTHONPATH and PYTHONHOME, and must still see them, so they are ignored, not unset.
Saved kernelspecs name this file and their module, so neither may move.
"""

import os
import sys


def command_for(module: str) -> "list[str]":
    """The command line that calls `module.main()` with this interpreter and these libraries."""
    script = os.path.abspath(__file__)
    own = os.path.dirname(os.path.dirname(script))
    libraries = [path for path in sys.path if os.path.isabs(path) and ":" not in path]
    return [sys.executable, "-I", "-S", script, ":".join(dict.fromkeys([own, *libraries])), module]


if __name__ == "__main__":
    _, search_path, module_name, *arguments = sys.argv
    sys.path += search_path.split(":")
    sys.argv = ["pilotcg", *arguments]
    raise SystemExit(__import__(module_name, fromlist=["main"]).main())
