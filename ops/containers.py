"""Ops that hold other ops."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from warpfeed.ops import arguments
from warpfeed.ops.draws import Draws
from warpfeed.ops.op import Batch, FloatOp, Op, SetSize
from warpfeed.ops.plan import Plan
from warpfeed.ops.ragged import Bools

Ops = tuple[Op, ...]


def as_ops(ops: Op | Iterable[Op]) -> Ops:
    ops = tuple(ops) if isinstance(ops, Iterable) else (ops,)
    for op in ops:
        if not isinstance(op, Op):
            raise TypeError(
                f"{op!r} is not an op from warpfeed.ops. ToTensor, ToImage and ToDtype are not needed: "
                "the loader's dtype does their work. For a function of your own, use ops.Lambda."
            )
    return ops


@dataclass(frozen=True)
class Views(Op):
    """Make several images from one decode, each by its own list of ops. A batch's images become a list.

    Ops before it draw once for all views, and ops after it for each.
    """

    views: Sequence[Sequence[Op]]

    def __post_init__(self) -> None:
        self._settle(views=tuple(map(as_ops, self.views)))
        if not self.views:
            raise ValueError("Views needs at least one list of ops.")
        for op in chain(*self.views):
            if op.mixes or isinstance(op, Views):
                raise ValueError(f"{type(op).__name__} cannot be among one view's ops.")

    def extend(self, plan: Plan, draws: Draws) -> None:
        raise TypeError("A recipe takes Views apart.")


@dataclass(frozen=True)
class _Branching(Op):
    """Takes each image, or with mixing ops each batch, through one of several lists of ops."""

    _branches: tuple[Ops, ...] = field(init=False, repr=False)
    _bounds: tuple[float, ...] = field(init=False, repr=False)  # of each branch's share of 0..1

    def _divide(self, branches: Sequence[Ops], weights: Sequence[float]) -> None:
        name, ops = type(self).__name__, list(chain(*branches))
        if not ops:
            raise ValueError(f"{name} needs at least one op.")
        for op in ops:
            if isinstance(op, FloatOp | Views):
                raise ValueError(f"{op} applies to all images or none, so it cannot be in a {name}.")
        if len({(op.takes_batches, op.mixes) for op in ops}) > 1:
            raise ValueError(
                f"A {name} holds only mixing ops, only Lambdas, or neither. Use one for each kind."
            )
        sums = np.cumsum([0, *weights])
        self._settle(_branches=tuple(branches), _bounds=tuple((sums / sums[-1]).tolist()))

    @property
    def takes_batches(self) -> bool:
        return any(op.takes_batches for op in chain(*self._branches))

    @cached_property
    def mixes(self) -> bool:
        return any(op.mixes for op in chain(*self._branches))

    def size_after(self, size: SetSize) -> SetSize:
        sizes = {size_after(ops, size) for ops in self._branches}
        return sizes.pop() if len(sizes) == 1 else None

    def channels_after(self, channels: int) -> int:
        for op in chain(*self._branches):
            op.channels_after(channels)
        return channels

    def check_dtype(self, dtype: torch.dtype) -> None:
        for op in chain(*self._branches):
            op.check_dtype(dtype)

    def check_values(self, floats: bool) -> None:
        for op in chain(*self._branches):
            op.check_values(floats)

    def extend(self, plan: Plan, draws: Draws) -> None:
        for chosen, op, own in self._choose(draws):
            with plan.only(chosen):
                op.extend(plan, own)

    def apply(self, batch: Batch, draws: Draws) -> Batch:
        for chosen, op, own in self._choose(draws.first() if self.mixes else draws):
            if chosen.all():
                batch = op.apply(batch, own)
            elif chosen.any():
                batch = _apply_to_some(op, batch, own, np.flatnonzero(chosen).tolist())
        return batch

    def _choose(self, draws: Draws) -> Iterator[tuple[Bools, Op, Draws]]:
        for branch, ops in enumerate(self._branches):
            if ops:
                chosen, own = (
                    draws.chance(self._bounds[branch + 1], after=self._bounds[branch]),
                    draws.within(branch),
                )
                yield from ((chosen, op, own.within(number)) for number, op in enumerate(ops))


@dataclass(frozen=True)
class RandomApply(_Branching):
    """Apply all of `transforms` with probability `p`."""

    transforms: Sequence[Op]
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.check_probability(self.p)
        self._settle(transforms=as_ops(self.transforms))
        self._divide([tuple(self.transforms), ()], [self.p, 1 - self.p])


@dataclass(frozen=True)
class RandomChoice(_Branching):
    """Apply one of `transforms`, each an op or a list of ops. `p` has their weights."""

    transforms: Sequence[Op | Sequence[Op]]
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        branches = [as_ops(ops) for ops in self.transforms]
        self._settle(transforms=tuple(ops[0] if len(ops) == 1 else ops for ops in branches))
        if self.p is not None:
            self._settle(p=arguments.numbers("p", self.p, (len(branches),), least=0))
            if not any(self.p):
                raise ValueError("p needs a weight above 0.")
        self._divide(branches, self.p or [1] * len(branches))


def size_after(ops: Iterable[Op], size: SetSize = None) -> SetSize:
    for op in ops:
        size = op.size_after(size)
    return size


def _apply_to_some(op: Op, batch: Batch, draws: Draws, rows: list[int]) -> Batch:
    """The results join the other images, so they must be like their own."""
    images = batch.images
    some = [images[row] for row in rows] if isinstance(images, list) else images[rows]
    results = op.apply(batch._replace(images=some), draws._replace(places=draws.places[rows])).images
    if (results[0].shape, results[0].dtype) != (some[0].shape, some[0].dtype):
        raise ValueError(f"{op} gets only some of the images, so it must keep their shape and dtype.")
    if isinstance(images, list):
        by_row = dict(zip(rows, results, strict=True))
        return batch._replace(images=[by_row.get(row, image) for row, image in enumerate(images)])
    assert not isinstance(results, list)
    return batch._replace(images=images.index_copy(0, torch.tensor(rows, device=images.device), results))
