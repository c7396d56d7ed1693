"""What a killed payload alone held in shared memory is freed, and nothing else."""

import contextlib
import os
from pathlib import Path

from support import MIB, wait_for

from pilotcg.linux.shared_memory import segments


def test_an_eviction_frees_the_victims_shared_memory_and_spares_its_files_and_what_others_use(pilot):
    own, lent, log = paths = [Path(f"/dev/shm/{os.getpid()}-{name}") for name in ("own", "lent", "log")]
    room, before = pilot.status()["pool"]["limit"] // MIB, segments().keys()
    holdings = f"posix:{own}:30 posix:{lent}:2 segment:20 write:{log}:1"
    victim = pilot.launch(f"{holdings} alloc:{room // 2} say:up hold", room).expect("up")
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.callback(path.unlink, missing_ok=True)
        wait_for(lambda: victim.status["memory"]["used"] > (room // 2 + 50) * MIB)
        borrower = pilot.launch(f"say:up mapped:{lent}", 32, priority=1).expect("up")
        wait_for(lambda: str(lent) in Path(f"/proc/{borrower.status['pid']}/maps").read_text())
        grower = pilot.launch(f"alloc:{room // 2}:0.002 say:up await", room * 3 // 4, priority=1)
        assert (victim.outcome, grower.expect("up").go().outcome) == ("evicted", "exited")
        assert [path.exists() for path in paths] == [False, True, True]
        assert victim.report["memory"]["left_behind"] < 4 * MIB
        assert not [id for id, each in segments().items() if id not in before and each.size == 20 * MIB]


def test_a_payload_that_ends_by_itself_keeps_it(pilot):
    path = Path(f"/dev/shm/{os.getpid()}-result")
    run = pilot.launch(f"posix:{path}:8 say:up await exit:3").expect("up")
    wait_for(lambda: run.status["memory"]["used"] > 8 * MIB)
    assert run.go().outcome == "exited" and path.exists()
    path.unlink()
