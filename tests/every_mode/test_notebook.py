"""A real ipykernel under a limit."""

import re

import pytest
from support import IN_GUEST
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
    notebook.restart_once_dead()
    shown = notebook.cell("pass")
    assert "previous kernel went over its memory limit of 256 MiB" in shown and "payload" not in shown
    assert int(re.search(r"notebook install --memory (\d+)M", shown)[1]) >= 384


def test_every_cell_is_warned_though_del_freed_nothing_and_the_advice_frees_it(notebook):
    pause = 0 if IN_GUEST else 0.02
    grow = f"import time\nrows = Rows()\nwhile True: rows.append(b'x' * 2**20); time.sleep({pause})"
    notebook.cell("class Rows(list): __repr__ = _repr_pretty_ = lambda *_: 'many rows'")
    assert "MiB  rows\nTo free one, run `%xdel rows`" in notebook.cell(grow)
    assert "rows, Out[3]" in notebook.cell("rows")
    assert "MiB  Out[3]\nTo free the results that cells have shown, run `%reset -f out`" in notebook.cell(
        "del rows"
    )
    assert "pilotcg interrupted this cell" in notebook.cell(grow)
    notebook.cell("%reset -f out")
    used = int(re.match(r"This kernel uses (\d+) MiB of its 256 MiB", notebook.cell("%memory"))[1])
    assert used < 128
