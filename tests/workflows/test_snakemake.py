"""A real Snakemake workflow, with the profile that ships."""

import os
import shlex
import sys
from pathlib import Path

from support import PATIENCE, ROOT, wait_for
from support.pilots import steps

SNAKEFILE = """
rule all:
    input: "old.txt", "new.txt"
    output: "both.txt"
    resources: mem_mb=20
    shell: "cat {{input}} >{{output}}"

rule old:
    output: "old.txt"
    resources: mem_mb=500
    shell: "echo old >>{{output}}; {old}"

rule new:
    output: "new.txt"
    resources: mem_mb=500
    shell: "echo new >>{{output}}; {new}"
"""


def test_a_workflow_finishes_through_an_eviction_without_retries(new_pilot):
    pilot = new_pilot("polling", {"pool": {"overbook": 2}}, mib=800)
    # Together they do not fit. Each stays until the journal has an eviction.
    until_an_eviction = f"until:{pilot.directory}/evicted"
    hold = shlex.join(steps(f"alloc:350:0.002 {until_an_eviction}"))
    (pilot.directory / "Snakefile").write_text(SNAKEFILE.format(old=hold, new=hold))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["snakemake", "--profile", ROOT / "config/snakemake", "--retries", "0"]
    workflow = pilot.spawn(command, env={"PATH": path, "XDG_CACHE_HOME": pilot.directory})
    wait_for(pilot.entries, "an eviction")
    (pilot.directory / "evicted").touch()
    assert workflow.wait(PATIENCE) == 0 and (pilot.directory / "both.txt").read_text() == "old\nnew\n"
    assert [entry["report"]["outcome"] for entry in pilot.entries()] == [
        "evicted",
        "exited",
        "exited",
        "exited",
    ]
