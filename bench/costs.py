"""What pilotcg costs: launches, reaction times, memory, idle CPU, scale, and drag on a payload."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from results import Results, seconds_for, spread
from support import IN_GUEST, MIB, ROOT, state_of
from support.pilots import PILOTCG, Pilot
from support.slots import CGROUPS, Slot

from pilotcg.linux.files import counters

HERE = Path(__file__).parent
MODE = "delegated" if IN_GUEST else "polling"
FIRST_LOOK_SECONDS = 80  # by then the manager has had its first look at every payload
IDLE_SECONDS = 300  # one whole round of the rarest check
results = Results("guest" if IN_GUEST else "host")


def new_pilot(mode, mib, policy=None, command=PILOTCG):
    """Root's, in the guest, because the peers need root and all must be launched alike."""
    if mode == "polling":
        return Pilot(mode, mib=mib).start(policy)
    slot = Slot("flat", mib, uid=0)
    return Pilot(mode, slot=slot, command=command).start(policy, "--cgroup", slot.path)


def rollup(pid):
    fields = counters(Path(f"/proc/{pid}/smaps_rollup").read_text())
    return {
        "private": (fields["Private_Clean"] + fields["Private_Dirty"]) / 1024,
        "rss": fields["Rss"] / 1024,
    }


def cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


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
    script = Path(sys.executable).with_name("pilotcg")
    common = {"bare interpreter": [sys.executable, "-c", "pass"]}
    if not IN_GUEST:
        return {**common, "pilotcg, as pip installs it": [str(script), "run", "--memory", "64", "--", "true"]}
    runexec = f"import sys; sys.path.append('{ROOT}/build/benchexec'); from benchexec.runexecutor import main; main()"
    (CGROUPS / "plain").mkdir()
    (CGROUPS / "plain/cgroup.subtree_control").write_text("+memory")
    plain = f"d={CGROUPS}/plain/$$; mkdir $d; echo 64M >$d/memory.max; (echo 0 >$d/cgroup.procs; exec /bin/true); rmdir $d"
    return {
        **common,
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


def brake_to(cgroup, launch, has_reacted):
    """From the brake's counter moving to the reaction, both as this process sees them."""
    with open(cgroup / "memory.events.local", "rb", buffering=0) as events:
        before = events.read().split()[3]
        launch()
        while os.pread(events.fileno(), 200, 0).split()[3] == before:
            time.sleep(0.0005)
    return seconds_for(has_reacted)


def reactions(pilot):
    warning, eviction = [], []
    for _ in range(20):
        run = pilot.launch("trap:USR1 say:up await alloc:100000", warn_signal="USR1").expect("up")
        warning.append(brake_to(run.cgroup, run.go, lambda run=run: run.expect("got USR1")))
        run.end()
    room = pilot.status()["pool"]["limit"] // MIB
    grower = pilot.resident(
        room * 7 // 10,
        room,
        then=f"await alloc:{room // 5} say:up await free:{room // 5} say:up " * 20,
        priority=1,
    )
    for _ in range(20):
        victim = pilot.resident(room // 5)
        pid = victim.status["pid"]

        def is_killed(pid=pid):
            while state_of(pid) == "S":  # an idle victim sleeps until its SIGKILL wakes it
                time.sleep(0.0005)

        eviction.append(brake_to(pilot.pool, grower.go, is_killed))
        assert victim.outcome == "evicted"
        grower.expect("up").go().expect("up")
    results.add("brake to warning", spread(warning))
    results.add("brake to eviction", spread(eviction))


class Crowd:
    """A pilot with many idle payloads."""

    def __init__(self, mode):
        self.pilot = new_pilot(mode, 4096, {"pool": {"overbook": 4}})
        command = [sys.executable, HERE / "crowd.py", self.pilot.state_dir / "manager.sock"]
        self._client = self.pilot.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.keepers = [self.pilot.status()[key] for key in ("manager_pid", "watchdog_pid")]

    def grow_to(self, count):
        self._client.stdin.write(b"%d\n" % count)
        assert self._client.stdout.readline() == b"done\n"

    def cpu_seconds(self):
        return sum(map(cpu_seconds, self.keepers))


def at_scale():
    crowds = {mode: Crowd(mode) for mode in dict.fromkeys([MODE, "polling"])}
    for crowd in crowds.values():
        crowd.grow_to(256)
    time.sleep(FIRST_LOOK_SECONDS)
    before = {mode: crowd.cpu_seconds() for mode, crowd in crowds.items()}
    time.sleep(IDLE_SECONDS)  # side by side, so that a busy machine affects both alike
    shares = {mode: round((c.cpu_seconds() - before[mode]) / IDLE_SECONDS, 5) for mode, c in crowds.items()}
    results.add("idle share of a core, 256 payloads", shares)
    crowd = crowds.pop(MODE)
    for other in crowds.values():
        other.pilot.close()

    with crowd.pilot as pilot:
        for count in (256, 2560):
            crowd.grow_to(count)
            time.sleep(FIRST_LOOK_SECONDS)
            figures = {
                "launch": time_launches(pilot, 30, {"bare interpreter": [sys.executable, "-c", "pass"]}),
                "status": spread([seconds_for(lambda: pilot.cli("status", "--json")) for _ in range(3)]),
                "keepers' RSS, MiB": round(sum(rollup(pid)["rss"] for pid in crowd.keepers), 1),
            }
            results.add(f"{count} payloads", figures)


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
        for _ in range(12):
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
    results.add("launch", time_launches(pilot, 30 if IN_GUEST else 200, peers()))
    runs = [pilot.launch(["sh", "-c", "echo up; read line"]).expect("up") for _ in range(2)]
    results.add("supervisor, MiB", rollup(runs[0].process.pid))


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
    measures = [launches, reactions, drag, at_scale] if IN_GUEST else [launches, at_scale]
    for measure in (each for each in measures if each.__name__ in sys.argv or not sys.argv[1:]):
        if measure is at_scale:
            at_scale()
            continue
        with new_pilot(MODE, 512, {"pool": {"overbook": 2}}) as pilot:
            measure(pilot)


if __name__ == "__main__":
    main()
