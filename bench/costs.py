"""`costs.py launches|drag`, in the guest: what a launch takes beside its peers, and how much a payload is slowed."""

import json
import subprocess
import sys
from pathlib import Path

from results import Results, spread
from support import ROOT
from support.pilots import PILOTCG, Pilot
from support.slots import CGROUPS, Slot

from pilotcg.linux.files import counters

HERE = Path(__file__).parent
results = Results("-".join(sys.argv[1:]))


def new_pilot(command=PILOTCG):
    """Root's, because the peers need root and all must be launched alike."""
    slot = Slot("flat", 512, uid=0)
    return Pilot("delegated", slot=slot, command=command).start(
        {"pool": {"overbook": 2}}, "--cgroup", slot.path
    )


def rollup(pid):
    fields = counters(Path(f"/proc/{pid}/smaps_rollup").read_text())
    return {
        "private": (fields["Private_Clean"] + fields["Private_Dirty"]) / 1024,
        "rss": fields["Rss"] / 1024,
    }


def time_launches(pilot, rounds, peers):
    commands = {"pilotcg": [*PILOTCG, "run", "--memory", "64", "--", "true"], **peers}
    process = pilot.spawn(
        [sys.executable, HERE / "launches.py", str(rounds), json.dumps(commands)],
        stdout=subprocess.PIPE,
        env={"PYTHONPATH": None},
    )
    return {name: spread(times) for name, times in json.loads(process.communicate()[0]).items()}


def runexec_in_a_cgroup(*runexec):
    """It needs a cgroup to itself."""
    (CGROUPS / "runexec").mkdir(exist_ok=True)
    (CGROUPS / "runexec/cgroup.subtree_control").write_text("+memory +cpu +cpuset +io +pids")
    script = f'd={CGROUPS}/runexec/$$; mkdir $d; echo $$ >$d/cgroup.procs; exec "$@"'
    options = ["--quiet", "--no-container", "--memlimit", "64MB", "--output", "/dev/null", "--", "true"]
    return ["sh", "-ec", script, "sh", *runexec, *options]


def peers():
    """Each makes a cgroup with a memory limit, runs `true` in it, and removes it."""
    runexec = f"import sys; sys.path.append('{ROOT}/build/benchexec'); from benchexec.runexecutor import main; main()"
    (CGROUPS / "plain").mkdir()
    (CGROUPS / "plain/cgroup.subtree_control").write_text("+memory")
    plain = f"d={CGROUPS}/plain/$$; mkdir $d; echo 64M >$d/memory.max; (echo 0 >$d/cgroup.procs; exec /bin/true); rmdir $d"
    return {
        "bare interpreter": [sys.executable, "-c", "pass"],
        "runexec": runexec_in_a_cgroup(sys.executable, "-c", runexec),
        "runexec's set-up alone": runexec_in_a_cgroup("true"),
        "libcgroup": [
            "sh",
            "-ec",
            "cgcreate -g memory:plain/j; cgset -r memory.max=64M plain/j; "
            "cgexec -g memory:plain/j true; cgdelete memory:plain/j",
        ],
        "systemd-run": ["systemd-run", "--quiet", "--scope", "-p", "MemoryMax=64M", "true"],
        "plain sub-cgroup": ["sh", "-ec", plain],
    }


def drag(pilot):
    """The payload times itself, so that the launch is left out."""
    disk = Path("/mnt/disk")
    script = f"""modprobe -a loop ext4 crc32c_generic; fallocate -l 400M /run/disk; mkfs.ext4 -q -E nodiscard /run/disk
        mkdir {disk}; mount -o loop /run/disk {disk}; head -c 128M /dev/zero >{disk}/input; sync"""
    subprocess.run(["sh", "-ec", script], check=True, env={"PATH": "/usr/sbin:/usr/bin"})
    works = {
        "CPU-bound": "sum(range(40_000_000))",
        "file-heavy": f"for _ in range(16):\n f = open('{disk}/input', 'rb')\n while f.read(2**20): pass",
    }
    plain = pilot.slot.path / "plain"
    plain.mkdir()
    (plain / "memory.max").write_text("64M")
    for name, work in works.items():
        timed = [
            sys.executable,
            "-IS",
            "-c",
            f"import time\nnow = lambda: (time.perf_counter(), time.process_time())\nstart = now()\n{work}\n"
            "print([after - before for before, after in zip(start, now())])",
        ]
        in_plain = ["sh", "-c", f'echo 0 >{plain}/cgroup.procs; exec "$@"', "sh", *timed]
        ways = {
            "plain": in_plain,
            "pilotcg": [*PILOTCG, "run", "--memory", "64", "--", *timed],
            "pilotcg, warnings on": [
                *PILOTCG,
                "run",
                "--memory",
                "64",
                "--warn-signal",
                "USR1",
                "--",
                *timed,
            ],
            "plain again": in_plain,
        }
        times = {way: [] for way in ways}
        for _ in range(8):
            for way, command in ways.items():
                subprocess.run(
                    ["dd", f"if={disk}/input", "iflag=nocache", "count=0", "status=none"], check=True
                )
                times[way].append(json.loads(pilot.call(command).stdout))
        # The machine's speed drifts, and cancels out of this one.
        waits = {way: spread([1 - cpu / wall for wall, cpu in runs]) for way, runs in times.items()}
        results.add(f"{name}, share of its time off the CPU", waits)
        baseline = times.pop("plain")
        results.add(f"{name}, seconds", spread([wall for wall, _ in baseline]))
        for index, clock in enumerate(("wall time", "CPU time")):
            ratios = {
                way: [a[index] / b[index] for a, b in zip(runs, baseline)] for way, runs in times.items()
            }
            results.add(f"{name}, {clock} over plain", {way: spread(each) for way, each in ratios.items()})


def launches(pilot):
    results.add("launch", time_launches(pilot, 30, peers()))
    runs = [pilot.launch(["sh", "-c", "echo up; read line"]).expect("up") for _ in range(2)]
    results.add("supervisor, MiB", rollup(runs[0].process.pid))


if __name__ == "__main__":
    with new_pilot() as pilot:
        {"launches": launches, "drag": drag}[sys.argv[1]](pilot)
