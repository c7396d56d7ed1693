"""Errors that are shown to a person as they are: the thing, the cause and the fix."""

from __future__ import annotations


class PilotcgError(Exception):
    """`kind` names the class on the wire."""

    kind = "failed"


class Invalid(PilotcgError):
    """Bad usage, a bad policy file, or a request that can never be met."""

    kind = "invalid"


class NoRoom(PilotcgError):
    kind = "no_room"


class Denied(PilotcgError):
    kind = "denied"


class Busy(PilotcgError):
    """Over a connection or rate limit. The same request may be sent again."""

    kind = "busy"


class Unreachable(PilotcgError):
    kind = "unreachable"


def of_kind(kind: str, message: str) -> PilotcgError:
    classes = {error.kind: error for error in (Invalid, NoRoom, Denied, Busy)}
    return classes.get(kind, PilotcgError)(message)


def explain(error: BaseException) -> str:
    """An exception in words, without Python's `[Errno 2]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
