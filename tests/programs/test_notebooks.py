"""What people do in notebooks. No kernel is lost to the warning, and every stopped cell says why."""

import contextlib
import json
import sys
import urllib.request

import psutil
import pytest
from support import is_alive, wait_for
from support.notebook import Notebook

LOAD = """
import asyncio, concurrent.futures, ctypes, signal, time
precious = 42
def load(mib):
    parts = []
    for _ in range(mib):
        parts.append(b"x" * 2**20)
        time.sleep(0.008)
async def grow():
    parts = []
    while True:
        parts.append(b"x" * 2**20)
        await asyncio.sleep(0.008)
"""
CELLS = {
    "a function": "load(400)",
    "a magic": "%time load(400)",
    "captured output": "%%capture\nload(400)",
    "a swallowed interrupt": "try: load(400)\nexcept BaseException: pass",
    "await": "await grow()",
    "a shell command": f"!{sys.executable} -c 'import time; [(bytes([1]) * 2**20, time.sleep(0.008)) for _ in range(400)]'",
    "a thread pool": "with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(load, 400).result()",
    "numpy": "import numpy\ndef stack(): return [(numpy.ones(2**17), time.sleep(0.008)) for _ in range(400)]\nstack()",
    "pandas": "import pandas; pandas.read_csv('big.csv')",
}


@pytest.fixture
def notebook(new_pilot):
    pilot = new_pilot("polling", start=False)
    with open(pilot.directory / "big.csv", "w") as file:
        file.writelines(["1,1,1,1,1,1,1,1,1,1\n" * 100_000] * 40)
    notebook = Notebook(pilot)
    notebook.cell(LOAD)
    yield notebook
    notebook.close()


@pytest.mark.parametrize("kind", CELLS)
def test_a_runaway_cell_is_stopped_and_says_why_and_a_smaller_one_then_runs(notebook, kind):
    assert "close to its memory limit" in notebook.cell(CELLS[kind])
    assert notebook.cell("load(60); time.sleep(0.3); print(precious)") == "42\n"


def test_only_a_cell_that_the_warning_stopped_goes_without_its_traceback(notebook):
    assert "Traceback" in notebook.cell("signal.raise_signal(signal.SIGINT)")
    shown = notebook.cell("await grow()")
    assert shown.startswith("MemoryInterrupt: pilotcg interrupted") and "Traceback" not in shown


def test_one_large_allocation_is_not_blamed_on_the_machine(notebook):
    shown = notebook.cell("held = b'x' * (225 << 20); time.sleep(99)")
    assert "close to its memory limit" in shown and "machine" not in shown


def test_install_keeps_the_debugger_and_refuses_sizes_that_cannot_be_meant(pilot):
    install = "notebook", "install", "--memory", "2Gi", "--prefix", "here"
    assert "replaces" not in pilot.cli(*install).stderr
    assert "replaces the earlier kernel" in pilot.cli(*install).stderr
    spec = json.loads((pilot.directory / "here/share/jupyter/kernels/pilotcg/kernel.json").read_text())
    assert spec["metadata"] == {"debugger": True}
    for size in ("4", "2147483648"):
        assert "A bare number is MiB" in pilot.cli("notebook", "install", "--memory", size, expect=2).stderr


def test_a_kernel_ends_when_its_server_is_killed(pilot):
    home = dict.fromkeys(
        ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"),
        pilot.directory / "jupyter",
    )
    pilot.call([sys.executable, "-m", "pilotcg", "notebook", "install", "--memory", "256"], env=home)
    server = pilot.spawn(
        [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", "--log-level=ERROR"],
        env=home,
    )
    # The server tries a port, closes it, writes the file with its address, and only then listens.
    (info_file,) = wait_for(lambda: list(home["IPYTHONDIR"].glob("jpserver-*.json")))
    sockets = psutil.Process(server.pid).net_connections
    wait_for(lambda: any(each.status == psutil.CONN_LISTEN for each in sockets()), "the server to listen")
    info = json.loads(info_file.read_text())
    request = urllib.request.Request(
        f"{info['url']}api/kernels", b'{"name": "pilotcg"}', {"Authorization": f"token {info['token']}"}
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    (kernel,) = wait_for(lambda: pilot.status()["payloads"])
    wait_for(lambda: has_loaded(kernel["pid"]))
    server.kill()
    wait_for(lambda: not is_alive(kernel["pid"]), "the kernel to end")


def has_loaded(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(status.read().split("SigCgt:")[1].split()[0], 16) >> 9 & 1  # SIGUSR1


def test_kernels_are_told_apart_and_one_that_is_evicted_or_finds_no_room_says_so(new_pilot):
    pilot = new_pilot("polling", {"pool": {"overbook": 2}, "warning": {"grace": "1s"}})
    with (
        contextlib.closing(Notebook(pilot, "fit")) as first,
        contextlib.closing(Notebook(pilot, "plots")) as second,
    ):
        assert [each["name"] for each in pilot.status()["payloads"]] == ["fit.ipynb:fit", "plots.ipynb:plots"]
        second.cell("held = b'x' * (140 << 20)")
        grower = pilot.resident(240, 500, priority=1)
        wait_for(lambda: not second.manager.is_alive())
        pilot.resident(1, 140)
        second.restart_once_dead()
        shown = second.cell("1 + 1")
        assert "this machine ran short of memory" in shown and "no room now for a kernel of 256 MiB" in shown
        assert "--memory 128M" in shown and "payload" not in shown

        grower.go().wait()
        second.manager.restart_kernel(now=True)
        second.client.stop_channels()
        second.connect()
        assert (first.cell("print(1)"), second.cell("print(2)")) == ("1\n", "2\n")


def test_the_message_is_true_of_temporary_data_of_views_and_of_what_a_traceback_held(notebook):
    shown = notebook.cell("load(400)")
    assert "temporary data has been freed" in shown and "--memory 384M" in shown
    notebook.cell("import numpy; whole = numpy.ones(100 * 2**17); view = whole[:10]; del whole")
    assert "100 MiB  view" in notebook.cell("%memory")
    assert "IndexError" in notebook.cell("(lambda array: array[99])(view)")
    notebook.cell("%xdel view")
    assert int(notebook.cell("%memory").split()[3]) < 100
