"""The jobs' results as lines for a person, and as JSON for a script."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from warpfeed.batch import Skipped
from warpfeed.console import format_json
from warpfeed.datasets.prepared import REPORT
from warpfeed.offline.checking import Findings
from warpfeed.offline.preprocessing import Output
from warpfeed.offline.statistics import Stats

LISTED = 10  # lines of a list that is not shown in full


def as_json(result: Output | Stats | Findings) -> str:
    return format_json(
        result._asdict() | {"sizes": _named_sizes(result)} if isinstance(result, Stats) else result
    )


def tell_output(output: Output, out: str, seconds: float) -> Iterator[str]:
    yield f"{out} holds {output.samples:,} samples, {output.bytes / 1e6:,.1f} MB."
    yield f"Shards: {output.shards:,}, of which this run wrote {output.written:,} in {seconds:,.1f} seconds."
    if output.skipped:
        yield f"Bad files that were left out: {len(output.skipped):,}. {out.rstrip('/')}/{REPORT} lists them."


def tell_stats(result: Stats) -> Iterator[str]:
    mean, std = (", ".join(f"{value:.6g}" for value in values) for values in (result.mean, result.std))
    yield f"ops.Normalize(mean=[{mean}], std=[{std}])"
    yield f"Images: {result.images:,}"
    counts: dict[str, Any] = {
        "Classes": result.classes,
        "Sizes, height x width": _named_sizes(result),
        "Formats": result.formats,
    }
    for title, own in counts.items():
        rows = [f"{count:11,}  {name}" for name, count in sorted(own.items(), key=lambda item: -item[1])]
        if len(rows) > LISTED + 1:
            rows[LISTED - 2 : -2] = [f"{'':11}  and {len(rows) - LISTED:,} others, which --json lists"]
        yield from [f"{title}: {len(own):,}", *rows] if own else ()
    yield from _tell_files("Bad files that were left out", result.skipped, None) if result.skipped else ()


def tell_findings(findings: Findings, most: int | None) -> Iterator[str]:
    by_cause = defaultdict(list)
    for sample in findings.slow:
        by_cause[sample.cause].append(sample)
    for cause, samples in by_cause.items():
        yield from _tell_files(f"Slow, as {cause}", samples, most)
    yield from _tell_files("Uncertain", findings.uncertain, most) if findings.uncertain else ()
    yield from _tell_files("Bad", findings.bad, None) if findings.bad else ()
    yield f"Checked {findings.images:,} images: {len(findings.bad):,} bad, and {len(findings.slow):,} slow."


def _tell_files(title: str, samples: Sequence[Skipped], most: int | None) -> Iterator[str]:
    yield f"{title}: {len(samples):,}"
    yield from (f"  {name}: {cause}" for _, name, cause in islice(samples, most))
    if most and len(samples) > most:
        yield f"  and {len(samples) - most:,} more, which --all lists"


def _named_sizes(result: Stats) -> dict[str, int]:
    return {f"{height}x{width}": count for (height, width), count in result.sizes.items()}
