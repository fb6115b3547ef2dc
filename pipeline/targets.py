"""A bundle's targets, which follow its rows as samples are skipped."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.batch import Targets
from warpfeed.datasets.annotations import Mask, Objects
from warpfeed.ops.ragged import Ints


class BundleTargets:
    def __init__(self, values: NDArray[Any] | list[Any]) -> None:
        self._values = values
        self._changed: dict[int, Any] = {}
        self._dropped: set[int] = set()
        self.sent: list[Targets] = []  # each batch's; none again after a change
        kinds = set(map(type, values)) if isinstance(values, list) else set()
        self.annotation = next((kind for kind in (Mask, Objects) if kind in kinds), None)

    def __setitem__(self, row: int, target: Any) -> None:
        if type(target) in (Mask, Objects) and all(value is None for value in self._values):
            self.annotation = type(target)  # the first fetch failed for every row
        self._changed[row], self.sent = target, []

    def of(self, rows: Sequence[int] | Ints) -> list[Any]:
        values = self._values
        if isinstance(values, np.ndarray) and not self._changed:
            return list(values[np.asarray(rows)].tolist())
        return [self._changed.get(row, values[row]) for row in np.asarray(rows).tolist()]

    def collated(self, rows: Ints) -> NDArray[Any] | list[Any]:
        """An array, if they are numeric and need no conversion to one dtype."""
        values = self._current()
        if isinstance(values, np.ndarray):
            return values[rows]
        targets = [values[row] for row in rows]
        dtypes = {getattr(target, "dtype", type(target)) for target in targets}
        return _collate(targets) if len(dtypes) <= 1 else targets

    def drop(self, row: int) -> None:
        self._dropped.add(row)
        self.sent = []

    def kept(self, rows: range) -> Sequence[int]:
        return [row for row in rows if row not in self._dropped] if self._dropped else rows

    def send(self, batches: Sequence[Sequence[int]], device: torch.device) -> None:
        """Make the targets of each batch's kept rows a tensor if they are numeric, else a list."""
        values = self._current()
        if isinstance(values, np.ndarray):  # one copy; unlike views, the parts count no shared version
            kept = np.delete(values, list(self._dropped), axis=0) if self._dropped else values
            tensor = torch.from_numpy(kept).to(device, non_blocking=True)
            self.sent = list(tensor.unsafe_split_with_sizes(list(map(len, batches))))
        else:
            self.sent = [_upload_batch(values, rows, device) for rows in batches]

    def _current(self) -> NDArray[Any] | list[Any]:
        """An array becomes a list for a target of another kind, as from a ConcatDataset."""
        values = self._values
        for row, target in self._changed.items():
            if isinstance(values, np.ndarray) and not _fits(target, values):
                values = list(values)
            values[row] = target
        return values


def _upload_batch(values: list[Any], rows: Sequence[int], device: torch.device) -> Targets:
    """Collate `rows` of `values`. Without rows, the result has the type of another target, or int64."""
    targets = [values[row] for row in rows] or [next((value for value in values if value is not None), 0)]
    batch: Targets | NDArray[Any]
    layouts = {(target.dtype, target.shape) if torch.is_tensor(target) else None for target in targets}
    if len(layouts) == 1 and None not in layouts:
        batch = torch.stack(targets).detach()
    elif isinstance(batch := _collate(targets), np.ndarray):
        batch = torch.from_numpy(batch)
    batch = batch if rows else batch[:0]
    return batch if isinstance(batch, list) else batch.to(device, non_blocking=device.type != "cpu")


def _fits(target: Any, values: NDArray[Any]) -> bool:
    array = _collate([target])
    if not isinstance(array, np.ndarray) or array.shape[1:] != values.shape[1:]:
        return False
    is_integer = array.dtype.kind in "iu" and values.dtype.kind in "iu"
    return (is_integer or array.dtype.kind == values.dtype.kind) and _is_lossless(array, values.dtype)


def _is_lossless(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` holds every value of `array`, by Python's exact comparison."""
    if array.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        pairs = zip(array.ravel().tolist(), array.astype(dtype).ravel().tolist(), strict=True)
    return all(value == converted or math.isnan(value) for value, converted in pairs)


def _collate(targets: list[Any]) -> NDArray[Any] | list[Any]:
    """Stack numbers or equally shaped arrays, if one dtype holds all their values. Else return `targets`."""
    if any(type(target) is int and not -(2**63) <= target < 2**63 for target in targets):
        return targets
    if all(type(target) is int for target in targets):
        return np.array(targets, np.int64)
    numeric = (int, float, np.number, np.bool_, np.ndarray, torch.Tensor)
    if not all(isinstance(target, numeric) for target in targets):
        return targets
    try:
        arrays = [
            target.numpy(force=True) if torch.is_tensor(target) else np.asarray(target) for target in targets
        ]
    except TypeError:  # a tensor's dtype that NumPy lacks, such as bfloat16
        return targets
    if not all(array.shape == arrays[0].shape and array.dtype.kind in "biuf" for array in arrays):
        return targets
    stacked = np.stack(arrays)
    loses_type = stacked.dtype.kind == "f" and all(array.dtype.kind != "f" for array in arrays)  # with uint64
    is_exact = not loses_type and all(_is_lossless(array, stacked.dtype) for array in arrays)
    return stacked if is_exact else targets
