"""The wire format: one JSON object per line on a Unix socket. `messages.py` has their types.

A request has `op` and `protocol`, its version; without one it is version 1. Its reply has `ok`, or
`error` and `kind`. A message with `event` is not a reply.
"""

from __future__ import annotations

import json

from pilotcg.errors import Incompatible, Invalid, PilotcgError, of_kind

TYPE_CHECKING = False  # importing typing would slow every launch
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, TypedDict

    class Failure(TypedDict):
        error: str
        kind: str


VERSION = 1
MAX_REQUEST_BYTES = 32 * 1024
MAX_NAME_LENGTH = 128
PRIORITY_RANGE = (-1_000_000, 1_000_000)
DEFAULT_SITE_SOCKET = "/run/pilotcg/site.sock"
PROGRESS_FLAG = "--progress-fd"  # `pilotcg.pilot` gives `run` this first, with a pipe for `messages.Progress`
IN_PLACE_FLAG = "--in-place"  # an observing job wrapper gives this next, so that no supervisor stays
ENVIRONMENT_FLAG = "--environment-fd"  # the job wrapper gives this first, with the job's environment in hex
OWN_SOCKET_PREFIX = "pilotcg-own-"  # of the abstract socket on which a payload in a container can ask
LEDGER_PREFIX = "pilotcg-ledger-"  # of the name of its memory file, which the pilot's id follows
# A command that has this option is a Jupyter kernel.
NOTEBOOK_OPTION = "--IPKernelApp.extra_extensions=pilotcg.ipython"
ID_VARIABLE = "PILOTCG_PAYLOAD_ID"
WITNESS_MARK = "PILOTCG_WITNESS=1"  # in the environment of a supervisor's child that is no payload


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes | str) -> Any:
    """A JSON object. The caller says which type it has, or has `shapes.parse` check."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise Invalid("the message is not a JSON object")
    return message


def require_version(what: str, found: object, own: int) -> None:
    if found != own:
        raise Incompatible(
            f"{what} has format version {found!r:.20}, and this pilotcg has version {own}. Use the release that wrote it"
        )


def failure(error: PilotcgError) -> Failure:
    return {"error": str(error), "kind": error.kind}


def checked(reply: Any) -> Any:
    """The reply, unless it carries an error, which is raised."""
    if "error" in reply:
        raise of_kind(reply["kind"], reply["error"])
    return reply
