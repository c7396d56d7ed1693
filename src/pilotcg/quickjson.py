"""JSON through the standard library's C codec alone.

Importing `json` brings in `re` and `enum`, which is half of the time that `pilotcg run` spends on imports,
and a fifth of its memory. The codec is not a public interface, so `json` takes over if it ever objects.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Settings:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


def dumps(value: object) -> str:
    try:
        codec: Any = __import__("_json")
        encoder = codec.make_encoder(
            {}, None, codec.encode_basestring_ascii, None, ":", ",", False, False, True
        )
        return "".join(encoder(value, 0))
    except Exception:
        import json

        return json.dumps(value, separators=(",", ":"))


def loads(text: str) -> object:
    try:
        value, end = __import__("_json").make_scanner(_Settings)(text, 0)
        if not text[end:].strip():
            return value
    except Exception:
        pass
    import json

    return json.loads(text)
