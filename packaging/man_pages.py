"""`man_pages.py DIRECTORY` writes a page for pilotcg and for each command, from their own help."""

import argparse
import importlib
import sys
from pathlib import Path

from argparse_manpage.manpage import Manpage

from pilotcg.cli import COMMANDS

overview = argparse.ArgumentParser(
    "pilotcg", description="Runs a pilot's payloads, each under its own memory limit."
)
for command, summary in COMMANDS.items():
    overview.add_argument(command, nargs="?", help=f"{summary}; see pilotcg-{command}(1)")
parsers = [overview, *(importlib.import_module(f"pilotcg.cli.{command}").parser() for command in COMMANDS)]
for parser in parsers:
    Path(sys.argv[1], f"{parser.prog.replace(' ', '-')}.1").write_text(str(Manpage(parser)))
