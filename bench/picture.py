"""`picture.py OUT.svg` runs a small pilot, and saves the screen that `top` draws for it."""

import io
import sys
import time

from rich.console import Console
from support.pilots import Pilot

from pilotcg.cli import dashboard, top

_FRAME = """<svg viewBox="0 0 {width} {height}" xml:space="preserve" xmlns="http://www.w3.org/2000/svg"><style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
{styles}</style><defs>{lines}</defs>{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g></svg>
"""

with Pilot("polling", mib=2048) as pilot:
    pilot.start({"pool": {"overbook": 1.5}, "warning": {"grace": "1m"}}, "--cpus", "8")
    pilot.launch("alloc:560:0.012 spin", 1024, name="reco", priority=5, cpus=4)
    pilot.launch("alloc:310 sleep:3 free:120 hold", 640, name="simulation", cpus=2)
    pilot.launch("trap:USR1 alloc:350:0.02 hold", 384, name="fit", warn_signal="USR1")
    pilot.launch("alloc:90 hold", 512, name="skim", priority=-1)
    pilot.run("alloc:300:0.02 hold", 256, name="leaky")
    time.sleep(3)
    before = pilot.status()
    time.sleep(1)
    status = pilot.status()

console = Console(file=io.StringIO(), record=True, width=100, force_terminal=True)
console.print(dashboard.render(status, console, height=24, cpu=top.cpu_shares(before, status)))
console.save_svg(sys.argv[1], title="pilotcg top", code_format=_FRAME)
