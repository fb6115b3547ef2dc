"""The commands `preprocess`, `stats` and `check`."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any, get_args

from warpfeed import ops
from warpfeed.batch import ImageError
from warpfeed.console import print_line
from warpfeed.datasets.items import Dataset
from warpfeed.naming import (
    add_annotations,
    add_pixel_options,
    add_source,
    find_object,
    get_pixel_options,
    open_dataset,
    parse_local_path,
)
from warpfeed.offline.checking import Findings, check
from warpfeed.offline.preprocessing import QUALITY, SHARD_SAMPLES, FormatName, Output, preprocess
from warpfeed.offline.reports import LISTED, as_json, tell_findings, tell_output, tell_stats
from warpfeed.offline.statistics import Stats, stats
from warpfeed.ops.containers import as_ops

_EXAMPLES = """examples:
  warpfeed preprocess train train-tars
  warpfeed preprocess train train-256 --resize 256 --quality 90
  warpfeed preprocess train arrays --format npy --resize 256 --crop 224 --ops recipe.py:normalize

If a job stops, the same command finishes it. Load the result with warpfeed.datasets.Shards(OUT)."""

_Outcome = tuple[Output | Stats | Findings, Iterator[str]]  # a result, and its report


def add_commands(commands: Any) -> None:
    def add(name: str, summary: str, run: Any, **options: Any) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=summary, **options
        )
        command.set_defaults(run=partial(_run_command, run))
        add_source(command)
        command.add_argument("--no-exif", action="store_true", help="do not turn images upright")
        command.add_argument("--json", action="store_true", help="print the result, or the error, as JSON")
        return command

    summary = "shrink, convert or pack a dataset into shards"
    writing = add(
        "preprocess",
        summary,
        _preprocess,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    writing.add_argument("out", metavar="OUT", help="a new folder, or that of the same job")
    _add_ops(writing)
    output = writing.add_argument_group("output")
    output.add_argument(
        "--format",
        choices=get_args(FormatName),
        help="copy keeps the files' bytes, and npy writes arrays (default: copy, or jpeg with ops)",
    )
    output.add_argument("--quality", type=int, help=f"of jpeg, from 1 to 100 (default: {QUALITY})")
    output.add_argument(
        "--shard-size",
        type=int,
        metavar="N",
        help=f"samples for each shard (default: {SHARD_SAMPLES:,}, or fewer of large images)",
    )
    writing.add_argument(
        "--ray",
        nargs="?",
        const=True,
        default=False,
        metavar="ADDRESS",
        help="run on a Ray cluster, a worker for each GPU (default: the one at hand, or a new one)",
    )

    _add_ops(
        add("stats", "measure each channel's mean and std, and count classes, sizes and formats", _stats)
    )

    checking = add(
        "check", "decode every image, list the bad and the slow, and exit with 1 if any is bad", _check
    )
    add_annotations(checking)
    checking.add_argument(
        "--all", action="store_true", help=f"list all slow and uncertain files, and not {LISTED} of each kind"
    )


def _add_ops(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--skip-bad", action="store_true", help="leave bad files out and list them, and do not stop"
    )
    group = command.add_argument_group("ops, in the order in which they apply")
    group.add_argument(
        "--mode", choices=("RGB", "L"), default="RGB", help="L gives one grey channel (default: RGB)"
    )
    add_pixel_options(group)
    group.add_argument("--resize", type=int, metavar="N", help="shrink so that the shorter side is at most N")
    group.add_argument(
        "--crop", type=_size, metavar="N|HxW", help="cut out the centre, and pad smaller images with black"
    )
    group.add_argument(
        "--ops", type=parse_local_path, metavar="MODULE:NAME", help="a list of ops, in a module or a .py file"
    )
    group.add_argument("--seed", type=int, default=0, help="of random ops (default: 0)")


def _size(text: str) -> list[int]:
    try:
        return [int(side) for side in text.lower().split("x")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 224 or 180x240") from None


def _run_command(command: Callable[[argparse.Namespace], _Outcome], options: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr if options.json else sys.stdout):  # a user's module may print
        result, lines = command(options)
    if options.json:
        print(as_json(result))
    else:
        for line in lines:
            print_line(line)
    if isinstance(result, Findings) and result.bad:
        sys.exit(1)


def _run(job: Any, options: argparse.Namespace, dataset: Dataset, *more: Any, **settings: Any) -> Any:
    recipe = [
        *([] if options.resize is None else [ops.Shrink(options.resize)]),
        *([ops.CenterCrop(options.crop)] if options.crop else []),
        *(as_ops(find_object(options.ops)) if options.ops else []),
    ]
    settings |= {"mode": options.mode, "exif": not options.no_exif, "seed": options.seed}
    settings |= get_pixel_options(options)
    on_error = "skip" if options.skip_bad else "raise"
    try:
        return job(dataset, recipe, *more, on_error=on_error, device=options.device, **settings)
    except ImageError as error:
        error.add_note("--skip-bad goes on without bad files, and `warpfeed check` lists them all.")
        raise


def _preprocess(options: argparse.Namespace) -> _Outcome:
    start = time.perf_counter()
    settings = {name: getattr(options, name) for name in ("format", "quality", "shard_size", "ray")}
    output = _run(preprocess, options, open_dataset(options, requires_labels=True), options.out, **settings)
    return output, tell_output(output, options.out, time.perf_counter() - start)


def _stats(options: argparse.Namespace) -> _Outcome:
    result = _run(stats, options, open_dataset(options))
    return result, tell_stats(result)


def _check(options: argparse.Namespace) -> _Outcome:
    findings = check(open_dataset(options), exif=not options.no_exif, device=options.device)
    return findings, tell_findings(findings, None if options.all else LISTED)
