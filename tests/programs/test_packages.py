"""The RPM that scripts/test built. The deb is installed for real, in tests/slurm."""

import os
import re
import subprocess

from support import ROOT

from pilotcg.cli import COMMANDS


def built(ending):
    (package,) = (ROOT / "build/packages").glob(f"pilotcg*-1{ending}")
    return package


def query(*flags, package=None):
    package = package or built(".noarch.rpm")
    return subprocess.check_output(["rpm", "-qp", *flags, package], text=True)


def test_the_rpm_has_the_program_its_units_a_policy_that_stays_and_every_man_page():
    flags = dict(
        line.split(" ") for line in query("--qf", "[%{FILENAMES} %{FILEFLAGS:fflags}\n]").splitlines()
    )
    units = {f"/usr/lib/systemd/system/pilotcg-site.{kind}" for kind in ("service", "socket")}
    pages = {f"/usr/share/man/man1/pilotcg-{command}.1.gz" for command in COMMANDS}
    assert {"/usr/bin/pilotcg", "/opt/pilotcg/lib/pilotcg/boot.py", *units, *pages} <= flags.keys()
    assert flags["/etc/pilotcg/site.yaml"] == "cn" and "try-restart" in query("--scripts")
    assert {
        "/usr/share/man/man5/pilotcg-policy.5.gz",
        "/usr/share/doc/pilotcg/site-admins.md",
    } <= flags.keys()


def test_the_rpm_declares_what_it_bundles_and_its_source_rpm_builds_it_again(tmp_path):
    bundled = re.findall(r"/([\w.]+)-([\d.]+)\.dist-info\n", query("--list"))
    declared = re.findall(r"bundled\(python3dist\((.*)\)\) = (.*)", query("--provides"))
    assert len(bundled) > 2 and {
        (name.lower().replace("_", "-"), version) for name, version in bundled
    } == set(declared)
    subprocess.run(
        ["rpmbuild", "--quiet", "--define", f"_topdir {tmp_path}", "--rebuild", built(".src.rpm")], check=True
    )
    assert query("--list", package=next(tmp_path.glob("RPMS/noarch/*.rpm"))) == query("--list")


def test_the_packaged_manual_links_to_files_that_are_in_the_package(tmp_path):
    subprocess.run(["dpkg-deb", "--extract", built("_all.deb"), tmp_path], check=True)
    manual = "/usr/share/doc/pilotcg"
    text = "".join(page.read_text() for page in (tmp_path / manual[1:]).glob("*.md"))
    links = {os.path.join(manual, link) for link in re.findall(r"\]\(([\w./-]+)[)#]", text)}
    assert len(links) > 10 and [link for link in links if not (tmp_path / link[1:]).exists()] == []


def errors_of(*command):
    return set(
        re.findall(
            r"\bE: (?:pilotcg: )?(\S+)", subprocess.run(command, capture_output=True, text=True).stdout
        )
    )


def test_the_linters_miss_only_a_licence_and_a_signature():
    rpms = built(".noarch.rpm"), built(".src.rpm")
    assert errors_of("rpmlint", "-c", ROOT / "packaging/rpmlint.toml", *rpms) == {"no-signature"}
    assert errors_of("lintian", "--allow-root", built("_all.deb")) == {"no-copyright-file"}
