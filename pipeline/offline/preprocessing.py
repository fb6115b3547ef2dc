"""Writing a dataset out again as shards."""

import errno
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from warpfeed.batch import Skipped
from warpfeed.datasets.adapters import class_names
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.prepared import Manifest
from warpfeed.datasets.source import Ints, StrPath
from warpfeed.datasets.threads import thread_pool
from warpfeed.engine import Device
from warpfeed.offline import identity, migration
from warpfeed.offline.cluster import write_on_cluster
from warpfeed.offline.destination import Destination
from warpfeed.offline.formats import Copies, Encoded, Format, Npy
from warpfeed.offline.locking import lock_directory
from warpfeed.offline.outages import OutageGuard, measure_samples
from warpfeed.offline.paths import resolve_output_directory
from warpfeed.offline.sweep import Inputs, progress_bar, read_first_results, runs_of
from warpfeed.offline.writing import Job, write_shards
from warpfeed.ops.op import Op
from warpfeed.ops.pillow import Background
from warpfeed.prefetch import thread_count
from warpfeed.recipe import OnError

FormatName = Literal["copy", "jpeg", "png", "npy"]

QUALITY = 95
SHARD_SAMPLES = 10_000
SHARD_BYTES = 2 << 30  # roughly, of a shard or of the files that it is made from

_NPY_DTYPES = (torch.uint8, torch.float16, torch.float32)


class Output(NamedTuple):
    """All that the folder holds, with what earlier runs made."""

    samples: int
    shards: int
    written: int  # of the shards, by this run
    bytes: int
    skipped: list[Skipped]


def preprocess(
    dataset: Dataset,
    ops: Iterable[Op],
    out: StrPath,
    *,
    format: FormatName | None = None,
    quality: int | None = None,
    dtype: torch.dtype | None = None,
    shard_size: int | None = None,
    mode: str = "RGB",
    exif: bool = True,
    background: Background = "white",
    on_error: OnError = "raise",
    seed: int = 0,
    device: Device = None,
    ray: bool | str = False,
    progress: bool = True,
) -> Output:
    """Write the samples after `ops` to shards in the folder `out`, which `datasets.Shards(out)` reads.

    The same call finishes a job that was stopped. Any other is refused, and nothing is overwritten.

    Args:
        format: "copy" keeps the files' bytes. None takes that if nothing changes the images, else "jpeg".
        quality: Of JPEG, from 1 to 100. None takes 95.
        dtype: The loader's, which npy stores and a `Lambda` gets. None takes uint8, or float32 with a float
            op or a `Lambda`. JPEG and PNG require it with a `Lambda`.
        background: The colour under transparent pixels. None drops alpha, which reveals hidden pixels.
        shard_size: The samples for each shard. None takes 10,000, or fewer of large images.
        on_error: "skip" leaves bad samples out, and lists them in the result and in `out/skipped.jsonl`.
        ray: The address of a Ray cluster to run on. True takes the one at hand, or starts one here.
        progress: Show a bar on a terminal.
    """
    inputs = Inputs.checked(
        dataset, ops, mode=mode, exif=exif, background=background, on_error=on_error, seed=seed, device=device
    )
    directory = resolve_output_directory(out, dataset)
    if inputs.is_annotated:
        raise ValueError("Shards hold no masks or boxes. Load this dataset as it is.")
    format = format or ("jpeg" if inputs.changes_pixels or quality is not None else "copy")
    writer, settings = _choose_format(inputs, format, quality, dtype)
    sweep = writer.sweep(inputs)
    if shard_size is None:
        shard_size = _usual_shard_size(max(sweep.usual_bytes, writer.sample_bytes))
    if (shard_size := operator.index(shard_size)) < 1:
        raise ValueError(f"A shard takes at least 1 sample, not {shard_size}.")

    runs = runs_of(range(len(dataset)), shard_size)
    # Measuring a user's dataset loads every sample once more, and only skipping could hide an outage.
    measures_samples = on_error == "skip" or not sweep.source.calls_user_code
    surveys, initial_sizes = _survey_source(sweep.source, runs, measures_samples, progress)
    inputs = inputs._replace(initial_sizes=initial_sizes)
    root = identity.origins_root(dataset, surveys)
    source = {"samples": len(dataset), "fingerprint": identity.fingerprint(surveys, root)}
    manifest = Manifest(settings | {"shard_size": shard_size}, source, class_names(dataset))

    with _advice_on_space(directory), lock_directory(directory) as lease:
        job = _open_job(Job(inputs, writer, Destination(directory, lease, manifest), runs, root))
        destination = job.destination
        missing = [number for number in range(len(runs)) if not destination.has(number)]
        done = len(dataset) - sum(len(runs[number]) for number in missing)
        with progress_bar("Writing", len(dataset), progress, done) as advance:
            if ray and missing:
                write_on_cluster(ray if isinstance(ray, str) else None, job, surveys, missing, advance)
            elif missing:
                write_shards(job, writer.sweep(inputs), missing, advance)
        shards, skipped = destination.finish(len(runs))
    samples, size = (sum(shard[key] for shard in shards) for key in ("samples", "bytes"))
    return Output(
        samples, len(runs), len(missing), size, [Skipped(i, root + name, why) for i, name, why in skipped]
    )


