"""A real ipykernel, driven as Jupyter drives it."""

import os
import sys

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from support import PATIENCE, wait_for


class Notebook:
    def __init__(self, pilot, name="connection"):
        pilot.call(
            [sys.executable, "-m", "pilotcg", "notebook", "install", "--memory", "256", "--prefix", "."]
        )
        specs = KernelSpecManager(kernel_dirs=[str(pilot.directory / "share/jupyter/kernels")])
        self.manager = KernelManager(kernel_name="pilotcg", kernel_spec_manager=specs)
        self.manager.connection_file = str(pilot.directory / f"{name}.json")

        def become_the_user():
            if pilot.slot:
                os.chown(self.manager.connection_file, pilot.slot.uid, -1)
                pilot.slot.enter()

        environment = {
            **pilot.environment,
            "HOME": str(pilot.directory),
            "JPY_SESSION_NAME": f"/home/{name}.ipynb",
        }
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

    def restart_once_dead(self):
        wait_for(lambda: not self.manager.is_alive(), "the kernel to be killed")
        self.client.stop_channels()
        self.manager.restart_kernel(now=True)
        self.connect()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
