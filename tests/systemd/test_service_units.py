"""The shipped units, installed as docs/site-admins.md says, under a real systemd."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

from support import PATIENCE, glidein, wait_for
from support.slots import UID, Slot

from pilotcg.wire import client

SOCKET = "/run/pilotcg/site.sock"
INSTALL = f"""
    mkdir -p /opt/pilotcg /etc/pilotcg && tar -xzf {glidein.TARBALL} -C /opt/pilotcg
    python3 -m compileall -q /opt/pilotcg/lib/pilotcg /opt/pilotcg/lib/attr /opt/pilotcg/lib/attrs /opt/pilotcg/lib/yaml
    echo 'site: {{users: [{UID}], slots: [/batch/*]}}' >/etc/pilotcg/site.yaml
    cp /opt/pilotcg/config/systemd/* /etc/systemd/system/
    systemctl daemon-reload && systemctl enable --now pilotcg-site.socket
"""


def systemctl(*arguments):
    return subprocess.run(["systemctl", *arguments], capture_output=True, text=True).stdout.strip()


def test_the_hardened_service_starts_on_demand_and_its_managers_outlast_it(new_pilot):
    subprocess.run(["sh", "-ec", INSTALL], check=True)
    assert systemctl("is-active", "pilotcg-site.service") == "inactive"
    # A pilot gives the service 15 s to answer. Under emulation its start can take longer, so this caller wakes it.
    assert client.ask_once(client.Connection(SOCKET, PATIENCE), {"op": "site"})["starts"] == 0
    assert systemctl("is-active", "pilotcg-site.service") == "active"
    slot = Slot("scope", 512, under="batch")
    before = slot.snapshot()
    pilot = new_pilot("admin", slot=slot, site=SimpleNamespace(socket=SOCKET))

    run = pilot.resident(1, then="trap:USR1 await alloc:100000", warn_signal="USR1")
    status = pilot.status()
    assert "NoNewPrivs:\t1" in Path(f"/proc/{status['manager_pid']}/status").read_text()
    assert Path(f"/proc/{run.status['pid']}/oom_score_adj").read_text() == "1000\n"
    systemctl("restart", "pilotcg-site.service")
    systemctl("stop", "pilotcg-site.service")
    pilot.cli("set", run.name, "cpu.weight", "5")
    assert pilot.status()["manager_pid"] == status["manager_pid"]
    pilot.await_new_manager(pilot.signal_manager(9))
    assert (run.go().outcome, run.output) == ("memory_limit", "got USR1\n")
    pilot.cli("stop")
    wait_for(lambda: slot.snapshot() == before)
