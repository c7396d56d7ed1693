"""A glidein's work directory, with stand-ins for the helper scripts that glideinWMS puts there."""

import subprocess

from support import ROOT

TARBALL = ROOT / "build/pilotcg.tar.gz"

_CONFIG_HELPERS = """\
gconfig_get() {
  awk -v key="$1" '$1 == key { value = substr($0, length(key) + 2) } END { if (value != "") print value }' "$2"
}
gconfig_add() { echo "$*" >>"$glidein_config"; }
add_condor_vars_line() { echo "$*" >>"$condor_vars_file"; }
"""
_ERROR_GEN = '#!/bin/sh\necho "$@" >otrb_output.xml\n'
_JOB_WRAPPER = '#!/bin/sh\nexport THEIR_WRAPPER_RAN=yes\nexec "$@"\n'


def unpack(directory):
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xzf", TARBALL, "-C", directory], check=True)
    return directory / "bin/pilotcg"


def prepare(work, **attributes):
    unpack(work / "pilotcg")
    for directory in ("condor_config.d", ".gwms.d/exec/cleanup"):
        (work / directory).mkdir(parents=True, exist_ok=True)
    for name, text in {
        "helpers": _CONFIG_HELPERS,
        "error_gen": _ERROR_GEN,
        "condor_job_wrapper.sh": _JOB_WRAPPER,
    }.items():
        (work / name).write_text(text)
        (work / name).chmod(0o755)
    known = {
        "ADD_CONFIG_LINE_SOURCE": work / "helpers",
        "ERROR_GEN_PATH": work / "error_gen",
        "CONDOR_VARS_FILE": work / "condor_vars.lst",
        "GLIDEIN_WORK_DIR": work,
        "GLIDECLIENT_PILOTCG_DIR": work / "pilotcg",
    }
    (work / "glidein_config").write_text(
        "".join(f"{key} {value}\n" for key, value in {**known, **attributes}.items())
    )


def attributes_of(work):
    return dict(line.split(" ", 1) for line in (work / "glidein_config").read_text().splitlines())
