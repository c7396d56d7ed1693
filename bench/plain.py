"""Sub-cgroups as pilots make them without pilotcg."""

import itertools
import subprocess

from support import MIB, counters
from support.pilots import steps


def plain_launcher(slot):
    """Each payload's limit directly under the slot's."""
    numbers = itertools.count()

    def launch(request, text):
        cgroup = slot.path / f"job{next(numbers)}"
        cgroup.mkdir()
        (cgroup / "memory.max").write_text(str(request * MIB))
        (cgroup / "memory.oom.group").write_text("1")
        process = subprocess.Popen(steps(text), preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"))

        def outcome():
            if process.poll() is None:
                return None
            hit_its_own = counters(cgroup / "memory.events.local")["oom"]
            return "exited" if process.returncode == 0 else "memory_limit" if hit_its_own else "evicted"

        return outcome

    return launch
