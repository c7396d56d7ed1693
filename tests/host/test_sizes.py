"""A pilot takes any limit that it can see, and a payload is told its own size in the same places."""

import ctypes
import os
import resource

import pytest
from support import MIB

from pilotcg import batch
from pilotcg.linux import proc, slot
from pilotcg.linux.mounts import Mounts


def limit(kind, mib):
    return lambda: resource.setrlimit(kind, (mib * MIB, mib * MIB))


GRANTS = {
    "Grid Engine": ({"NSLOTS": 3}, limit(resource.RLIMIT_AS, 2048)),
    "LSF": ({"LSB_DJOB_NUMPROC": 3, "LSB_CG_MEMLIMIT": "0x80000000"}, lambda: None),
    "PBS": ({"NCPUS": 3}, limit(resource.RLIMIT_RSS, 2048)),
    "Torque": ({"PBS_NUM_PPN": 3}, limit(resource.RLIMIT_RSS, 2048)),
    "an outer pilot under Slurm": (
        {"SLURM_CPUS_ON_NODE": 3, "PILOTCG_MEMORY_LIMIT": 2048 * MIB},
        lambda: None,
    ),
}


@pytest.mark.parametrize("system", GRANTS)
def test_a_pilot_takes_its_grant(new_pilot, system):
    variables, before = GRANTS[system]
    pilot = new_pilot("polling", mib=None, start=False).start(env=variables, before=before)
    pool = pilot.status()["pool"]
    assert (pool["allocation"], pool["cpus"]) == (
        2048 * MIB,
        3,
    ) and "found no limit" not in pilot.started.stderr


def test_a_pilot_that_finds_no_limit_says_so(monkeypatch):
    monkeypatch.setattr(slot, "memory_ceiling", lambda: proc.host_memory()[0])
    assert [note.split()[-1] for note in batch.notes_on_size(None, None)] == ["--memory", "--cpus"]
    assert batch.notes_on_size(MIB, 1) == []


@pytest.mark.parametrize(
    ("mount", "controller", "files"),
    [
        ("cgroup2 cgroup2 rw", "", {"cpu.max": "150000 100000\n", "job/cpu.max": "max 100000\n"}),
        (
            "cgroup cgroup rw,cpu,cpuacct",
            "cpu,cpuacct",
            {"cpu.cfs_quota_us": "75000", "cpu.cfs_period_us": "50000"},
        ),
    ],
)
def test_a_containers_cpu_quota_is_found(tmp_path, mount, controller, files):
    texts = {f"cg/{name}": text for name, text in files.items()}
    texts |= {
        "self/mountinfo": f"1 0 0:1 / {tmp_path}/cg rw - {mount}",
        "self/cgroup": f"0:{controller}:/job",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Mounts(str(tmp_path)).cpu_quota() == 1.5


@pytest.mark.parametrize(("cpus", "told"), [(2, "400 200 2 cpu=2 2"), (None, "400 50 8 cpu=8 8")])
def test_what_told_the_pilot_its_size_tells_a_payload_the_payloads(pilot, cpus, told):
    variables = {"SLURM_MEM_PER_NODE": 16000, "SLURM_MEM_PER_CPU": 2000, "SLURM_CPUS_ON_NODE": 8}
    variables |= {"SLURM_TRES_PER_TASK": "cpu=8", "NSLOTS": 8}
    script = f"echo $(ulimit -Hm) {' '.join(f'${name}' for name in variables)} $NCPUS"
    options = {"env": variables, "before": limit(resource.RLIMIT_RSS, 16000)}
    assert pilot.run(["bash", "-c", script], 400, cpus=cpus, popen=options).output == f"{400 * 1024} {told}\n"


def test_a_pilot_without_a_stated_size_sets_no_ulimit(pilot):
    assert pilot.run(["bash", "-c", "ulimit -Hm"]).output == "unlimited\n"


@pytest.mark.parametrize("keeps_descriptor", [True, False])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_terabyte_map_counts_as_what_its_file_holds(tmp_path, keeps_descriptor, is_sparse):
    libc, path = ctypes.CDLL(None), tmp_path / "data.mdb"
    path.write_bytes(b"x" * 4 * MIB)
    os.truncate(path, 1 << 40 if is_sparse else 4 * MIB)
    libc.mmap.restype, length = ctypes.c_void_p, ctypes.c_size_t(1 << 40)
    with open(path) as file:
        address = libc.mmap(None, length, 1, 1, file.fileno(), ctypes.c_long(0))
        if not keeps_descriptor:
            file.close()
        assert proc.files_in_use(os.getpid())[str(path)] == pytest.approx(4 * MIB, rel=0.1)
    libc.munmap(ctypes.c_void_p(address), length)
