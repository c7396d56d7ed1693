"""With `auto`, real payloads get the weight, the OOM score and the report of their class."""

from pathlib import Path

from support import wait_for

PRIOR = {
    "memory": 0.1,
    "cpus": 0.01,
    "kinds": ["/300/1/idle = 8 0.01; 1 900 900; " + "20 " * 9 + "20; " + "0 " * 9 + "0"],
}


def test_an_extra_payload_ranks_last_until_a_place_comes_free(new_pilot, mode):
    pilot = new_pilot(mode, {"pool": {"overbook": "auto", "prior": PRIOR}}, mib=512)
    assert pilot.run("alloc:1 sleep:1", 300, kind="idle").report["class"] == "guaranteed"
    first, extra = (pilot.launch("say:up await", 300, kind="idle").expect("up") for _ in range(2))
    assert [run.status["class"] for run in (first, extra)] == ["guaranteed", "extra"]
    assert pilot.run(["true"], 300, kind="idle", guaranteed=True).code == 75
    assert (
        pilot.status()["next_victim"] == extra.status["id"] and "extra" in pilot.cli("status").stdout.split()
    )

    def weight():
        return mode == "polling" or int(Path(extra.status["cgroup"], "cpu.weight").read_text())

    def score(run):
        return int(Path(f"/proc/{run.status['pid']}/oom_score_adj").read_text())

    wait_for(lambda: score(extra) > score(first))
    assert weight() == 1
    first.go().wait()
    wait_for(lambda: extra.status["class"] == "guaranteed" and weight() in (True, 100))
    assert mode == "polling" or weight() == 100
    assert extra.go().report["class"] == "guaranteed"
