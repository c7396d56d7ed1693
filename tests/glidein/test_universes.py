"""Jobs other than plain ones, in a glidein at 1.5x that has a GPU slot beside its main one."""

import subprocess
import sys

import pytest
from support import MIB, wait_for
from support.condor import Glidein, Job, condor

# The slot is as GLIDEIN_Resource_Slots makes it for "GPUs,1,256,staticextra". HTCondor needs no real device.
CONFIG = """
MACHINE_RESOURCE_GPUs = GPU-0
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES
EXTRA_SLOTS_NUM = 1
EXTRA_MEMORY_MB = 256
NUM_CPUS = $(GLIDEIN_CPUS) + 1
SLOT_TYPE_3 = cpus=1, GPUs=1, ram=256
SLOT_TYPE_3_PARTITIONABLE = false
NUM_SLOTS_TYPE_3 = 1
START = ($(START)) && (SlotTypeID != 3 || TARGET.RequestGPUs > 0)
DedicatedScheduler = "DedicatedScheduler@pilot@localhost"
STARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler
"""


@pytest.fixture(scope="module")
def glidein():
    with Glidein(mib=1024, config=CONFIG, PILOTCG_OVERBOOK_CPUS=1.5) as glidein:
        yield glidein


def test_a_gpu_job_gets_its_device_and_a_limit_while_the_main_slot_is_full(glidein, tmp_path):
    assert (glidein.main_slot()["Cpus"], glidein.main_slot()["Memory"]) == (3, 1536)
    others = Job(f"until:{tmp_path}/end", 512, count=3).await_event("Job executing", times=3)
    job = Job(["/usr/bin/printenv", "CUDA_VISIBLE_DEVICES", "PILOTCG_MEMORY_LIMIT"], 200, "request_gpus = 1")
    assert job.finished()["ExitCode"] == 0 and job.text("out").split() == ["0", str(256 * MIB)]
    (tmp_path / "end").touch()
    others.await_event("Job terminated", times=3)


def test_docker_jobs_are_said_to_be_unmanaged_and_get_no_overbooked_memory(glidein, tmp_path):
    holder = Job(f"until:{tmp_path}/end", 768).await_event("Job executing")
    wait_for(lambda: glidein.main_slot()["Memory"] == 768)
    assert "docker" in glidein.main_slot()["PilotcgUnmanagedJobs"]
    listed = condor("condor_status", "-long:new", glidein.main_slot()["Name"])
    (tmp_path / "slot").write_text(listed.strip("{}\n"))

    def would_start(job):
        (tmp_path / "job").write_text(f"[RequestCpus = 1; {job}]")
        files = ["-file", tmp_path / "slot", "-target-file", tmp_path / "job"]
        return condor("classad_eval", "-quiet", *files, "START").strip()

    assert (
        would_start("RequestMemory = 512") == would_start("RequestMemory = 256; WantDocker = true") == "true"
    )
    assert would_start("RequestMemory = 512; WantDocker = true") == "false"
    (tmp_path / "end").touch()
    holder.finished()


def test_a_job_whose_libraries_would_break_python_runs(glidein, tmp_path):
    for name in ("libz.so.1", "libm.so.6", "libexpat.so.1"):
        (tmp_path / name).write_text("not this one")
    assert subprocess.run([sys.executable, "-V"], env={"LD_LIBRARY_PATH": tmp_path}).returncode
    job = Job(["/usr/bin/printenv", "LD_LIBRARY_PATH"], 128, f"environment = LD_LIBRARY_PATH={tmp_path}")
    assert (job.finished()["ExitCode"], job.text("out"), job.text("err")) == (0, f"{tmp_path}\n", "")


def test_each_node_of_a_parallel_job_is_a_payload(glidein, tmp_path):
    """This comes last, because the schedd keeps a parallel job's claims for ten minutes."""
    job = Job(f"until:{tmp_path}/end", 256, "universe = parallel\nmachine_count = 2")
    wait_for(
        lambda: [p["memory"]["limit"] for p in glidein.status()["payloads"]] == [256 * MIB] * 2, "both nodes"
    )
    (tmp_path / "end").touch()
    job.await_event("Job terminated")
