"""The RPM that scripts/test built. The deb is installed for real, in tests/slurm."""

import subprocess

from support import ROOT

from pilotcg.cli import COMMANDS


def query(*flags):
    (package,) = (ROOT / "build/packages").glob("pilotcg-*-1.noarch.rpm")
    return subprocess.check_output(["rpm", "-qp", *flags, package], text=True)


def test_the_rpm_has_the_program_its_units_a_policy_that_stays_and_every_man_page():
    flags = dict(
        line.split(" ") for line in query("--qf", "[%{FILENAMES} %{FILEFLAGS:fflags}\n]").splitlines()
    )
    units = {f"/usr/lib/systemd/system/pilotcg-site.{kind}" for kind in ("service", "socket")}
    pages = {f"/usr/share/man/man1/pilotcg-{command}.1.gz" for command in COMMANDS}
    assert {"/usr/bin/pilotcg", "/opt/pilotcg/lib/pilotcg/boot.py", *units, *pages} <= flags.keys()
    assert flags["/etc/pilotcg/site.yaml"] == "cn" and "try-restart" in query("--scripts")
