"""A real hard NFS mount, whose server goes away and comes back."""

import subprocess
from pathlib import Path

from support import wait_for


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True, env={"PATH": "/usr/sbin:/usr/bin"})


def test_a_hard_mount_that_keeps_retrying_is_a_stall(new_pilot):
    shell("""
        mkdir -p /srv/export /mnt/nfs; mount -t tmpfs -o mode=777 tmpfs /srv/export
        echo '/srv/export 127.0.0.1(rw,fsid=0,no_subtree_check,insecure)' >/etc/exports
        systemctl start nfs-server; mount -t nfs -o vers=4,hard,timeo=10,lookupcache=none 127.0.0.1:/ /mnt/nfs
    """)
    pilot = new_pilot("delegated", {"stall": {"after": "8s"}})
    run = pilot.launch("say:up miss:/mnt/nfs:99999999").expect("up")
    pid = run.status["pid"]

    def switches():
        return int(Path(f"/proc/{pid}/status").read_text().split("voluntary_ctxt_switches:")[1].split()[0])

    wait_for(lambda: run.status["wall_seconds"] > 10)
    assert run.status["stall"] is None
    # Without its server nfsdcld logs errors in a tight loop, which would starve this test and all later ones.
    shell("rpc.nfsd 0; systemctl kill --signal KILL nfsdcld")
    try:
        stall, before = wait_for(lambda: run.status["stall"]), switches()
        wait_for(lambda: switches() > before + 1, "it to wake for retries")
        assert run.status["stall"] == stall and "rpc_" in stall["detail"]
    finally:
        run.process.kill()
        shell("umount -lf /mnt/nfs")