def _open_job(job: Job) -> Job:
    """Start `job` in its output directory, or make sure that the directory holds the same job."""
    if not (earlier := job.destination.read_earlier_manifest()):
        job.destination.start_job()
    elif migration.needs_migration(earlier, job.destination.manifest):
        return migration.migrate_job(job, earlier)
    else:
        job.destination.check_same_job(earlier)
    return job


def _choose_format(
    inputs: Inputs, format: FormatName, quality: int | None, dtype: torch.dtype | None
) -> tuple[Format, dict[str, Any]]:
    """And the settings that its bytes depend on."""
    if format not in get_args(FormatName):
        raise ValueError(f"The format must be one of {', '.join(get_args(FormatName))}, not {format!r}.")
    if quality is not None and format != "jpeg":
        raise ValueError(f"A quality is for the format jpeg, not for {format}.")
    has_floats = inputs.gives_floats or (dtype not in (None, torch.uint8) and not inputs.has_function)
    if format != "npy" and has_floats:
        raise ValueError(f"The results are floats, which the format {format} cannot hold. Choose npy.")
    if format == "copy":
        if inputs.changes_pixels:
            raise ValueError("The format copy keeps the files as they are. Choose another to change images.")
        return Copies(), {"format": format}

    settings: dict[str, Any] = {"format": format, "ops": list(map(identity.describe, inputs.ops))}
    settings |= {"mode": inputs.mode, "exif": inputs.exif, "seed": inputs.seed}
    settings["background"] = inputs.background and list(inputs.background)
    if format == "jpeg":
        settings["quality"] = quality = operator.index(QUALITY if quality is None else quality)
        if not 1 <= quality <= 100:
            raise ValueError(f"A quality is from 1 to 100, not {quality}.")
    if format != "npy" and inputs.has_function and dtype is None:
        raise ValueError(
            f"With the format {format}, a Lambda requires dtype (--dtype), since its results depend on it. "
            "Pass that of the loader which it is written for: float32, a loader's default, gives it values "
            "from 0 to 1, and uint8 from 0 to 255."
        )
    dtype = dtype or inputs.usual_dtype
    if dtype not in _NPY_DTYPES:
        raise ValueError(f"The dtype must be one of {', '.join(map(str, _NPY_DTYPES))}, not {dtype!r}.")
    first = read_first_results(inputs, dtype) if inputs.has_function or format == "npy" else []
    if inputs.has_function:  # which may also read files, or state that its hash does not cover
        settings |= {
            "function_dtype": str(dtype).removeprefix("torch."),
            "first_results": list(map(identity.digest_of, first)),
        }
    if format != "npy":
        return Encoded(quality, dtype), settings
    settings |= {"dtype": str(first[0].dtype), "shape": list(first[0].shape)}
    return Npy(dtype, first[0].dtype, first[0].shape), settings


def _usual_shard_size(sample_bytes: int) -> int:
    """A round number, which a small change to the source leaves alone."""
    size = SHARD_SAMPLES
    while size > 1 and size * sample_bytes > SHARD_BYTES:
        size //= 10
    return size


def _survey_source(
    source: OutageGuard, runs: list[range], measures_samples: bool, progress: bool
) -> tuple[list[identity.Survey], Ints]:
    """Survey each of `runs`, and optionally measure the samples that need no download."""
    sharding, initial_sizes, surveys = source.sharding(), np.zeros(len(source), np.int64), []

    def survey_run(run: range) -> identity.Survey:
        survey, indices = identity.survey(source, run), np.arange(run.start, run.stop)
        if sharding:
            indices = indices[sharding.sizes[sharding.shards[indices]] == 0]
        if measures_samples:
            initial_sizes[indices] = measure_samples(source, indices)
        return survey

    with (
        thread_pool("surveyor", thread_count()) as pool,
        progress_bar("Listing", len(source), progress) as advance,
    ):
        for run, survey in zip(runs, pool.map(survey_run, runs), strict=True):
            surveys.append(survey)
            advance(len(run))
    return surveys, initial_sizes


@contextmanager
def _advice_on_space(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "Its finished shards are safe. Make room, and run the same command again."
        raise OSError(error.errno, f"Cannot write to {folder}: {error.strerror}. {advice}") from error
