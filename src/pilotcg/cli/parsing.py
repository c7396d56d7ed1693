"""argparse, with pilotcg's errors."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import NoReturn, TypeVar

from pilotcg.errors import Invalid

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *examples: str, usage: str | None = None) -> None:
        super().__init__(
            prog=f"pilotcg {command}",
            usage=usage,
            description=description,
            epilog="examples:\n" + "".join(f"  {example}\n" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or a flag added later could break a script that abbreviates
        )

    def error(self, message: str) -> NoReturn:
        raise Invalid(f"{message.rstrip('.')}. See `{self.prog} --help`")

    def add_state_dir(self) -> None:
        self.add_argument("--state-dir", metavar="DIR", help="the manager's (default: $PILOTCG_STATE_DIR)")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return parse(text)
        except Invalid as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def text_for(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Checks a value now, and leaves it as text for whatever reads it later."""

    def check(text: str) -> str:
        parse(text)
        return text

    return checked(check)
