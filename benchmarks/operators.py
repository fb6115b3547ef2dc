"""The core operators beside torch eager, torch.compile and the time that their bytes take to copy.

Exits with 1 if a target is missed.
"""

import argparse
import sys

import torch
from operator_cases import Case, Column, Results, cases
from timing import microseconds
from torch import Tensor

COLUMNS = Column(torch.float32, "NCHW"), Column(torch.float16, "NHWC")
OTHER_COLUMNS = Column(torch.float32, "NHWC"), Column(torch.float16, "NCHW")
SIZES = {  # images, height and width
    "table": (256, 224, 224),
    "one": (1, 224, 224),
    "small": (256, 32, 32),
    "odd": (63, 223, 301),
    "large": (4, 2048, 2048),
}
TIMES_TORCH_IF_WIDE = 1.1
TIMES_EAGER, MICROSECONDS_OVER_EAGER = 1.2, 30  # at the other sizes, whichever is more
INPUT_SETS = 4  # taken in turn, so that large ones cannot stay in the L2 cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--swap-layouts", action="store_true", help="float32 NHWC and float16 NCHW")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    rate = copy_rate()
    print(f"{torch.cuda.get_device_name()} copies {rate / 1000:,.0f} GB/s, read plus written")
    met = []
    for size in options.sizes:
        for column in OTHER_COLUMNS if options.swap_layouts else COLUMNS:
            title = "{} x 3 x {} x {}, ".format(*SIZES[size]) + str(column)
            print(f"\n{title:38}{'ours':>8}{'floor':>8}{'eager':>8}{'compile':>8}{'target':>8} microseconds")
            met += [
                compare(case, column, rate, size == "table", size == "table" and not options.no_compile)
                for case in cases(column, *SIZES[size])
            ]
    sys.exit(0 if all(met) else 1)


def copy_rate() -> float:
    """Bytes for each microsecond."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / microseconds((torch.empty_like(source).copy_, [[source]]))[0]


def compare(case: Case, column: Column, rate: float, in_table: bool, compile: bool) -> bool:
    sets = [case.inputs() for _ in range(INPUT_SETS)]
    our_sets = [[column.ours(x) if x.is_floating_point() else x for x in inputs] for inputs in sets]
    results = as_tuple(case.ours(*our_sets[0]))
    check(results, case, column, sets[0])
    read = sum(x.nbytes if x.is_floating_point() else results[0].numel() for x in sets[0])  # only the crop
    floor = (read + sum(y.nbytes for y in results)) / rate

    torch.compiler.reset()
    peers = [case.torch, torch.compile(case.torch, dynamic=False)] if compile else [case.torch]
    ours, eager, *compiled = microseconds((case.ours, our_sets), *((peer, sets) for peer in peers))
    if not in_table:
        target = max(TIMES_EAGER * eager, eager + MICROSECONDS_OVER_EAGER)
    else:
        target = case.most_floors * floor if case.most_floors else TIMES_TORCH_IF_WIDE * eager
    times = ours, floor, eager, *(compiled or [None]), target
    figures = "".join("-".rjust(8) if time is None else f"{time:8,.0f}" for time in times)
    print(
        f"  {case.name:36}{figures} {'met' if ours <= target else 'MISSED':6} {ours / floor:.2f} floors",
        flush=True,
    )
    return ours <= target


def check(results: tuple[Tensor, ...], case: Case, column: Column, inputs: list[Tensor]) -> None:
    """Against torch in float64. Wide convolutions are timed, and so checked, with TF32 on."""
    exact = as_tuple(case.torch(*(x.double() if x.is_floating_point() else x for x in inputs)))
    tolerance = 1e-5 if column.dtype == torch.float32 and case.most_floors else 2e-3
    for actual, expected in zip(results, (column.ours(exact[0]), *exact[1:]), strict=True):
        error = ((actual - expected).abs().max() / expected.abs().max()).item()
        if not error <= tolerance:
            sys.exit(f"{case.name}, {column}: off by {error:.2g} of the largest value")


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


if __name__ == "__main__":
    main()
