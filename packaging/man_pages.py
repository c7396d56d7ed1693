"""`man_pages.py DIRECTORY` writes a page for each command from its help, and for the policy file from the reference."""

import argparse
import importlib
import re
import sys
import textwrap
from pathlib import Path

from argparse_manpage.manpage import Manpage

from pilotcg.cli import COMMANDS

overview = argparse.ArgumentParser(
    "pilotcg", description="Runs a pilot's payloads, each under its own memory limit."
)
for command, summary in COMMANDS.items():
    overview.add_argument(command, nargs="?", help=f"{summary}; see pilotcg-{command}(1)")
parsers = [overview, *(importlib.import_module(f"pilotcg.cli.{command}").parser() for command in COMMANDS)]
summaries = ["payload manager for grid pilots", *COMMANDS.values()]
for parser, summary in zip(parsers, summaries):
    name = parser.prog.replace(" ", "-")
    heading = f'.TH {name.upper()} 1 "" pilotcg\n.SH NAME\n{name} \\- {summary}\n.SH SYNOPSIS'
    Path(sys.argv[1], f"man1/{name}.1").write_text(
        heading + str(Manpage(parser)).partition(".SH SYNOPSIS")[2]
    )

reference = (Path(__file__).parents[1] / "docs/reference.md").read_text()
example, _, notes = reference.partition("## Policy file")[2].partition("```yaml\n")[2].partition("```\n")
paragraphs = (
    re.sub(r"\[([^]]*)\]\([^)]*\)|`", r"\1", notes.partition("\n## ")[0]).strip().replace("\n\n", "\n.PP\n")
)
# A terminal is narrower than the reference, so each comment goes above its key.
keys = re.sub(
    r"^( *)(\S.*?) +# (.*)$",
    lambda row: textwrap.fill(row[3], 68, initial_indent=f"{row[1]}# ", subsequent_indent=f"{row[1]}# ")
    + f"\n{row[1]}{row[2]}",
    example,
    flags=re.MULTILINE,
)
Path(sys.argv[1], "man5/pilotcg-policy.5").write_text(f""".TH PILOTCG-POLICY 5
.SH NAME
pilotcg-policy \\- the policy file of a site or a pilot
.SH SYNOPSIS
/etc/pilotcg/site.yaml
.SH DESCRIPTION
A policy is a YAML file. Every key is optional, and these are the defaults.
.PP
.EX
{keys}.EE
.PP
{paragraphs}
.SH SEE ALSO
pilotcg-site(1), pilotcg-config(1), and
/usr/share/doc/pilotcg/site-admins.md, which says how a site's policy bounds a pilot's.
""")
