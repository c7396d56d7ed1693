"""The state directory: where commands find a manager, and where its journal stays."""

from __future__ import annotations

import os

from pilotcg.base.clock import attempts
from pilotcg.errors import Invalid
from pilotcg.linux import files
from pilotcg.linux.proc import Process
from pilotcg.wire import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import ManagerInfo

SOCKET = "manager.sock"
INFO = "pilot.json"
JOURNAL = "journal.jsonl"
OLDER_JOURNAL = "journal.jsonl.1"
LOG = "manager.log"
LAST_STATUS = "last-status.json"
PLAN = "plan.json"
CHECKPOINT = "checkpoint.json"  # the totals and what was learnt, for a manager that finds no ledger
FILES = (SOCKET, INFO, JOURNAL, OLDER_JOURNAL, LOG, LAST_STATUS)


def named(flag: str | None) -> str | None:
    path = flag or os.environ.get("PILOTCG_STATE_DIR")
    return files.absolute(path) if path else None


def required(flag: str | None) -> str:
    path = named(flag)
    if path is None:
        raise Invalid(
            "no manager is named. Give a running pilot's directory in --state-dir or PILOTCG_STATE_DIR, "
            'or start one with eval "$(pilotcg start)"'
        )
    return path


def read_info(directory: str) -> ManagerInfo:
    """Empty if no manager has written there."""
    try:
        info: ManagerInfo = protocol.decode(files.try_read(os.path.join(directory, INFO)) or "{}")
    except Invalid:
        return {}
    return info


def is_tended(info: ManagerInfo) -> bool:
    """Whether a manager is running or about to be, so that waiting for it makes sense."""
    return any(Process(*identity).is_alive() for identity in info.get("keepers", ()))


def await_exit(info: ManagerInfo, seconds: float = 5.0) -> None:
    """Wait until the manager and its watchdog have ended."""
    for _ in attempts(seconds, 0.005):
        if not is_tended(info):
            return


def replace_links(state_dir: str) -> None:
    """Replace the links to an ended root manager's files with copies, which outlast root's."""
    for name in FILES:
        if os.path.islink(path := os.path.join(state_dir, name)):
            if name != INFO and os.path.isfile(path):
                with open(path, "rb") as file:
                    files.replace(path, file.read())
            else:
                os.unlink(path)
