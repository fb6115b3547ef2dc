"""The source for any nesting of Subset and ConcatDataset.

Wrappers only map indices to the underlying sources, the leaves. So a leaf is asked once for a batch, and its
shards count once, however many wrappers refer to it.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from warpfeed.datasets.concatenation import TargetTypeChecker
from warpfeed.datasets.source import (
    SPAN,
    Bounds,
    Fetched,
    Ints,
    Sample,
    Sharding,
    Source,
    Targets,
    join_targets,
)


class LeafMap:
    """Like the other maps, it numbers its paths to leaves depth first, and has each path's leaf number."""

    def __init__(self, leaf_number: int, length: int) -> None:
        self.leaf_numbers, self.length = np.array([leaf_number]), length

    def locate_samples(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return each sample's path number, and its index in that leaf."""
        return np.zeros_like(indices), indices


class SubsetMap:
    def __init__(self, parent: "IndexMap", indices: Ints) -> None:
        self._paths, self._leaf_indices = parent.locate_samples(indices)
        self.leaf_numbers: Ints = parent.leaf_numbers
        self.length = len(indices)

    def locate_samples(self, indices: Ints) -> tuple[Ints, Ints]:
        return self._paths[indices], self._leaf_indices[indices]


class ConcatMap:
    def __init__(self, parts: Sequence["IndexMap"]) -> None:
        self._parts, self._bounds = parts, Bounds([part.length for part in parts])
        self._first_paths = Bounds([len(part.leaf_numbers) for part in parts]).starts
        self.leaf_numbers: Ints = np.concatenate([part.leaf_numbers for part in parts])
        self.length: int = self._bounds.total

    def locate_samples(self, indices: Ints) -> tuple[Ints, Ints]:
        paths, leaf_indices = np.zeros_like(indices), indices.copy()
        pending: list[tuple[IndexMap, Ints]] = [(self, np.arange(len(indices)))]
        while pending:  # `a + b + c ...` nests too deeply for recursion
            node, rows = pending.pop()
            if isinstance(node, ConcatMap):
                numbers = node._bounds.parts(leaf_indices[rows])
                paths[rows] += node._first_paths[numbers]
                leaf_indices[rows] -= node._bounds.starts[numbers]
                pending += [(node._parts[number], rows[group]) for number, group in _group_rows(numbers)]
            else:
                node_paths, leaf_indices[rows] = node.locate_samples(leaf_indices[rows])
                paths[rows] += node_paths
        return paths, leaf_indices


IndexMap = LeafMap | SubsetMap | ConcatMap


class Composite(Source):
    def __init__(
        self,
        leaves: Sequence[Source],
        index_map: IndexMap,
        target_dtype: np.dtype[Any] | None,
        type_checker: TargetTypeChecker | None,
    ) -> None:
        """Numeric targets that a leaf returns as an array are widened to `target_dtype`."""
        self._leaves, self._index_map, self._target_dtype = leaves, index_map, target_dtype
        self._type_checker = type_checker

    def __len__(self) -> int:
        return self._index_map.length

    def __getitem__(self, index: int) -> Sample:
        leaf, leaf_index = self._locate_sample(index)
        image, target = leaf.sample(leaf_index)
        if self._target_dtype is not None and isinstance(getattr(leaf, "targets", None), np.ndarray):
            target = self._widen_targets(np.array([target]))[0]
        return image, target

    def name(self, index: int) -> str:
        leaf, leaf_index = self._locate_sample(index)
        return leaf.name(leaf_index)

    def names(self, indices: Ints) -> list[str]:
        names = np.empty(len(indices), object)
        for leaf, rows, leaf_indices in self._split_by_leaf(indices):
            names[rows] = leaf.names(leaf_indices)
        return list(names)

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        groups = list(self._split_by_leaf(indices))
        fetched = [leaf.fetch(leaf_indices, threads) for leaf, _, leaf_indices in groups]
        if self._type_checker:
            for (leaf, _, leaf_indices), part in zip(groups, fetched, strict=True):
                self._type_checker.check_target(leaf, int(leaf_indices[0]), part.targets[0])
        if len(fetched) == 1:
            return fetched[0]._replace(targets=self._widen_targets(fetched[0].targets))
        order = np.argsort(np.concatenate([rows for _, rows, _ in groups]))
        spans = np.concatenate([part.spans for part in fetched], dtype=SPAN)[order]
        targets = join_targets([self._widen_targets(part.targets) for part in fetched])
        targets = (
            targets[order] if isinstance(targets, np.ndarray) else [targets[row] for row in order.tolist()]
        )
        return Fetched(spans, targets, fetched)

    def stamp(self, indices: Ints) -> bytes:
        """Path by path, since manifests store the result."""
        paths, leaf_indices = self._index_map.locate_samples(indices)
        leaves = (
            (self._leaves[self._index_map.leaf_numbers[path]], rows) for path, rows in _group_rows(paths)
        )
        return b"".join(leaf.stamp(leaf_indices[rows]) for leaf, rows in leaves)

    def compute_identity(self) -> bytes:
        digest = hashlib.sha256(b",".join(leaf.compute_identity() for leaf in self._leaves))
        digest.update(np.array(self._locate_samples(np.arange(len(self)))).data)
        return digest.digest()

    def sharding(self) -> Sharding | None:
        found = [leaf.sharding() for leaf in self._leaves]
        if not any(found):
            return None
        budget = min(sharding.budget for sharding in found if sharding)
        # A sample that needs no copy can go anywhere in the order, like a shard of its own.
        parts = [
            sharding or Sharding(np.arange(len(leaf)), np.zeros(len(leaf), np.int64), budget)
            for leaf, sharding in zip(self._leaves, found, strict=True)
        ]
        first_shards = Bounds([len(part.sizes) for part in parts]).starts
        shards = np.concatenate(
            [part.shards + first for part, first in zip(parts, first_shards, strict=True)]
        )
        leaf_numbers, leaf_indices = self._locate_samples(np.arange(len(self)))
        offsets = Bounds(list(map(len, self._leaves))).starts[leaf_numbers] + leaf_indices
        return Sharding(shards[offsets], np.concatenate([part.sizes for part in parts]), budget)

    def hold(self, indices: Ints) -> object:
        return [leaf.hold(leaf_indices) for leaf, _, leaf_indices in self._split_by_leaf(indices)]

    def _widen_targets(self, targets: Targets) -> Targets:
        if self._target_dtype is None or not isinstance(targets, np.ndarray):
            return targets
        return targets.astype(self._target_dtype, copy=False)

    def _locate_samples(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return each sample's leaf number, and its index in that leaf."""
        paths, leaf_indices = self._index_map.locate_samples(indices)
        return self._index_map.leaf_numbers[paths], leaf_indices

    def _locate_sample(self, index: int) -> tuple[Source, int]:
        [leaf_number], [leaf_index] = self._locate_samples(np.array([range(len(self))[index]]))
        return self._leaves[leaf_number], int(leaf_index)

    def _split_by_leaf(self, indices: Ints) -> Iterator[tuple[Source, Ints, Ints]]:
        """Yield each leaf that has some of `indices`, their rows, and its own indices for them."""
        leaf_numbers, leaf_indices = self._locate_samples(indices)
        for leaf_number, rows in _group_rows(leaf_numbers):
            yield self._leaves[leaf_number], rows, leaf_indices[rows]


def _group_rows(keys: Ints) -> list[tuple[int, Ints]]:
    """Return each distinct key with its rows, both in ascending order."""
    if not len(keys):
        return []
    if keys.min() == keys.max():
        return [(int(keys[0]), np.arange(len(keys)))]
    order = np.argsort(keys, kind="stable")
    return [(int(keys[rows[0]]), rows) for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)]
