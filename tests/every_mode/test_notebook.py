"""A real ipykernel, driven as Jupyter drives it."""

import os
import sys

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from support import IN_GUEST, PATIENCE, wait_for

pytestmark = pytest.mark.parametrize(
    "mode", ["delegated" if IN_GUEST else "polling"], indirect=True, scope="session"
)


class Notebook:
    def __init__(self, pilot):
        pilot.call(
            [sys.executable, "-m", "pilotcg", "notebook", "install", "--memory", "256", "--prefix", "."]
        )
        specs = KernelSpecManager(kernel_dirs=[str(pilot.directory / "share/jupyter/kernels")])
        self.manager = KernelManager(kernel_name="pilotcg", kernel_spec_manager=specs)
        self.manager.connection_file = str(pilot.directory / "connection.json")

        def become_the_user():
            if pilot.slot:
                os.chown(self.manager.connection_file, pilot.slot.uid, -1)
                pilot.slot.enter()

        environment = {**pilot.environment, "HOME": str(pilot.directory)}
        self.manager.start_kernel(env=environment, cwd=pilot.directory, preexec_fn=become_the_user)
        self.connect()

    def connect(self):
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def cell(self, code, on_output=lambda text: None):
        """What the notebook would show under it."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text", "") + "\n".join(content.get("traceback", [])))
            on_output(shown[-1])

        self.client.execute_interactive(code, output_hook=show, timeout=PATIENCE, stop_on_error=False)
        return "".join(shown)


@pytest.fixture
def notebook(pilot):
    notebook = Notebook(pilot)
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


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
