"""Errors that are shown to a person as they are: the thing, the cause and the fix."""

from __future__ import annotations


class PilotcgError(Exception):
    """`kind` names the class on the wire."""

    kind = "failed"


class Invalid(PilotcgError):
    """Bad usage, a bad policy file, or a request that can never be met."""

    kind = "invalid"


class NoRoom(PilotcgError):
    """The memory is not there now. The same request may succeed later."""

    kind = "no_room"


class Denied(PilotcgError):
    """The policy, or the caller's place in the pilot, does not allow it."""

    kind = "denied"


class Busy(PilotcgError):
    """Over a connection or rate limit. The same request may be sent again."""

    kind = "busy"


class NotFound(PilotcgError):
    """No running payload has that name."""

    kind = "not_found"


class Unreachable(PilotcgError):
    """No manager answers."""

    kind = "unreachable"


class Incompatible(PilotcgError):
    """A message or saved state comes from a release whose format this one does not know."""

    kind = "incompatible"


class StillRunning(PilotcgError):
    """A wait for a payload timed out."""

    kind = "still_running"


def of_kind(kind: str, message: str) -> PilotcgError:
    classes = {error.kind: error for error in PilotcgError.__subclasses__() if "kind" in vars(error)}
    return classes.get(kind, PilotcgError)(message)


def explain(error: BaseException) -> str:
    """An exception in words, without Python's `[Errno 2]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
