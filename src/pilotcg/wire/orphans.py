"""Tells a payload's orphans from the other children of its supervisor, which adopts them all."""

from __future__ import annotations

from pilotcg.linux import proc
from pilotcg.wire.protocol import ID_VARIABLE, WITNESS_MARK


def is_payloads(child: int, supervisor: int, payload_id: str, *, has_other_children: bool) -> bool:
    """A supervisor that inherited children, or is a container's first process, also adopts their orphans.

    Then only the payload's id in the environment shows whose an orphan is.
    """
    environment = proc.environment(child)
    if has_other_children:
        return f"{ID_VARIABLE}={payload_id}" in environment
    is_supervisors_fork = proc.command_line(child) == proc.command_line(supervisor)
    return WITNESS_MARK not in environment and not is_supervisors_fork
