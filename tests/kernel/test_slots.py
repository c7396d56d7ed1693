"""Finding the slot, carving it, and giving it back."""

import json
import os
import shutil
import subprocess

import pytest
from support import MIB, ROOT, is_alive, wait_for
from support.pilots import PILOTCG, steps
from support.slots import CGROUPS, Slot

FORKING_DAEMONS = ["sh", "-c", "while :; do (sleep 0.3 &); sleep 0.2; done"]
WAYS = [
    ("delegated", "flat"),
    pytest.param("delegated", "scope", marks=pytest.mark.long),
    *(pytest.param("admin", layout, marks=pytest.mark.long) for layout in ("flat", "scope", "slurm")),
]


@pytest.mark.both_kernels
@pytest.mark.parametrize(("mode", "layout"), WAYS)
def test_a_runaway_dies_alone_and_the_slot_is_given_back(new_pilot, mode, layout):
    slot = Slot(layout, 512, pilot=FORKING_DAEMONS)
    before = slot.snapshot()
    pilot = new_pilot(mode, {"payload": {"pids_max": 50}}, "--mode", "auto", "--cpus", "8", slot=slot)
    assert (
        pilot.environment["PILOTCG_MODE"] == mode and pilot.environment["PILOTCG_ADVERTISE_MEMORY"] == "512"
    )
    assert pilot.pool.parent == slot.path
    high, backstop = (int((pilot.pool / name).read_text()) for name in ("memory.high", "memory.max"))
    assert 0.9 * backstop <= high <= 0.95 * backstop and 384 * MIB <= backstop < 500 * MIB

    files = "memory.max memory.high memory.swap.max memory.oom.group pids.max cpu.weight"
    first_look = pilot.run(["sh", "-c", f'cd "$PILOTCG_CGROUP" && cat {files}'], 128, cpus=2)
    weight = "100" if mode == "admin" else "200"  # root knows that the guest has one core
    assert first_look.output.split() == [str(128 * MIB), "max", "0", "1", "50", weight]

    bystander = pilot.resident(20)
    assert pilot.run("alloc:100000", 128).outcome == "memory_limit"
    assert bystander.go().outcome == "exited"
    pilot.assert_settled()
    pilot.cli("stop")
    assert slot.snapshot() == before and is_alive(slot.pilot.pid)


def test_a_busy_slot_can_be_set_up_again_for_16_wrappers_together(new_pilot):
    pilot = new_pilot("delegated", slot=Slot("flat", 1024, pilot=FORKING_DAEMONS))
    pilot.cli("stop")
    pilot.start()
    script = "for i in $(seq 32); do (read line </proc/self/cgroup; echo $line) & done; wait"
    runs = [pilot.launch(["sh", "-c", script], 32) for _ in range(16)]
    for run in runs:  # 512 children, each forked at once, and every one inside
        lines = run.wait().output.splitlines()
        assert len(lines) == 32 and all(line.endswith(f"/payload-{run.report['id']}/job") for line in lines)


