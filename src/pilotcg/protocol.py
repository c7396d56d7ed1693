"""The wire format: one JSON object per line on a Unix socket.

A request has `op`. Its reply has `ok`, or `error` and `kind`. A message with `event` is not a reply.
"""

from __future__ import annotations

from pilotcg import quickjson
from pilotcg.errors import Invalid, PilotcgError, of_kind

TYPE_CHECKING = False  # importing typing would slow every launch
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]
else:
    Message = dict

MAX_REQUEST_BYTES = 32 * 1024
MAX_NAME_LENGTH = 128
PRIORITY_RANGE = (-1_000_000, 1_000_000)
DEFAULT_SITE_SOCKET = "/run/pilotcg/site.sock"
ID_VARIABLE = "PILOTCG_PAYLOAD_ID"
WITNESS_MARK = "PILOTCG_WITNESS=1"  # in the environment of a supervisor's child that is no payload


def encode(message: Message) -> bytes:
    return quickjson.dumps(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    try:
        message = quickjson.loads(line.decode())
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise Invalid("the message is not a JSON object")
    return message


def failure(error: PilotcgError) -> Message:
    return {"error": str(error), "kind": error.kind}


def checked(reply: Message) -> Message:
    """The reply, unless it carries an error, which is raised."""
    if "error" in reply:
        raise of_kind(reply["kind"], reply["error"])
    return reply
