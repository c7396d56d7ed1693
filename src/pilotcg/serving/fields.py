"""Reads the fields of a request, which may come from anyone."""

from __future__ import annotations

from pilotcg.errors import Invalid
from pilotcg.protocol import Message


class Fields:
    def __init__(self, message: Message) -> None:
        self._message = message

    def has(self, name: str) -> bool:
        return self._message.get(name) is not None

    def flag(self, name: str) -> bool:
        return self._message.get(name) is True

    def integer(self, name: str, lowest: int = 1, highest: int = 2**60) -> int:
        value = self._message.get(name)
        if type(value) is not int or not lowest <= value <= highest:
            raise Invalid(f"{name} must be a whole number from {lowest} to {highest}")
        return value

    def pid(self, name: str) -> int:
        return self.integer(name, 1, 2**22)

    def number(self, name: str, lowest: float, highest: float) -> float:
        value = self._message.get(name)
        if not isinstance(value, (int, float)) or not lowest <= value <= highest:
            raise Invalid(f"{name} must be a number from {lowest:g} to {highest:g}")
        return float(value)

    def text(self, name: str, longest: int = 256) -> str:
        value = self._message.get(name)
        if not isinstance(value, str) or not 0 < len(value) <= longest:
            raise Invalid(f"{name} must be text of 1 to {longest} characters")
        return value

    def optional_text(self, name: str, longest: int = 256) -> str | None:
        return self.text(name, longest) if self.has(name) else None

    def label(self, name: str) -> str | None:
        """A job's or a slot's name in the batch system. One that could not be quoted back is dropped."""
        value = self._message.get(name)
        is_plain = isinstance(value, str) and value.isascii() and value.isprintable() and len(value) <= 200
        return value if is_plain and value and not set(value) & set(' ,"\\') else None

    def texts(self, name: str) -> list[str]:
        value = self._message.get(name) or []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise Invalid(f"{name} must be a list of texts")
        return value

    def settings(self, name: str) -> dict[str, str | list[str] | None]:
        value = self._message.get(name) or {}
        if not isinstance(value, dict):
            raise Invalid(f"{name} must be an object")
        inner = Fields(value)
        return {k: v if v is None or isinstance(v, str) else inner.texts(k) for k, v in value.items()}
