"""Slots as batch systems make them. Only ever in the guest."""

import contextlib
import itertools
import os
import signal
import subprocess
from pathlib import Path

from support import IN_GUEST, MIB, counters, is_alive, wait_for

CGROUPS = Path("/sys/fs/cgroup")
UID = 4242
SLOT_GLOBS = ["/sys/fs/cgroup/htcondor/*", "/slurm/job_*/step_*/user/task_*"]
_numbers = itertools.count()


def _make(path):
    assert IN_GUEST, "this machine's cgroups are not ours"
    if not path.exists():
        _make(path.parent)
        (path.parent / "cgroup.subtree_control").write_text("+memory +pids +cpu +io")
        path.mkdir()


@contextlib.contextmanager
def swap_device():
    """512 MiB on a RAM disk. Under emulation zram compresses so slowly that a pause is given up."""
    assert IN_GUEST
    options = {"shell": True, "check": True, "env": {"PATH": "/usr/sbin:/usr/bin"}}
    subprocess.run(
        "modprobe brd rd_nr=1 rd_size=524288 && mkswap -q /dev/ram0 && swapon /dev/ram0", **options
    )
    try:
        yield
    finally:
        subprocess.run("swapoff /dev/ram0", **options)


class Slot:
    """`flat` and `scope` are HTCondor's layouts, and `slurm` delegates nothing. A pilot idles in it."""

    def __init__(self, layout, mib, *, uid=UID, pilot=("sleep", "infinity"), under="htcondor"):
        self.uid, number = uid, f"{os.getpid()}{next(_numbers)}"
        if layout == "slurm":
            self.limited = CGROUPS / f"slurm/job_{number}"
            self.path = self.limited / "step_batch/user/task_0"
        else:
            self.limited = self.path = CGROUPS / under / (f"slot{number}" + ".slice" * (layout == "scope"))
        _make(self.path)
        self._first_home = self.path
        if layout == "scope":
            self._first_home = self.path / f"slot{number}.scope"
            _make(self._first_home)
        (self.limited / "memory.max").write_text(str(mib * MIB) if mib else "max")
        (self.limited / "memory.swap.max").write_text("0")
        (self.limited / "memory.oom.group").write_text("1")
        if layout != "slurm":
            for name in (".", "cgroup.procs", "cgroup.subtree_control"):
                os.chown(self.path / name, uid, uid)
        self.pilot = None
        self.pilot = subprocess.Popen(pilot, preexec_fn=self.enter, cwd="/")

    @property
    def pilots_cgroup(self):
        if self.pilot is None:
            return self._first_home
        return CGROUPS / Path(f"/proc/{self.pilot.pid}/cgroup").read_text().strip()[len("0::/") :]

    def enter(self):
        """Become one of the pilot's processes, as the starter makes them."""
        for _ in range(100):
            try:
                (self.pilots_cgroup / "cgroup.procs").write_text("0")
                break
            except OSError:  # the pilot is being moved to its leaf, or back
                pass
        Path("/proc/self/oom_score_adj").write_text("800")
        os.setgroups([])
        os.setgid(self.uid)
        os.setuid(self.uid)

    def snapshot(self):
        """Everything that pilotcg must give back as it found it."""
        entries = {p.name: (p.stat().st_uid, p.stat().st_gid, p.stat().st_mode) for p in self.path.iterdir()}
        top = self.path.stat()
        return entries, top.st_uid, top.st_mode, (self.path / "cgroup.subtree_control").read_text()

    def assert_pilot_unharmed(self):
        assert is_alive(self.pilot.pid)
        assert counters(self.limited / "memory.events.local")["oom"] == 0

    def _kill_all(self):
        """Whether it is empty."""
        try:
            (self.limited / "cgroup.freeze").write_text("0")
            if (self.limited / "cgroup.kill").exists():
                (self.limited / "cgroup.kill").write_text("1")
            else:  # before Linux 5.14
                for procs in self.limited.glob("**/cgroup.procs"):
                    with contextlib.suppress(OSError):
                        for pid in procs.read_text().split():
                            os.kill(int(pid), signal.SIGKILL)
            return not counters(self.limited / "cgroup.events")["populated"]
        except OSError:  # the site service removes what is left of an ended Slurm job
            return not self.limited.exists()

    def clean_up(self):
        """As a batch system does."""
        wait_for(self._kill_all, "the slot to empty")
        self.pilot.wait()
        for directory, _, _ in os.walk(self.limited, topdown=False):
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(directory)
