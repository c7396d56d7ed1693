"""What polling mode must do by hand, where a cgroup would do it for every process at once."""

import shlex

import psutil
from support import state_of, wait_for
from support.pilots import steps


def test_a_child_born_as_its_payload_is_frozen_is_frozen_and_thawed_too(new_pilot):
    pilot = new_pilot("polling", {"warning": {"at": 0.25, "grace": "10m"}})
    script = f"""
        {shlex.join(steps("await alloc:120 hold"))} <&0 &
        for i in $(seq 40); do sleep 999 & done
        (while :; do last=$!; sleep 999 & kill -9 $last; done) 2>/dev/null &
        echo $$; wait
    """
    run = pilot.launch(["bash", "-c", script], 300, on_warning=shlex.join(steps("say:hooked until:thaw")))
    shell = psutil.Process(int(run.line()))

    def states():
        return {state_of(child.pid) for child in shell.children(recursive=True)} - {None, "Z", "X"}

    run.go()
    wait_for(lambda: "hooked" in run.stderr)
    wait_for(lambda: states() == {"T"}, "every process to stop")
    (pilot.directory / "thaw").touch()
    wait_for(lambda: "T" not in states(), "every process to go on")