def test_the_manager_ends_when_its_slot_is_empty_of_the_pilot(new_pilot, mode):
    pilot = new_pilot(mode, start=False)
    before = pilot.slot.snapshot()
    status = pilot.start().status()
    pilot.slot.pilot.kill()
    wait_for(lambda: not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"]))
    assert pilot.slot.snapshot() == before


def test_nothing_above_the_parent_is_ever_taken_for_the_slot(new_pilot):
    slot = Slot("slurm", 512)
    for name in (".", "cgroup.procs", "cgroup.subtree_control"):
        os.chown(slot.path.parent.parent / name, slot.uid, slot.uid)
    pilot = new_pilot("delegated", slot=slot, start=False)
    assert "nor its parent belongs to" in pilot.cli(*pilot.start_arguments(), expect=1).stderr
    facts = json.loads(pilot.cli("doctor", "--json").stdout)
    assert (facts["mode"], facts["allocation"]) == ("polling", 512 * MIB)
    assert facts["suggested_slot_glob"] == "/sys/fs/cgroup/slurm/job_*/step_*/user/task_*"


def test_root_must_name_its_slot(new_pilot):
    pilot = new_pilot("delegated", slot=Slot("flat", 512, uid=0), start=False)
    assert "--cgroup" in pilot.cli(*pilot.start_arguments(), expect=1).stderr
    assert pilot.start(None, "--cgroup", pilot.slot.path).run("alloc:100000").outcome == "memory_limit"


def test_read_only_cgroups_give_polling_and_no_claim_of_more(new_pilot):
    pilot = new_pilot("delegated", start=False)
    join = f"echo 0 >{pilot.slot.path}/cgroup.procs; mount -o remount,bind,ro /sys/fs/cgroup"
    user = f'exec setpriv --reuid {pilot.slot.uid} --regid {pilot.slot.uid} --clear-groups "$@"'
    command = ["unshare", "-m", "sh", "-ec", f"{join}; {user}", "sh", *PILOTCG, "doctor", "--json"]
    facts = json.loads(subprocess.check_output(command, env=pilot.environment))
    assert facts["mode"] == "polling" and "read-only" in facts["modes"]["delegated"]["reason"]


def test_memory_without_other_controllers_is_enough_and_is_reported(new_pilot):
    slot = Slot("flat", 512, under="memory-only")
    (CGROUPS / "memory-only/cgroup.subtree_control").write_text("-cpu -pids -io")
    pilot = new_pilot("delegated", {"payload": {"pids_max": 10}}, slot=slot)
    assert "cpu.weight is not enforced" in pilot.started.stderr and "pids.max is not" in pilot.started.stderr
    run = pilot.resident(1, then="await alloc:100000")
    assert "controller is not enabled" in pilot.cli("set", run.name, "cpu.weight", "5", expect=1).stderr
    assert run.go().outcome == "memory_limit"
    pilot.cli("stop")
    (CGROUPS / "memory-only/cgroup.subtree_control").write_text("-memory")
    assert "add +memory to" in pilot.cli(*pilot.start_arguments(), expect=1).stderr


_OLDER_KERNEL = """
_ABSENT = ("memory.peak", "cgroup.kill", "memory.swap.max")
_real_open, _real_exists = os.open, os.path.exists

def _open(path, *arguments, **options):
    if path.endswith((*_ABSENT, "memory.pressure")):
        raise OSError(95 if path.endswith("pressure") else 2, "as on an older kernel", path)
    return _real_open(path, *arguments, **options)

os.open, os.path.exists = _open, lambda path: not str(path).endswith(_ABSENT) and _real_exists(path)
"""


def test_verdicts_warnings_and_clean_up_work_without_the_newer_files(new_pilot, tmp_path_factory):
    """The kernel is real; a copy of pilotcg is kept from seeing the files that an older one lacks."""
    copy = tmp_path_factory.mktemp("older")
    for directory in (copy, *copy.parents[:2]):
        directory.chmod(0o755 | directory.stat().st_mode)
    shutil.copytree(ROOT / "src/pilotcg", copy / "pilotcg")
    with open(copy / "pilotcg/linux/files.py", "a") as file:
        file.write(_OLDER_KERNEL)
    pilot = new_pilot("delegated", command=[word.replace(str(ROOT / "src"), str(copy)) for word in PILOTCG])
    for name in ("memory.peak", "cgroup.kill", "memory.swap.max", "memory.pressure"):
        assert name in pilot.started.stderr
    warned = pilot.run("trap:USR1 alloc:100000", warn_signal="USR1")
    assert (warned.outcome, warned.output) == ("memory_limit", "got USR1\n")
    leaver = pilot.launch("daemon:1 await")
    daemon = int(leaver.line())
    assert leaver.go().outcome == "exited" and not is_alive(daemon)
    pilot.assert_settled()


def test_two_pilots_in_one_slot_stay_under_its_limit_together(new_pilot, mode):
    slot = Slot("flat", 768)
    before = slot.snapshot()
    pilots = [new_pilot(mode, {"pool": {"overbook": 2}}, slot=slot) for _ in range(2)]
    backstops = [int((pilot.pool / "memory.max").read_text()) for pilot in pilots]
    assert sum(backstops) < 700 * MIB and min(backstops) > 250 * MIB
    runs = [pilot.launch("alloc:100000", 700) for pilot in pilots]
    assert [run.outcome for run in runs] == ["evicted"] * 2
    slot.assert_pilot_unharmed()
    pilots[0].cli("stop")
    wait_for(lambda: pilots[1].status()["pool"]["backstop"] > 550 * MIB, "the other to get the room")
    pilots[1].cli("stop")
    assert slot.snapshot() == before


def test_a_pilot_that_outgrows_its_reserve_shrinks_the_pool(new_pilot):
    pilot = new_pilot("delegated")
    older, newer = pilot.resident(130), pilot.resident(130)
    pilot.spawn(steps("alloc:230:0.02 hold"))
    assert newer.outcome == "evicted"
    assert older.go().outcome == "exited"
    pilot.slot.assert_pilot_unharmed()


def test_doctor_and_start_agree_about_a_pilot_in_its_own_pid_namespace(new_pilot):
    pilot = new_pilot("delegated", start=False)
    inside = ["unshare", "--map-current-user", "--pid", "--fork", "--mount-proc", *PILOTCG]
    facts = json.loads(pilot.call([*inside, "doctor", "--json"]).stdout)
    assert facts["mode"] == "polling" and "without --pid" in facts["modes"]["delegated"]["reason"]
    assert "without --pid" in pilot.call([*inside, *map(str, pilot.start_arguments())]).stderr
