"""A payload's record, as the ledger stores it.

A field may be added freely if it has a default. Renaming one takes a new `ledger.VERSION`.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import attrs

from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life
from pilotcg.linux.proc import Process
from pilotcg.manager.core.payload import Measurements, Origin, Record, ReportFacts

T = TypeVar("T")


@functools.cache
def _defaults(kind: Any) -> list[tuple[str, object]]:
    return [(field.name, field.default) for field in attrs.fields(kind) if field.init]


def flatten(part: Any) -> dict[str, Any]:
    """The fields of an attrs class that differ from their defaults."""
    defaults = _defaults(part.__class__)
    return {name: value for name, default in defaults if (value := getattr(part, name)) != default}


def rebuild(kind: type[T], saved: dict[str, Any]) -> T:
    return kind(**{name: saved[name] for name, _ in _defaults(kind) if name in saved})  # type: ignore[arg-type]


def encode(record: Record) -> dict[str, Any]:
    return {
        "main_identity": record.origin.main.identity,
        "supervisor_identity": record.origin.supervisor.identity,
        "parent_id": record.origin.parent_id,
        "is_login": record.origin.is_login,
        "has_other_children": record.origin.has_other_children,
        **flatten(record.demand),
        **flatten(record.life),
        "state": record.life.state.value,
        **flatten(record.facts),
        **flatten(record.measured),
        "timeline": record.timeline,
    }


def decode(saved: dict[str, Any]) -> Record:
    main, supervisor = Process(*saved["main_identity"]), Process(*saved["supervisor_identity"])
    return Record(
        origin=Origin(main, supervisor, saved["parent_id"], saved["is_login"], saved["has_other_children"]),
        demand=rebuild(Demand, saved),
        life=rebuild(Life, saved),
        facts=rebuild(ReportFacts, saved),
        measured=rebuild(Measurements, saved),
        timeline=saved["timeline"],
    )
