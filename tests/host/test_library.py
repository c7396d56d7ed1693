"""`pilotcg.pilot`, as a pilot written in Python uses it."""

import asyncio
import collections
import concurrent.futures
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading

import pytest
from support import LONG, MIB, PATIENCE, ROOT, is_alive, wait_for
from support.pilots import clean_environment, steps

from pilotcg.pilot import (
    Denied,
    Invalid,
    NoRoom,
    NotFound,
    Pilot,
    PilotcgError,
    StillRunning,
    Unreachable,
    needs_a_larger_pilot,
    should_run_again,
)


@pytest.fixture
def library(tmp_path):
    with Pilot.start(memory="512M", mode="polling", state_dir=tmp_path / "state") as pilot:
        yield pilot


def test_the_example_in_the_docs_requeues_what_is_evicted(tmp_path):
    example = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/python-pilots.md").read_text(), re.DOTALL
    ).group(1)
    assert len(example.splitlines()) <= 32
    grow = "alloc:280 write:{0}:1 until:{1}".format
    tasks = [
        {"command": steps(grow("first-is-full", "go-on")), "memory": 360, "name": "first"},
        {"command": steps("until:first-is-full alloc:280 until:go-on"), "memory": 360, "name": "second"},
        {"command": ["true"], "memory": "4G", "name": "too large"},
        {"command": ["true"], "memory": "100M", "name": "third"},
    ]
    options = {"cwd": tmp_path, "env": {**clean_environment(), "TMPDIR": str(tmp_path)}, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", example, "512"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    ) as pilot:
        pilot.stdin.write("".join(json.dumps(task) + "\n" for task in tasks))
        pilot.stdin.close()
        assert pilot.stdout.readline() == "second evicted\n"
        (tmp_path / "go-on").touch()
        rest = {line.strip() for line in pilot.stdout}
    assert pilot.returncode == 0 and rest - {"second evicted"} == {
        "first exited",
        "second exited",
        "third exited",
    }


def test_a_payload_that_the_pilot_cannot_hold_is_known_by_its_report(library):
    report = library.run(steps("alloc:500:0.002 hold"), memory=512, stderr=subprocess.DEVNULL).wait(math.inf)
    assert should_run_again(report) and needs_a_larger_pilot(report)
    job = library.run(["true"], memory=64)
    for mistake in (lambda: job.signal("USR1"), lambda: library.run(["sleep", 1], memory=64)):
        with pytest.raises(Invalid):
            mistake()
    assert not needs_a_larger_pilot(job.wait())


def test_a_job_is_run_changed_signalled_and_reported(library, tmp_path):
    job = library.run(steps("say:up hold"), memory="100M", name="reco", cwd=tmp_path, stdout=subprocess.PIPE)
    assert job.stdout.readline() == b"up\n" and job.poll() is None
    with pytest.raises(StillRunning):
        job.wait(0.01)
    job.resize(200)
    job.set("priority", 4)
    library.set("reco", "cpu.weight", 300)
    (shown,) = Pilot.connect(library.state_dir).status()["payloads"]
    assert (shown["id"], shown["memory"]["limit"], shown["priority"], shown["cpu_weight"]) == (
        job.id,
        200 * MIB,
        4,
        300,
    )
    job.signal(signal.SIGKILL)
    assert (job.wait()["outcome"], job.wait()["cause"], job.poll()["signal"]) == ("signaled", None, 9)
    job.stdout.close()


def test_each_failure_has_its_type(library, tmp_path):
    quiet = {"stderr": subprocess.DEVNULL}
    job = library.run(["sleep", "1000"], memory=500, **quiet)
    for error, attempt in [
        (NoRoom, lambda: library.run(["true"], memory=100, wait="10ms", **quiet)),
        (Invalid, lambda: library.run(["true"], memory="1T", **quiet)),
        (Invalid, lambda: library.run(["true"], memory="plenty")),
        (Invalid, lambda: library.run("true", memory=1)),
        (Invalid, lambda: library.run(["a\0b"], memory=1)),
        (PilotcgError, lambda: library.run(["true"], memory=1, cwd="/nonexistent")),
        (NotFound, lambda: library.resize("nobody", 5)),
        (Denied, lambda: job.set("memory.max", "max")),
        (Unreachable, lambda: Pilot.connect(tmp_path)),
        (Invalid, lambda: Pilot.start(overbook=0.5)),
    ]:
        with pytest.raises(error):
            attempt()
    assert library.run(["no-such-command"], memory=5, **quiet).wait()["outcome"] == "refused"
    os.kill(library.status()["payloads"][0]["supervisor_pid"], signal.SIGKILL)
    assert job.wait()["cause"] == "supervisor_lost"


def test_it_works_from_threads_and_leaves_no_trace_on_its_process(tmp_path, capfd):
    def traces():
        return [signal.getsignal(number) for number in range(1, 32)], sorted(os.listdir("/proc/self/fd"))

    before = traces()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        pilot = threads.submit(Pilot.start, memory=256, mode="polling", state_dir=tmp_path).result()
        with pilot:
            jobs = list(
                threads.map(lambda n: pilot.run(steps(f"exit:{n}"), memory=100, wait="5m"), range(16))
            )
            codes = [report["exit_code"] for report in threads.map(lambda job: job.wait(), jobs + jobs)]
            manager = pilot.status()["manager_pid"]
    assert codes == [*range(16)] * 2 and not is_alive(manager)
    assert traces() == before and capfd.readouterr() == ("", "")


def test_futures_work_with_the_standard_librarys_waits(library):
    jobs = [library.run(steps(f"await exit:{n}"), memory=32, stdin=subprocess.PIPE) for n in range(4)]
    futures = [job.future() for job in jobs]
    assert not futures[0].cancel() and not concurrent.futures.wait(futures, timeout=0.01).done
    jobs[2].stdin.close()
    assert next(concurrent.futures.as_completed(futures)).result()["exit_code"] == 2
    for job in jobs:
        job.stdin.close()
    assert jobs[3].wait() is futures[3].result() is jobs[3].future().result()
    assert [future.result(PATIENCE)["exit_code"] for future in futures] == [0, 1, 2, 3]
    wait_for(lambda: "pilotcg" not in [thread.name for thread in threading.enumerate()])


def test_one_asyncio_pilot_runs_hundreds_of_payloads_with_a_constant_number_of_threads(tmp_path):
    """Each payload ends only when 200 run, or when the last has started."""
    running, threads, count = collections.deque(), [], 1000 if LONG else 250

    async def work(pilot):
        ends = []
        for number in range(count):
            if len(running) == 200:
                running.popleft().stdin.close()
                await ends[number - 200]
            command = ["sh", "-c", f"read line; exit {number % 7}"]
            running.append(await asyncio.to_thread(pilot.run, command, memory=8, stdin=subprocess.PIPE))
            ends.append(asyncio.wrap_future(running[-1].future()))
            threads.append(threading.active_count())
        assert len(pilot.status()["payloads"]) == 200
        for job in running:
            job.stdin.close()
        return [report["exit_code"] for report in await asyncio.gather(*ends)]

    before = threading.active_count()
    with Pilot.start(memory="8G", mode="polling", state_dir=tmp_path) as pilot:
        assert asyncio.run(work(pilot)) == [number % 7 for number in range(count)]
    assert max(threads) <= before + 3  # the library's one, and asyncio's own


@pytest.mark.parametrize(("method", "number"), [("terminate", 15), ("kill", 9)])
def test_terminate_and_kill_reach_every_process(library, method, number):
    job = library.run(steps("pid daemon:1 hold"), memory=64, stdout=subprocess.PIPE)
    with job.stdout:
        main, daemon = int(job.stdout.readline()), int(job.stdout.readline())
    getattr(job, method)()
    report = job.wait()
    assert (job.pid, report["signal"], report["leftover_processes"], is_alive(daemon)) == (
        main,
        number,
        0,
        False,
    )
    assert report["terminated"] == (method == "terminate")
    getattr(job, method)()


def test_a_payloads_kill_0_spares_its_pilot(tmp_path):
    program = """if True:
        from pilotcg.pilot import Pilot
        with Pilot.start(memory="400M", mode="polling", state_dir=".") as pilot:
            print(pilot.run(["bash", "-c", "trap 'kill 0' EXIT; sleep 9 &"], memory=50).wait()["outcome"])
    """
    done = subprocess.run(
        [sys.executable, "-c", program], start_new_session=True, cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0 and done.stdout


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_copy_of_a_handle_harms_nothing(library):
    job = library.run(steps("await exit:3"), memory=64, stdin=subprocess.PIPE)
    with pickle.loads(pickle.dumps(library)) as copy:
        assert copy.run(["true"], memory=8).wait()["outcome"] == "exited"
    with pytest.raises(Invalid, match="only in the process"):
        pickle.dumps(job)

    if (child := os.fork()) == 0:
        refusals = 0
        try:
            with library:
                refusals += library.run(["true"], memory=8).future().result(PATIENCE)["exit_code"] == 0
            for attempt in (library.stop, job.poll, job.future, job.kill, job.terminate):
                try:
                    attempt()
                except Denied:
                    refusals += 1
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
    job.stdin.close()
    assert job.wait()["exit_code"] == 3
