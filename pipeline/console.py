"""Make text and JSON safe to print. A name may hold line breaks, terminal commands or undecodable bytes."""

import json
import math
import sys
from typing import Any

from warpfeed.datasets.urls import redact_urls_in_text


def print_line(text: str) -> None:
    print(escape_text(text), flush=True)


def escape_text(text: str) -> str:
    """Return `text` as one line without credentials, control characters or what stdout cannot encode."""
    text = _redact_text(text)
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return _escape_unencodable(text, sys.stdout.encoding or "utf-8")


def format_json(value: Any) -> str:
    """Return strict JSON, in which NaN and infinity are null and a lone surrogate is its escape sequence."""
    return json.dumps(_convert_to_strict(value), allow_nan=False)


def _convert_to_strict(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {_convert_to_strict(key): _convert_to_strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_strict, value))
    if isinstance(value, str):
        return _escape_unencodable(_redact_text(value), "utf-8")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _redact_text(text: str) -> str:
    """Keep what follows a "#", which in a sample's name is its member of a shard."""
    return "#".join(map(redact_urls_in_text, text.split("#")))


def _escape_unencodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)
