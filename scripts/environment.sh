# shellcheck shell=bash
# Set-up that scripts/test, demo and bench share. Source it from the top of the checkout.

LAB_PACKAGES=(qemu-system-x86 busybox-static cpio kmod xz-utils mmdebstrap e2fsprogs python3-venv)

can_apt() { [[ $EUID == 0 ]] && command -v apt-get >/dev/null; }

# True if these packages are there. As root on Debian or Ubuntu, it installs what is missing.
have_packages() {
  command -v dpkg-query >/dev/null || return 1
  local installed
  installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)
  ((installed == $#)) && compgen -G '/var/lib/apt/lists/*_Packages*' >/dev/null && return
  can_apt || return 1
  echo "installing $*" >&2
  apt-get update -qq >&2 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

prepare_lab() { [[ $(uname -m) == x86_64 ]] && have_packages "${LAB_PACKAGES[@]}"; }

# The real programs that tests run as payloads. Those that Debian lacks come from conda-forge, into build/conda.
prepare_programs() {
  have_packages default-jdk-headless nodejs mpich libmpich-dev make gcc libc6-dev fuse-overlayfs r-base-core golang-go \
    rpm rpmlint lintian || return
  [[ -x build/conda/bin/apptainer && -x build/conda/bin/prmon && -x build/conda/bin/squashfuse_ll ]] ||
    micromamba create -qy -p "$PWD/build/conda" -c conda-forge apptainer squashfs-tools squashfuse prmon python=3.14 >&2
}

# Debian's package would start a server, so promtool is only unpacked from it.
prepare_promtool() {
  [[ ! -x build/prometheus/usr/bin/promtool ]] || return 0
  local package=prometheus
  apt-cache show promtool >/dev/null 2>&1 && package=promtool
  mkdir -p build/prometheus && (cd build/prometheus && apt-get download -qq $package 2>/dev/null && dpkg-deb -x ./*.deb .)
}

explain_lab() {
  echo "The guest needs x86-64 Debian or Ubuntu. Run this as root, or first: apt-get install ${LAB_PACKAGES[*]}"
}

# The system's Python if it will do: it is built to be fast, which counts under emulation.
default_python() {
  local python
  for python in /usr/bin/python3 python3; do
    if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
      echo "$python" && return
    fi
  done
  can_apt && apt-get update -qq >&2 && apt-get install -y -qq python3-venv >&2 && echo /usr/bin/python3 && return
  echo "pilotcg needs Python 3.9 or later with venv. On Debian or Ubuntu: apt-get install python3-venv" >&2
  return 1
}

# make_venv DIRECTORY EXTRAS [PYTHON [PIP_OPTION]...]
make_venv() {
  local python=${3:-} stamp
  stamp="$PWD $2 $(cksum <pyproject.toml)"
  [[ -f $1/stamp && $(<"$1/stamp") == "$stamp" ]] && return
  [[ $python ]] || python=$(default_python) || return
  echo "setting up $1" >&2
  [[ -x $1/bin/pip ]] || "$python" -m venv "$1" || return
  local install=("$1/bin/python" -m pip install --quiet --disable-pip-version-check)
  "${install[@]}" 'pip>=22' && "${install[@]}" "${@:4}" --editable ".${2:+[$2]}" || return
  echo "$stamp" >"$1/stamp"
}

# DIRAC and Snakemake need Python 3.11, and have a venv to themselves. DIRAC's gfal2-python is left out:
# it has to be compiled against the grid's storage libraries, and no test moves data.
# Its JobAgent imports two database clients, which real pilots get from DIRACOS.
prepare_workflows() {
  local venv=.venv-workflows
  have_packages swig libssl-dev libmariadb-dev pkgconf python3-dev gcc && make_venv $venv workflows || return
  $venv/bin/python -c 'import DIRAC.WorkloadManagementSystem.Agent.JobAgent' 2>/dev/null && return
  $venv/bin/pip install --quiet --no-deps 'DIRAC>=9.1,<9.2' &&
    $venv/bin/python -c 'from importlib.metadata import requires
print(*(each for each in requires("DIRAC") if "extra" not in each and "gfal2" not in each), sep="\n")' |
    $venv/bin/pip install --quiet --no-warn-conflicts --requirement /dev/stdin mysqlclient opensearch-py
}
