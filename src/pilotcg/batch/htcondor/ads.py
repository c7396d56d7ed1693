"""Reads the literals in HTCondor's ad files, and writes values that cannot leave their quotes."""

from __future__ import annotations

import os

_LARGEST_AD_BYTES = 8 * 1024 * 1024


class Ad:
    """An expression, `undefined`, `error` and a missing attribute all read as None."""

    def __init__(self, text: str = "") -> None:
        rows = (line.partition("=") for line in text.lstrip("\ufeff").split("\n"))
        self._values = {name.strip().lower(): value.strip() for name, _, value in rows}

    @classmethod
    def named_by(cls, variable: str) -> Ad:
        try:
            fd = os.open(os.environ.get(variable, ""), os.O_RDONLY | os.O_NONBLOCK)
            with open(fd, "rb") as file:
                return cls(os.fsdecode(file.read(_LARGEST_AD_BYTES) or b""))
        except OSError:
            return cls()

    def expression(self, name: str) -> str:
        return self._values.get(name.lower(), "")

    def _literal(self, name: str) -> str:
        text = self.expression(name)
        while text.startswith("(") and text.endswith(")"):
            text = text[1:-1].strip()
        return text

    def positive_number(self, name: str) -> float | None:
        text = self._literal(name)
        try:
            number = float(text) if text.isascii() and "_" not in text else 0
        except ValueError:
            return None
        return number if 0 < number < 2**40 else None

    def is_true(self, name: str) -> bool:
        return self._literal(name).lower() == "true" or self.positive_number(name) is not None

    def string(self, name: str) -> str | None:
        """In these files only a quote is escaped. Any other backslash stands for itself."""
        text = self._literal(name)
        if len(text) < 2 or text[0] != '"' or text[-1] != '"' or '"' in text[1:-1].replace('\\"', ""):
            return None
        return text[1:-1].replace('\\"', '"')

    def text(self, name: str) -> str | None:
        """A string, or a whole number as it is written."""
        return self._literal(name) if self._literal(name).isdecimal() else self.string(name)


class Expression(str):
    """Text of pilotcg's own that is written without quotes."""


def _escape(character: str) -> str:
    if character == '"':
        return '\\"'
    if character.isprintable() and character != "\\":
        return character
    # Old and new ClassAd syntax disagree about \\ before a quote. An octal escape is safe in both.
    return "".join(f"\\{byte:03o}" for byte in character.encode(errors="replace").replace(b"\0", b"?"))


def literal(value: object) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, Expression):
        return value
    if isinstance(value, (bool, int, float)):
        return str(value).lower()
    if isinstance(value, list):
        return "{" + ", ".join(map(literal, value)) + "}"
    return '"' + "".join(map(_escape, str(value))) + '"'


def format_ad(attributes: dict[str, object]) -> str:
    return "".join(f"{name} = {literal(value)}\n" for name, value in attributes.items())
