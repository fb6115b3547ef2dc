"""Parse the values in a COCO file's entries. A ValueError's message describes the entry as "it"."""

import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

JsonObject = dict[str, Any]

MAX_PATH_LENGTH = 4096  # Linux's PATH_MAX

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,99})(\.0+)?")


def is_object_annotation(annotation: JsonObject) -> bool:
    return (
        bool(annotation.keys() & {"bbox", "polygon_bounds", "segments_info"})
        or annotation.get("iscrowd") == 1
    )


def iterate_objects(annotation: JsonObject) -> Iterator[JsonObject]:
    """Yield the annotation, or its segments if it is panoptic, without crowds."""
    entries = annotation.get("segments_info", [annotation])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError("its segments_info is not a list of objects")
    for entry in entries:
        value = entry.get("iscrowd") or 0
        number = (
            value
            if isinstance(value, int)
            else {"false": 0, "true": 1}.get(str(value).lower(), _parse_number(value))
        )
        if math.isnan(number):
            raise ValueError(f"its iscrowd is {value!r:.80}, not 0 or 1")
        if number <= 0:  # Open Images has -1 for unknown.
            yield entry


def _parse_number(value: Any) -> float:
    """Some tools write numbers as text. NaN stands for anything else."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def parse_id(entry: JsonObject, key: str) -> int | str:
    """Return an int for 7, 7.0, "7" and "7.0". Other text stays as it is."""
    value = entry.get(key)
    if type(value) is int:
        return value
    if isinstance(value, str) and value:
        return int(match[1]) if (match := _INTEGER.fullmatch(value)) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(
        f"its {key} is {value!r:.80}, not a whole number or text" if key in entry else f"it has no {key!r}"
    )


def parse_category_id(entry: JsonObject, key: str) -> int | str:
    """Return an int for any spelling of a whole number, such as "007", since it becomes the label."""
    value = parse_id(entry, key)
    if isinstance(value, str) and (number := _parse_number(value)).is_integer():
        value = int(number)
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError(f"its {key} does not fit in int64")
    return value


def parse_side(entry: JsonObject, key: str) -> int:
    side = _parse_number(entry.get(key) or 0)
    if not (0 <= side < 2**31 and side.is_integer()):
        raise ValueError(f"its {key} is {entry[key]!r:.80}, not a whole number of pixels")
    return int(side)


def parse_name(name: Any) -> str:
    """Return a path with forward slashes, which for a URL is its path alone, or "" if `name` is no path."""
    if not isinstance(name, str) or "\0" in name:
        return ""
    try:
        path = unquote(urlsplit(name).path).lstrip("/") if "://" in name else name.replace("\\", "/")
    except ValueError:
        return ""
    return path if len(path) <= MAX_PATH_LENGTH else ""


def parse_box(entry: JsonObject) -> tuple[float, float, float, float]:
    box, mode = entry.get("bbox"), entry.get("bbox_mode", 1)  # Detectron2 writes the mode.
    if not box and "polygon_bounds" in entry:
        box, mode = entry["polygon_bounds"], "XYXY"
    is_corners = mode in (0, "XYXY_ABS", "XYXY")
    if not is_corners and mode not in (1, "XYWH_ABS", "XYWH", None):
        raise ValueError(f"its bbox_mode is {mode!r:.80}, not XYXY_ABS (0) or XYWH_ABS (1)")
    if isinstance(box, list) and len(box) == 4:
        left, top, right, bottom = map(_parse_number, box)
        if not is_corners:
            right, bottom = left + right, top + bottom
        if left <= right and top <= bottom and math.isfinite(right - left + bottom - top):
            return left, top, right, bottom
    expected = "[left, top, right, bottom]" if is_corners else "[left, top, width, height]"
    raise ValueError(f"its bbox is {box!r:.80}, not {expected} with non-negative sides")
