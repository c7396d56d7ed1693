"""Parsing, and files that are missing. Behaviour is tested on the real kernel."""

import pytest

from pilotcg.errors import PilotcgError
from pilotcg.linux import proc, slot
from pilotcg.linux.cgroup import Cgroup, MemoryStat
from pilotcg.linux.mounts import Mounts
from pilotcg.site.access import matches


def mounts(tmp_path, mountinfo, cgroup):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mountinfo").write_text(mountinfo)
    (tmp_path / "self/cgroup").write_text(cgroup)
    return Mounts(str(tmp_path))


def test_a_v1_host_is_told_what_to_change_and_its_limit_is_read(tmp_path):
    (tmp_path / "v1/job").mkdir(parents=True)
    (tmp_path / "v1/job/memory.stat").write_text("cache 5\nhierarchical_memory_limit 4096\n")
    found = mounts(
        tmp_path, f"1 0 0:1 / {tmp_path}/v1 rw - cgroup cgroup rw,memory\n", "4:memory:/job\n0::/\n"
    )
    assert found.v1_memory_limit() == 4096
    with pytest.raises(PilotcgError, match="unified_cgroup_hierarchy"):
        slot.find_delegated(found, None, 1000)


@pytest.mark.parametrize(
    ("top", "own", "directory"),
    [
        ("/", "/", "/c g"),
        ("/", "/a:b/c", "/c g/a:b/c"),
        ("/job", "/job/x", "/c g/x"),
        ("/job", "/job2", None),
        ("/", "/../x", None),
    ],
)
def test_a_containers_view_of_the_hierarchy(tmp_path, top, own, directory):
    found = mounts(tmp_path, f"1 0 0:1 {top} /c\\040g ro shared:1 - cgroup2 cgroup2 rw\n", f"0::{own}\n")
    assert found.cgroup_of() == directory


def test_missing_files_are_each_reported(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("memory pids\n")
    (tmp_path / "memory.peak").write_text("0\n")
    notes = [note.partition(":")[0] for note in slot.missing_features(Cgroup(str(tmp_path)))]
    assert notes == [
        "no cpu controller",
        "no memory.swap.max",
        "no cgroup.kill",
        "no readable memory.pressure",
    ]


@pytest.mark.parametrize("kernel", ["kernel 70\n", "slab_unreclaimable 15\npagetables 5\n"])
def test_use_is_what_cannot_be_reclaimed(kernel):
    stat = MemoryStat(
        f"anon 100\nfile 1000\nshmem 30\nactive_file 500\ninactive_file 470\nslab_reclaimable 50\n{kernel}"
    )
    assert (stat.used, stat.cache) == (150, 970)


def test_a_process_name_cannot_fake_its_state():
    stat = proc.Stat("7 (a) Z 1 (b\n) D 3 " + " ".join(map(str, range(5, 40))))
    assert (stat.name, stat.state, stat.parent, stat.start) == ("a) Z 1 (b\n", "D", 3, 22)


def test_a_star_in_a_slot_glob_stops_at_a_slash():
    assert matches("/htcondor/*", "/htcondor/slot1.slice") and not matches(
        "/htcondor/*", "/htcondor/slot1/inner"
    )
