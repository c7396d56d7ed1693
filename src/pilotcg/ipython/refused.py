"""Stands in for a kernel that was not admitted. Jupyter shows only what a kernel says, so one has to say why.

python -m pilotcg.ipython.refused TEXT -f CONNECTION_FILE
"""

from __future__ import annotations

import sys
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel


class Refused(Kernel):
    implementation, implementation_version, banner = "pilotcg", "1", ""
    language_info = {"name": "python", "mimetype": "text/x-python", "file_extension": ".py"}  # noqa: RUF012

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        error = {"ename": "KernelRefused", "evalue": self.banner, "traceback": [self.banner]}
        if not silent:
            self.send_response(self.iopub_socket, "error", error)
        return {"status": "error", "execution_count": self.execution_count, **error}


if __name__ == "__main__":
    Refused.banner = sys.argv.pop(1)
    IPKernelApp.launch_instance(kernel_class=Refused)
