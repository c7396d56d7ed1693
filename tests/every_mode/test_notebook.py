"""A real ipykernel under a limit."""

import pytest
from support import IN_GUEST, wait_for
from support.notebook import Notebook

pytestmark = pytest.mark.parametrize(
    "mode", ["delegated" if IN_GUEST else "polling"], indirect=True, scope="session"
)


@pytest.fixture
def notebook(pilot):
    notebook = Notebook(pilot)
    yield notebook
    notebook.close()


@pytest.mark.long
def test_a_kernel_survives_runaway_cells_and_its_successor_explains_a_kill(notebook):
    pause = 0 if IN_GUEST else 0.003
    runaway = f"junk = []\nfor _ in range(600): junk.append(b'x' * 2**20); time.sleep({pause})"
    notebook.cell("import os, signal, time; answer = 42")
    for _ in range(2):
        assert "pilotcg interrupted this cell" in notebook.cell(runaway)
        assert notebook.cell("del junk; print(answer)") == "42\n"

    counting = """if True:
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        print("listening", flush=True)
        while not heard: time.sleep(0.05)
        pending = lambda: int(open(f"/proc/{os.getppid()}/status").read().split("ShdPnd:")[1].split()[0], 16)
        while pending(): time.sleep(0.05)
        time.sleep(0.5)
        print(len(heard))
    """
    shown = notebook.cell(counting, lambda text: "listening" in text and notebook.manager.interrupt_kernel())
    assert shown == "listening\n1\n"

    notebook.client.execute(f"signal.signal(signal.SIGUSR1, signal.SIG_IGN)\n{runaway}")
    wait_for(lambda: not notebook.manager.is_alive(), "the kernel to be killed")
    notebook.client.stop_channels()
    notebook.manager.restart_kernel(now=True)
    notebook.connect()
    assert "previous kernel was lost. The payload went over its memory limit" in notebook.cell("pass")
