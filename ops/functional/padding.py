"""The padding rule, and the sizes that follow from it, for every kind of convolution."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from warpfeed.ops.arguments import Size, freeze_integers, integers, pair
from warpfeed.ops.functional.tensors import MAX_SIDE

Padding = int | Sequence[int] | str


class Axis(NamedTuple):
    length: int  # of the input
    size: int  # of the output
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """Of the dilated filter."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def padded_length(self) -> int:
        """The length of the input or of the output, whichever is longer, with its padding."""
        return max(self.length, self.size) + self.before + self.after

    @property
    def window_count(self) -> int:
        """The number of filter positions inside the padded input."""
        return (self.length + self.before + self.after - self.span) // self.stride + 1

    @property
    def spread(self) -> int:
        """The output size of a transposed convolution, before its output padding."""
        return (self.length - 1) * self.stride + self.span - self.before - self.after


class Geometry(NamedTuple):
    """A convolution's sizes, for any number of images."""

    inputs: int
    outputs: int
    groups: int
    rows: Axis
    columns: Axis
    transposed: bool


class Filter(NamedTuple):
    """A convolution's checked arguments. Each pair is for the rows, then the columns."""

    inputs: int
    outputs: int
    groups: int
    taps: Sequence[int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    pads: tuple[int, ...] | None  # top, bottom, left, right; None for "same"
    transposed: bool
    output_padding: tuple[int, int]
    output_size: tuple[int, ...] | None


def check_filter(
    shape: Sequence[int],
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
    transposed: bool = False,
    output_padding: Size = 0,
    output_size: Size | None = None,
) -> Filter:
    """Validate the arguments. Types are checked on every call, and values once for each combination."""
    try:
        return _check_values(
            shape,
            freeze_integers("stride", stride),
            padding if isinstance(padding, str) else freeze_integers("padding", padding),
            freeze_integers("dilation", dilation),
            freeze_integers("groups", groups),
            transposed,
            freeze_integers("output_padding", output_padding) if transposed else 0,
            None if output_size is None else freeze_integers("output_size", output_size),
        )
    except TypeError as error:  # the operators keep that for dtypes
        raise ValueError(*error.args) from None


@lru_cache(maxsize=256)
def _check_values(
    shape: Sequence[int],
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: Size,
    transposed: bool,
    output_padding: Size,
    output_size: Size | None,
) -> Filter:
    [groups] = integers("groups", groups, (1,), least=1)
    stride, dilation = pair("stride", stride, least=1), pair("dilation", dilation, least=1)
    pads, extra = _pads(padding), pair("output_padding", output_padding, least=0)
    size = None if output_size is None else integers("output_size", output_size, (2,), least=1)
    for name, values in ("stride", stride), ("dilation", dilation), ("padding", pads), ("output_size", size):
        if values and max(values) > MAX_SIDE:
            raise ValueError(f"{name} is too large: it has {max(values):,}, and the limit is {MAX_SIDE:,}.")
    if len(shape) != 4 or 0 in shape or shape[0] % groups:
        form = "(inputs, outputs / groups" if transposed else "(outputs, inputs / groups"
        raise ValueError(
            f"weight must have the shape {form}, height, width) for groups={groups}, not {tuple(shape)}."
        )
    inputs, outputs = (shape[0], shape[1] * groups) if transposed else (shape[1] * groups, shape[0])
    if any(q >= max(s, d) for q, s, d in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"output_padding={extra} must be below stride={stride} or dilation={dilation}.")
    if size and any(extra):
        raise ValueError("Pass output_size or output_padding, not both.")
    return Filter(inputs, outputs, groups, tuple(shape[2:]), stride, dilation, pads, transposed, extra, size)


def check_inputs(filter: Filter, channels: int) -> None:
    if channels != filter.inputs:
        raise ValueError(
            f"The weight, with groups={filter.groups}, takes {filter.inputs} channels, not {channels}."
        )


@lru_cache(maxsize=1024)
def fit(filter: Filter, channels: int, height: int, width: int) -> Geometry:
    check_inputs(filter, channels)
    rows, columns = _fit_axis(filter, 0, height), _fit_axis(filter, 1, width)
    if min(height, width, rows.size, columns.size) < 1:
        raise ValueError(
            f"A filter that spans {rows.span} x {columns.span} leaves nothing of {height} x {width} images, "
            f"with padding {rows.before, rows.after, columns.before, columns.after}."
        )
    return Geometry(filter.inputs, filter.outputs, filter.groups, rows, columns, filter.transposed)


@lru_cache(maxsize=256)
def adjoint(geometry: Geometry) -> Geometry:
    """What takes the output's gradient to the input's, with the same filter."""
    inputs, outputs, groups, rows, columns, transposed = geometry
    rows, columns = (axis._replace(length=axis.size, size=axis.length) for axis in (rows, columns))
    return Geometry(outputs, inputs, groups, rows, columns, not transposed)


def _pads(padding: Padding) -> tuple[int, ...] | None:
    if not isinstance(padding, str):
        pads = integers("padding", padding, (1, 2, 4), least=0)
        return tuple(pad for pad in pads for _ in range(4 // len(pads)))
    if padding.lower() not in ("same", "valid"):
        raise ValueError(f"padding must be 'same', 'valid' or numbers, not {padding!r}.")
    return None if padding.lower() == "same" else (0, 0, 0, 0)


def _fit_axis(filter: Filter, direction: int, length: int) -> Axis:
    stride = filter.stride[direction]
    axis = Axis(length, 0, filter.taps[direction], stride, filter.dilation[direction], 0, 0)
    if filter.pads:
        before, after = filter.pads[2 * direction : 2 * direction + 2]
    else:
        total = max((length - 1) // stride * stride + axis.span - length, 0)
        before, after = total // 2, total - total // 2
    axis = axis._replace(before=before, after=after)
    if not filter.transposed:
        return axis._replace(size=axis.window_count)
    if not filter.output_size:
        return axis._replace(size=axis.spread + filter.output_padding[direction])
    if not axis.spread <= filter.output_size[direction] < axis.spread + stride:
        raise ValueError(
            f"output_size={filter.output_size} must have a {('height', 'width')[direction]} "
            f"from {axis.spread} to {axis.spread + stride - 1} here."
        )
    return axis._replace(size=filter.output_size[direction])
