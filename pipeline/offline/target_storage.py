"""Store a shard's targets so that each is read back with its type and value, or refuse them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.source import Targets, to_json
from warpfeed.datasets.texts import Texts

_JSON_SCALAR_TYPES = (type(None), bool, int, float, str, np.bool_, np.int64, np.float64, np.str_)


def build_target_column(batches: Sequence[Targets], origins: Sequence[str]) -> NDArray[Any] | Texts:
    """Return one array if all `batches` are arrays of one dtype and shape, else each target's JSON."""
    layouts = {(batch.dtype, batch.shape[1:]) if isinstance(batch, np.ndarray) else None for batch in batches}
    if None not in layouts and len(layouts) <= 1:
        return np.concatenate(batches or [np.empty(0, np.int64)])
    for origin, target in zip(origins, chain(*batches), strict=True):
        if cause := _describe_json_loss(target):
            raise TypeError(f"The target of {origin} cannot be stored unchanged: it has {cause}.")
    return Texts.of(list(map(to_json, chain(*batches))))


def _describe_json_loss(value: Any) -> str:
    """Describe the first part of `value` that JSON would change, or return "" if there is none."""
    if type(value) in _JSON_SCALAR_TYPES:
        return ""
    if type(value) is dict and (keys := [key for key in value if not isinstance(key, str)]):
        return f"the dict key {keys[0]!r:.80}, which JSON would turn into a string. Use str keys"
    if type(value) in (dict, list):
        return next(
            filter(None, map(_describe_json_loss, value.values() if type(value) is dict else value)), ""
        )
    if hasattr(value, "dtype"):
        return (
            f"{value.dtype} values of the shape {tuple(value.shape)}, which are kept only if all targets are "
            "arrays of one shape and one NumPy dtype. Convert them to such arrays, or with .tolist()"
        )
    return f"a {type(value).__name__}, which JSON lacks. Use numbers, strings, lists and dicts"
