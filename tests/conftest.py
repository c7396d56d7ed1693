"""On a host, only polling mode runs. The kernel modes run in the guest, where a skip is a failure."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from support import IN_GUEST, IN_NATIVE, LONG
from support.pilots import Pilot, Site
from support.slots import swap_device

MODES = ["delegated", "admin"] if IN_GUEST else ["polling"]
collect_ignore = (
    ["unit", "host", "packaging", "programs", "static"]
    if IN_GUEST or IN_NATIVE
    else ["kernel", "condor", "glidein", "systemd", "slurm", "static", "programs", "workflows"]
)

if not (IN_GUEST or IN_NATIVE):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def _is_only_for_long_runs(item):
    is_second_mode = getattr(item, "callspec", None) and item.callspec.params.get("mode") == "admin"
    return item.get_closest_marker("long") or (is_second_mode and not item.get_closest_marker("both_modes"))


def pytest_collection_modifyitems(config, items):
    if IN_GUEST and not LONG:
        config.hook.pytest_deselected(items=list(filter(_is_only_for_long_runs, items)))
        items[:] = [item for item in items if not _is_only_for_long_runs(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if (IN_GUEST or IN_NATIVE) and report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def layout(request):
    return getattr(request, "param", "flat")


@pytest.fixture(scope="session")
def sites():
    """The site service for a policy, started when first asked for."""
    running = {}

    def site_for(policy=None):
        key = json.dumps(policy or {})
        return running[key] if key in running else running.setdefault(key, Site(policy))

    yield site_for
    for site in running.values():
        site.stop()


@contextlib.contextmanager
def _pilot_maker(sites):
    with contextlib.ExitStack() as stack:

        def make(mode, policy=None, *arguments, site_policy=None, start=True, **options):
            if mode == "admin" and "site" not in options:
                options["site"] = sites(site_policy)
            pilot = stack.enter_context(Pilot(mode, **options))
            return pilot.start(policy, *arguments) if start else pilot

        yield make


@pytest.fixture
def new_pilot(sites):
    with _pilot_maker(sites) as make:
        yield make


@pytest.fixture(scope="session")
def _lasting_pilot(sites, mode, layout):
    with _pilot_maker(sites) as make:
        yield make(
            mode,
            {"pool": {"overbook": 2}, "warning": {"grace": "10s"}, "payload": {"linger": "1s"}},
            "--cpus",
            "4",
            layout=layout,
        )


@pytest.fixture
def pilot(_lasting_pilot):
    """A 512 MiB pilot at 2x, which tests share because a start is slow under emulation."""
    yield _lasting_pilot
    _lasting_pilot.end_payloads()
    _lasting_pilot.assert_settled()


@pytest.fixture
def swap():
    """A test still has to let its slot use it."""
    with swap_device():
        yield


@pytest.fixture(scope="session")
def disk():
    """A real filesystem: page cache, and a D state when it is frozen.

    The image is in tmpfs. It is allocated here, or its pages would be charged to whoever wrote first.
    """
    assert IN_GUEST
    path = Path("/mnt/disk")
    script = f"""
        modprobe -q crc32c_generic || true  # newer kernels have none
        modprobe -a loop ext4 && fallocate -l 450M /run/disk.img
        mkfs.ext4 -q -m 0 -E nodiscard,lazy_itable_init=0 -O ^has_journal /run/disk.img && mkdir -p {path}
        mount -o loop /run/disk.img {path} && chmod 1777 {path}
    """
    subprocess.run(["sh", "-ec", script], check=True, env={**os.environ, "PATH": "/usr/sbin:/usr/bin"})
    return path
