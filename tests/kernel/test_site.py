"""Admin mode: what the pilot's user can and cannot do."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from support import MIB, ROOT, counters, is_alive, wait_for
from support.pilots import PILOTCG, Pilot, Site, steps
from support.slots import SLOT_GLOBS, UID, Slot

from pilotcg.linux import proc
from pilotcg.linux.files import try_read
from pilotcg.site import pilots as site_pilots
from pilotcg.site import usage
from pilotcg.wire import statedir

WITHOUT_ROUNDS = """
from pilotcg import cli
from pilotcg.site.service import Service
Service._clear_up = lambda self: None
cli.main()
"""
LAYOUTS = ["scope", *(pytest.param(layout, marks=pytest.mark.long) for layout in ("flat", "slurm"))]


def writable_files(pilot, cgroup):
    return set(
        pilot.shell(f"cd {cgroup} && find . -maxdepth 1 -writable ! -name job -printf '%f\\n'").stdout.split()
    )


@pytest.fixture(scope="module", params=LAYOUTS)
def prepared(request, sites):
    """An admin-mode pilot whose user loosened all the modes, and opened all the files, that it could."""
    with Pilot("admin", layout=request.param, site=sites()) as pilot:
        slot = pilot.slot.path
        pilot.shell(f"cd {slot}; chmod 777 .; chmod 666 cgroup.procs cgroup.subtree_control; mkdir hideout")
        opener = f"""if True:
            import os, socket, sys
            fds = []
            for name in ("cgroup.procs", "cgroup.subtree_control", "hideout/cgroup.procs", "."):
                try:
                    fds.append(os.open("{slot}/" + name, os.O_RDONLY if name == "." else os.O_WRONLY))
                except OSError:
                    pass
            socket.send_fds(socket.socket(fileno=0), [b"x"], fds)
        """
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pilot.call([sys.executable, "-IS", "-c", opener], stdin=theirs)
            pilot.early_fds = socket.recv_fds(ours, 1, 4)[1]
        assert len(pilot.early_fds) == (1 if request.param == "slurm" else 4)
        yield pilot.start()
        for fd in pilot.early_fds:
            os.close(fd)


ATTEMPTS = {
    "raise its limit": "echo max >$P/memory.max; echo max >$P/job/memory.max; chmod 666 $P/memory.max",
    "move out": "for c in $(find $S -name cgroup.procs ! -path '*/job/*'); do echo $$ >$c; done",
    "replace the pool": "mv $P/.. $S/old; rmdir $P/..; mkdir $S/new $P/../new && echo $$ >$S/new/cgroup.procs",
    "drop a controller": "for c in $S $P/.. $P; do echo -memory >$c/cgroup.subtree_control; done",
    "use a prepared mode": "echo $$ >$S/hideout/cgroup.procs; mkdir $S/later; echo $$ >$S/later/cgroup.procs",
    "use a prepared descriptor": "for fd in $FDS; do for word in $$ -memory -pids; do echo $word >&$fd; done; "
    "mkdir /proc/$$/fd/$fd/later; done",
}


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_a_payload_that_tries_to_escape_still_dies_at_its_limit(prepared, attempt):
    variables = {"S": prepared.slot.path, "FDS": " ".join(map(str, prepared.early_fds))}
    script = f"P=$PILOTCG_CGROUP; {ATTEMPTS[attempt]}; cat /proc/$$/cgroup $P/pids.max; exec tail /dev/zero"
    run = prepared.run(["bash", "-c", script], 32, popen={"env": variables, "pass_fds": prepared.early_fds})
    assert (run.outcome, run.report["memory"]["peak"]) == ("memory_limit", 32 * MIB)
    assert run.output.endswith(f"/payload-{run.report['id']}/job\nmax\n")
    prepared.assert_settled()


def test_the_user_can_write_cpu_weight_and_no_other_file(prepared):
    run = prepared.launch(["sh", "-c", "echo up; read line"]).expect("up")
    cgroup = run.cgroup
    assert writable_files(prepared, cgroup) == {"cpu.weight"}
    assert writable_files(prepared, prepared.pool) == set()
    assert writable_files(prepared, prepared.slot.path) <= {"hideout"}
    prepared.shell(f"echo 321 >{cgroup}/cpu.weight")
    assert run.status["cpu_weight"] == 321
    assert "user_writable" in prepared.cli("set", run.name, "memory.max", "max", expect=1).stderr
    assert run.go().outcome == "exited"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_sites_policy_decides_the_writable_set_and_bounds_the_pilots(new_pilot, layout):
    site_policy = {
        "user_writable": ["pids", "cpu.w*", "memory.*", "memory.swap.max"],
        "pool": {"overbook": 1.5},
        "payload": {"memory_max": "200M"},
    }
    wishes = {
        "user_writable": ["memory.max"],
        "pool": {"overbook": 3},
        "payload": {"memory_max": "100M", "strict": False},
    }
    pilot = new_pilot("admin", wishes, "--memory", "100G", site_policy=site_policy, layout=layout)
    assert pilot.environment["PILOTCG_ADVERTISE_MEMORY"] == "768"
    assert (
        "pool.overbook: 1.5, and not 3" in pilot.started.stderr and "only the 512 MiB" in pilot.started.stderr
    )
    run = pilot.resident(1)
    files = writable_files(pilot, run.cgroup)
    assert {name for name in files if not name.startswith("memory.")} == {
        "pids.max",
        "cpu.weight",
        "cpu.weight.nice",
    }
    assert {"memory.low", "memory.swap.max"} <= files and not {
        "memory.max",
        "memory.high",
        "memory.oom.group",
    } & files
    assert pilot.run(["true"], 101).code == 125
    policy = json.loads(pilot.cli("doctor", "--json", "--config", "policy.yaml").stdout)["policy"]
    assert (policy["pool.overbook"], policy["payload.memory_max"], policy["payload.strict"]) == (
        "1.5",
        "100M",
        "true",
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_user_who_is_not_listed_is_refused(new_pilot, layout):
    pilot = new_pilot("admin", slot=Slot(layout, 512, uid=UID + 1), start=False)
    before = pilot.slot.snapshot()
    assert "site.users" in pilot.cli(*pilot.start_arguments(), expect=1).stderr
    assert pilot.slot.snapshot() == before


def test_roots_manager_never_lives_in_a_cgroup_that_the_user_could_freeze(new_pilot):
    pilot = new_pilot("admin", start=False)
    pilot.shell(f"mkdir {pilot.slot.path}/pilotcg-pilot")
    assert "which is not root's" in pilot.cli(*pilot.start_arguments(), expect=1).stderr
    assert pilot.slot.path.stat().st_uid == UID and not list(pilot.slot.path.glob("pilotcg-pool-*"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_slot_that_is_not_listed_is_refused_and_auto_falls_back(new_pilot, layout):
    elsewhere = {"site": {"users": [UID], "slots": ["/sys/fs/cgroup/elsewhere/*"]}}
    pilot = new_pilot("admin", layout=layout, site_policy=elsewhere, start=False)
    assert "site.slots" in pilot.start(None, "--mode", "auto").started.stderr
    assert pilot.environment["PILOTCG_MODE"] == ("polling" if layout == "slurm" else "delegated")


@pytest.fixture(scope="module")
def other(sites):
    with Pilot("admin", site=sites()) as pilot:
        yield pilot.start()


def test_another_pilots_payloads_and_other_peoples_processes_are_refused(prepared, other):
    mine = prepared.resident(1, name="mine")
    target = ["--state-dir", str(prepared.state_dir)]
    assert "another pilot" in other.run([*PILOTCG, "set", "mine", "cpu.weight", "1", *target]).stderr
    assert "not part of this pilot" in other.cli("stop", *target, expect=1).stderr
    second = prepared.run([*PILOTCG, "start", "--mode", "admin", "--state-dir", "inner"], 100)
    assert second.code == 1 and "may not book more" in second.stderr

    forged = {
        "op": "launch",
        "pid": prepared.slot.pilot.pid,
        "name": "x",
        "memory": MIB,
        "cpus": 1,
        "priority": 0,
    }
    ask = f"""if True:
        import socket
        manager = socket.socket(socket.AF_UNIX)
        manager.connect("state/manager.sock")
        manager.send(b'{json.dumps(forged)}\\n')
        print(manager.recv(999))
    """
    assert "not the caller" in prepared.call([sys.executable, "-IS", "-c", ask]).stdout
    assert mine.status["cpu_weight"] == 100 and mine.go().outcome == "exited"


def test_payloads_stay_confined_and_manageable_through_a_restart_of_the_service(new_pilot):
    site = Site()
    try:
        pilot = new_pilot("admin", site=site)
        run = pilot.resident(1, then="await alloc:100000")
        site.stop()
        site.start()
        pilot.cli("set", run.name, "cpu.weight", "7")
        assert (run.cgroup / "cpu.weight").read_text() == "7\n"
        assert run.go().outcome == "memory_limit" and pilot.run(["true"]).code == 0
        status = pilot.status()
        pilot.slot.clean_up()  # the batch system's own
        assert not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"])
    finally:
        site.stop()


def test_the_service_can_bring_a_manager_back_with_its_payloads_before_its_first_round(new_pilot):
    site = Site(command=[sys.executable, "-c", WITHOUT_ROUNDS])
    try:
        pilot = new_pilot("admin", site=site)
        run, before = pilot.resident(1), pilot.status()
        for restarts in (False, True):
            if restarts:
                site.stop()
                site.start()
            # Another test's service may hold the ledger too, and would hide that this one does not.
            held = proc.descriptors(site.process.pid).values()
            assert any(before["pilot_id"] in target for target in held)
        os.killpg(before["watchdog_pid"], signal.SIGKILL)
        wait_for(lambda: statedir.read_info(pilot.home)["keepers"][0][0] != before["watchdog_pid"])
        assert run.status["id"] == before["payloads"][0]["id"] and run.go().outcome == "exited"
    finally:
        site.stop()


def test_garbage_and_silent_clients_delay_nobody(new_pilot, sites):
    pilot = new_pilot("admin", start=False)
    nuisance = f"""if True:
        import random, socket, sys
        dice, held = random.Random(3), []
        requests = [b"", b'{{"op": "start"', b'{{"op":"start","settings":7}}\\n', b"[" * 9000 + b"\\n", b"x" * 99999]
        for data in requests + [dice.randbytes(200) for _ in range(20)]:
            held.append(socket.socket(socket.AF_UNIX))
            held[-1].connect({sites().socket!r})
            try:
                held[-1].sendall(data)
            except OSError:
                pass
        print("up", flush=True)
        sys.stdin.read()
    """
    process = pilot.spawn(
        [sys.executable, "-IS", "-c", nuisance], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert process.stdout.readline() == b"up\n"
    assert pilot.start().run(["true"]).report["mode"] == "admin"
    assert "Traceback" not in (sites().directory / "log").read_text()


def test_a_policy_file_that_others_can_write_is_refused(sites):
    config = sites().directory / "loose.yaml"
    config.write_text("{}")
    config.chmod(0o664)
    done = subprocess.run([*PILOTCG, "site", "serve", "--config", config], capture_output=True, text=True)
    assert done.returncode == 2 and f"chmod go-w {config}" in done.stderr
    done = subprocess.run([*PILOTCG, "site", "check", "--json", "--config", config], capture_output=True)
    assert (done.returncode, json.loads(done.stdout)["service"]) == (2, "fails")


def test_check_knows_a_node_that_has_run_no_job_and_status_fails_without_a_service(tmp_path):
    (config := tmp_path / "site.yaml").write_text(
        "site: {users: [0], slots: [/sys/fs/cgroup/fresh.slice/htcondor/*]}"
    )
    Path("/sys/fs/cgroup/fresh.slice").mkdir()
    said = subprocess.check_output([*PILOTCG, "site", "check", "--config", config], text=True)
    assert "0 may book 6 times the memory" in said and "will give pilots admin mode" in said
    assert subprocess.run([*PILOTCG, "site", "status", "--socket", tmp_path / "none"]).returncode == 1


def test_a_payload_that_holds_its_pools_lock_does_not_outlive_its_job(new_pilot):
    pilot = new_pilot("admin", layout="slurm")
    run = pilot.launch(["sh", "-c", 'echo up; exec flock -F "$PILOTCG_CGROUP/.." sleep 600']).expect("up")
    pool, payload = pilot.pool, run.status["pid"]
    for leaf in ("manager", "pilot"):
        (pilot.slot.path / f"pilotcg-{leaf}/cgroup.kill").write_text("1")
    wait_for(lambda: not (is_alive(payload) or pool.exists()), "root to clear up")


@pytest.fixture(scope="module", params=["flat", pytest.param("scope", marks=pytest.mark.long)])
def delegated(request):
    with Pilot("delegated", layout=request.param) as pilot:
        yield pilot.start()


def test_without_root_tampering_is_undone_and_reported(delegated):
    script = """cd "$PILOTCG_CGROUP"; echo max >memory.max; echo 55 >cpu.weight
        while grep -q max memory.max; do sleep 0.1; done; cat cpu.weight; exec tail /dev/zero"""
    run = delegated.run(["sh", "-c", script])
    assert (run.outcome, run.report["tampered"], run.output) == ("memory_limit", ["memory.max"], "55\n")


def test_a_payload_that_moves_out_is_moved_back(delegated):
    script = f"""cd {delegated.slot.path} && mkdir hideout && echo $$ >hideout/cgroup.procs || exit
        until grep -q /job /proc/$$/cgroup; do sleep 0.1; done; exec tail /dev/zero"""
    run = delegated.run(["sh", "-c", script])
    assert (run.outcome, run.report["tampered"]) == ("memory_limit", ["cgroup.procs"])


@pytest.mark.both_kernels
def test_a_sealed_payload_cannot_lift_its_limit(delegated):
    script = f"""id -u; unshare -Urm sh -c 'echo nested; umount /sys/fs/cgroup && echo unmounted'
        for p in {delegated.pool}/payload-* /sys/fs/cgroup /sys/fs/cgroup/.. /proc/$PPID/root$PILOTCG_CGROUP; do
            echo max >$p/memory.max && echo lifted $p
        done; exec tail /dev/zero"""
    run = delegated.run(["sh", "-c", script], seal=True)
    assert (run.outcome, run.output, run.report["tampered"]) == ("memory_limit", f"{UID}\nnested\n", [])


def test_seal_in_a_slot_that_nobody_delegated_is_refused_without_root(new_pilot):
    run = new_pilot("delegated", None, "--mode", "auto", layout="slurm").run("say:ran", seal=True)
    assert (run.code, run.output) == (125, "") and "cannot be sealed" in run.stderr


def test_seal_without_user_namespaces_is_a_clear_error(delegated):
    knob = Path("/proc/sys/user/max_user_namespaces")
    before = knob.read_text()
    knob.write_text("0")
    try:
        run = delegated.run(steps("say:ran"), seal=True)
    finally:
        knob.write_text(before)
    assert (run.code, run.outcome, run.output) == (125, "refused", "")
    assert "user.max_user_namespaces" in run.stderr
    wait_for(lambda: delegated.entries()[-1]["report"] == run.report)


def test_the_brake_follows_a_limit_that_the_user_may_raise(new_pilot, mode):
    policy = {"user_writable": ["memory.max"]}
    pilot = new_pilot(mode, policy, site_policy=policy)
    script = f"""cd "$PILOTCG_CGROUP"; echo 200M >memory.max
        until grep -qx {180 * MIB} memory.high; do sleep 0.1; done; exec "$@" """
    run = pilot.run(["sh", "-c", script, "sh", *steps("alloc:150")], 100, warn_signal="USR1")
    assert (run.outcome, run.report["warnings"], run.report["memory"]["limit"]) == ("exited", 0, 200 * MIB)


def test_root_touches_nothing_for_a_caller_in_a_cgroup_of_its_own_making(new_pilot):
    pilot = new_pilot("admin", start=False)
    own = pilot.slot.path / "own"
    script = f'mkdir {own} && echo $$ >{own}/cgroup.procs && exec "$@"'
    done = pilot.call(["sh", "-c", script, "sh", *PILOTCG, *map(str, pilot.start_arguments())])
    assert done.returncode == 1 and "which is not root's" in done.stderr
    assert not list(Path("/run/pilotcg/slots").glob(f"{pilot.slot.path.stat().st_ino}.json"))
    assert [path.name for path in pilot.slot.path.iterdir() if path.is_dir()] == ["own"]


def test_no_figure_of_a_pilots_gets_it_more_cores_than_its_slot_has(new_pilot):
    strict = yaml.safe_load((ROOT / "config/site-strict.yaml").read_text())
    del strict["site"]
    pilot = new_pilot("admin", {"pool": {"overbook_cpus": 9}}, "--cpus", "64", site_policy=strict)
    run = pilot.resident(1, cpus=64)
    assert (run.cgroup / "cpu.max").read_text() == "100000 100000\n" and pilot.status()["pool"]["cpus"] == 1
    assert pilot.run(["true"]).code == 75


def roots_pilots():
    return set(Path("/run/pilotcg/pilots").iterdir())


def test_root_leaves_nothing_after_a_reload_whatever_process_the_pilot_named(new_pilot):
    site = Site({"site": {"users": [UID]}})
    try:
        site.config.write_text(yaml.safe_dump({"site": {"users": [UID], "slots": SLOT_GLOBS}}))
        site.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "event=reload" in (site.directory / "log").read_text())
        for everything in (False, True):
            pilot = new_pilot("admin", None, "--pilot-pid", "1", site=site, layout="slurm")
            pool, manager = pilot.pool, pilot.status()["manager_pid"]
            ((pilot.slot.path if everything else pilot.slot.pilots_cgroup) / "cgroup.kill").write_text("1")
            wait_for(lambda p=pool, m=manager: not (p.exists() or is_alive(m)), "root to clear up")
    finally:
        site.stop()


@pytest.mark.parametrize("who_gives_up", ["pilot", "service"])
def test_a_start_that_is_given_up_leaves_the_slot_as_it_was(new_pilot, sites, who_gives_up):
    pilot, before = new_pilot("admin", start=False), roots_pilots()
    as_it_was = pilot.slot.snapshot()
    start = pilot.spawn([*PILOTCG, *map(str, pilot.start_arguments())], stderr=subprocess.DEVNULL)
    while start.poll() is None and not list(pilot.slot.path.glob("pilotcg-pool-*")):
        time.sleep(0.02)
    if who_gives_up == "pilot":
        start.kill()
    else:  # as the service does when the time is up
        os.kill(max(child.pid for child in psutil.Process(sites().process.pid).children()), signal.SIGKILL)
    assert start.wait() != 0

    def is_cleared():  # a manager that was still starting may leave its log
        marks = [
            each / name for each in roots_pilots() - before for name in ("unclaimed", "pool", "pilot.json")
        ]
        return not any(map(Path.exists, marks)) and pilot.slot.snapshot() == as_it_was

    wait_for(is_cleared, "root to clear up")
    wait_for(lambda: (pilot.slot.path / "cgroup.procs").read_text().split() == [str(pilot.slot.pilot.pid)])


def test_another_service_leaves_alone_a_start_that_has_not_yet_been_answered(new_pilot, sites):
    pilot, service = new_pilot("admin", start=False), psutil.Process(sites().process.pid)
    start = pilot.spawn([*PILOTCG, *map(str, pilot.start_arguments())], stdout=subprocess.DEVNULL)
    (pool,) = wait_for(lambda: list(pilot.slot.path.glob("pilotcg-pool-*")))
    service.suspend()
    try:
        wait_for(lambda: not any(is_alive(worker.pid) for worker in service.children()), "its worker to end")
        site_pilots.tend(set(), write_usage=lambda _: False)
    finally:
        service.resume()
    assert pool.exists() and start.wait() == 0


def test_a_pilot_whose_slot_vanishes_has_its_usage_recorded_with_the_job_that_it_named(new_pilot, sites):
    pilot = new_pilot("admin", start=False)
    (pilot.directory / "ad").write_text('GlobalJobId = "ap#7.0 cpu_seconds=0"\n')
    pilot.start(env={"_CONDOR_JOB_AD": pilot.directory / "ad"})
    pilot.resident(100, then="burn:3 say:done await").expect("done")
    used = counters(pilot.slot.path / "cpu.stat")["usage_usec"] / 1e6

    def is_sampled():
        samples = [json.loads(try_read(f"{each}/usage.json") or "{}") for each in site_pilots.directories()]
        return any(
            "ap#7" in str(each.get("job")) and each.get("cpu_seconds", 0) >= used - 0.01 for each in samples
        )

    wait_for(is_sampled, "the service's next sample")
    pilot.slot.clean_up()

    def records():  # whichever of the tests' services sees the end first writes it
        lines = [
            line
            for log in sites().directory.parent.glob("site-*/log")
            for line in log.read_text().splitlines()
        ]
        return [record for record in usage.in_log(lines)[0] if "ap#7" in record.get("job", "")]

    (record,) = wait_for(records)
    assert (record["job"], record["job_named_by"], record["uid"]) == ("ap#7.0 cpu_seconds=0", "pilot", UID)
    assert record["cpu_seconds"] == pytest.approx(used, rel=0.1) and record["payload_peak_bytes"] > 100 * MIB
