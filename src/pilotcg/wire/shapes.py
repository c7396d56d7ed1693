"""Checks decoded JSON against a type, so that each message is described once, for mypy and at run time."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union

from pilotcg.errors import Invalid

T = TypeVar("T")
_Check = Callable[[Any], bool]


class Within(NamedTuple):
    """In `Annotated`: the bounds of a number, or of a text's length."""

    lowest: float
    highest: float


_ANY_NUMBER = Within(-(2**63), 2**63)


def _object_check(shape: Any) -> _Check:
    fields = _fields_of(shape)
    return lambda value: type(value) is dict and all(
        fits(value[name]) if name in value else not required for name, required, fits in fields
    )


@functools.cache
def _fields_of(shape: Any) -> list[tuple[str, bool, _Check]]:
    hints = typing.get_type_hints(shape, include_extras=True)
    return [(name, name in shape.__required_keys__, _check_for(hint)) for name, hint in hints.items()]


def _check_for(shape: Any, bounds: Within = _ANY_NUMBER) -> _Check:
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    lowest, highest = bounds
    if origin is Annotated:
        return _check_for(*arguments)
    if origin is Literal:
        return lambda value: value in arguments
    if shape is str:
        return lambda value: type(value) is str and lowest <= len(value) <= highest
    if shape in (int, float):
        return lambda value: type(value) in (int, shape) and lowest <= value <= highest
    if shape in (bool, type(None)):
        return lambda value: type(value) is shape
    parts = list(map(_check_for, arguments))
    if origin is Union:
        return lambda value: any(fits(value) for fits in parts)
    if origin is list:
        return lambda value: type(value) is list and all(map(parts[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(map(parts[1], value.values()))
    if origin is tuple:
        return lambda value: (
            type(value) is list and len(value) == len(parts) and all(f(item) for f, item in zip(parts, value))
        )
    return _object_check(shape)


def parse(shape: type[T], message: dict[str, Any]) -> T:
    """`message` as the TypedDict `shape`. Other keys are let through, since a later release may add some."""
    for name, required, fits in _fields_of(typing.cast(Any, shape)):
        if not (fits(message[name]) if name in message else not required):
            raise Invalid(f"the message's {name} is missing, out of range or of the wrong type")
    return typing.cast(T, message)
