"""What the tests, the benchmark and the demo's picture share: real slots, pilots and payloads."""

import os
import time
from pathlib import Path

MIB = 1024 * 1024
ROOT = Path(__file__).resolve().parents[2]
IN_GUEST = bool(os.environ.get("IN_GUEST"))
IN_NATIVE = bool(os.environ.get("IN_NATIVE"))  # under scripts/lab/native
PATIENCE = 240 if IN_GUEST else 120 if IN_NATIVE else 60
# `scripts/test --long`: every trial, and every test in every mode. Under emulation that takes hours.
LONG = bool(os.environ.get("TEST_LONG"))


def wait_for(condition, what="a condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        assert now < deadline, f"gave up waiting for {what}"
        # Asking in the lab is costly, and takes the CPU from whatever is awaited.
        time.sleep(min(3, max(0.2, 2 * (now - began))) if IN_GUEST or IN_NATIVE else 0.02)


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def is_alive(pid):
    return state_of(pid) not in (None, "Z", "X")


def oom_score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def counters(path):
    return {name: int(value) for name, value in map(str.split, Path(path).read_text().splitlines())}
