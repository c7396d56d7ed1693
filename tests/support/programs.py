"""The real programs that scripts/test installs."""

import os
import subprocess

from support import IN_GUEST, ROOT
from support.slots import UID

CONDA = (ROOT / "build/conda/bin").resolve()


def apptainer(pilot, *binds, is_squashed=False):
    """The start of a command line that runs the rest in a closed container, with this machine's /usr."""
    image = pilot.directory / "image"
    if not image.exists():
        for name in ("usr", "etc", "proc", "sys", "dev", "tmp", "var/tmp", "srv", "opt", "mnt"):
            (image / name).mkdir(parents=True)
        for name in ("bin", "lib", "lib64"):
            (image / name).symlink_to(f"usr/{name}")
    if is_squashed:  # Apptainer mounts it with squashfuse, which is then one of the payload's processes
        squash = [
            CONDA / "mksquashfs",
            image,
            image.with_suffix(".sqsh"),
            "-quiet",
            "-no-progress",
            "-noappend",
        ]
        subprocess.run(squash, check=True)
        image = image.with_suffix(".sqsh")
    if IN_GUEST:  # Apptainer looks its user up
        subprocess.run("/sbin/modprobe fuse && chmod 666 /dev/fuse", shell=True, check=True)
        subprocess.run(
            f"getent passwd {UID} || echo job:x:{UID}:{UID}::/tmp:/bin/sh >>/etc/passwd; "
            f"getent group {UID} || echo job:x:{UID}: >>/etc/group",
            shell=True,
            capture_output=True,
        )
    closed = ["--userns", "--contain", "--pid", "--ipc", "--cleanenv", "--no-home", "--pwd", "/srv"]
    mounts = [f"--bind={bind}" for bind in ("/usr", f"{ROOT / 'src'}:/opt", *binds)]
    return [
        "env",
        f"PATH={CONDA}:/usr/bin",
        str(CONDA / "apptainer"),
        "--silent",
        "exec",
        *closed,
        *mounts,
        str(image),
    ]


def sandbox_for(pilot, ad=""):
    """A job's directory beside the pilot's private one, and the environment that a starter would give."""
    sandbox, private = (
        pilot.directory / f"sandbox{len(os.listdir(pilot.directory))}",
        pilot.directory / "private",
    )
    sandbox.mkdir()
    private.mkdir(exist_ok=True)
    (private / "token").write_text("canary")
    (sandbox / ".job.ad").write_text(f'GlobalJobId = "ap#{sandbox.name}"\n{ad}')
    if pilot.slot:
        os.chown(sandbox, UID, UID)
    return sandbox, {
        "cwd": sandbox,
        "env": {"_CONDOR_SCRATCH_DIR": sandbox, "_CONDOR_JOB_AD": sandbox / ".job.ad"},
    }
