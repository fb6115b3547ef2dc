"""Resume a job that warpfeed 0.1 began.

That release dropped alpha, had no `background` setting, and identified a `Lambda` by its source text alone.
"""

import dataclasses
import inspect
import io
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from warpfeed.datasets.adapters import as_source
from warpfeed.datasets.prepared import Manifest
from warpfeed.datasets.source import Bytes, Source, StoreError
from warpfeed.offline import identity
from warpfeed.offline.outages import OutageGuard
from warpfeed.offline.sweep import Inputs, read_first_results
from warpfeed.offline.writing import Job
from warpfeed.ops import pillow

_ADDED_SETTINGS = ("background", "function_dtype")


def needs_migration(earlier: Manifest, current: Manifest) -> bool:
    return "background" in current.settings and "background" not in earlier.settings


def migrate_job(job: Job, earlier: Manifest) -> Job:
    """Check that `earlier` describes `job`, and delete the shards that the background would change.

    A finished output is never changed: it is refused if it has such a shard.
    """
    destination, inputs = job.destination, job.inputs
    old_destination = destination._replace(manifest=_build_old_manifest(job, earlier))
    old_destination.check_same_job(earlier)
    is_finished = earlier.shards is not None
    source = OutageGuard(as_source(inputs.dataset, _convert_with_alpha), inputs.dataset, inputs.initial_sizes)
    outdated_shards = [
        shard_index
        for shard_index, run in enumerate(job.runs)
        if inputs.background and (is_finished or destination.has(shard_index))
        if any(_has_transparency(source, index) for index in run)
    ]
    if is_finished and outdated_shards:
        raise FileExistsError(
            f"{destination.folder} was made with other settings: background was None, and is now "
            f"{inputs.background}, which changes its images. Choose a new directory, or delete it."
        )
    if inputs.has_function:
        warnings.warn(
            f"An earlier release began {destination.folder}, and recorded only its Lambda's source text "
            "and first results. Delete the directory if the function's values or weights have changed.",
            stacklevel=4,
        )
    if is_finished:
        return job._replace(destination=old_destination)
    destination.start_job(outdated_shards)
    return job


def _build_old_manifest(job: Job, earlier: Manifest) -> Manifest:
    """Return the manifest that warpfeed 0.1 writes for `job`."""
    inputs, manifest = job.inputs._replace(background=None), job.destination.manifest
    settings = {name: value for name, value in manifest.settings.items() if name not in _ADDED_SETTINGS}
    settings["ops"] = [identity.describe(op, _describe_by_source) for op in inputs.ops]
    if inputs.has_function:
        dtype = getattr(torch, manifest.settings["function_dtype"])
        settings["first_results"] = _hash_first_results(
            inputs, dtype, earlier.settings.get("first_results", [])
        )
    source = as_source(
        inputs.dataset, partial(_convert_as_before, pillow.DecodeOptions(inputs.mode, inputs.exif))
    )
    fingerprint = identity.fingerprint([identity.survey(source, run) for run in job.runs], job.root)
    return manifest._replace(settings=settings, source=manifest.source | {"fingerprint": fingerprint})


def _hash_first_results(inputs: Inputs, dtype: torch.dtype, earlier_hashes: list[str]) -> list[str]:
    """Return `earlier_hashes` if they agree with today's first batch, which may have another length."""
    hashes = list(map(identity.digest_of, read_first_results(inputs, dtype)))
    return earlier_hashes if hashes[: len(earlier_hashes)] == earlier_hashes[: len(hashes)] else hashes


def _describe_by_source(function: Any) -> str:
    if dataclasses.is_dataclass(function):
        return identity.describe(function, _describe_by_source)
    code, text = function if inspect.isroutine(function) else type(function), ""
    with suppress(OSError, TypeError):
        text = inspect.getsource(code)
    return f"{code.__qualname__}:{identity.digest_of(np.array(text))}"


def _convert_as_before(options: pillow.DecodeOptions, image: Image.Image) -> Bytes:
    """Return the array that warpfeed 0.1 hashed for a PIL image, in which RGB has a padding channel."""
    data, shape = pillow.to_bytes(pillow.convert(image, options))
    return np.frombuffer(data, np.uint8).reshape(shape)


def _convert_with_alpha(image: Image.Image) -> Bytes:
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _has_transparency(source: Source, index: int) -> bool:
    try:
        item, _ = source.sample(index)
        if isinstance(item, np.ndarray):
            return item.dtype == np.uint8 and item.shape[2] == 4 and item[..., 3].min() < 255
        with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as image:
            is_opaque = "A" in image.getbands() and image.getchannel("A").getextrema()[0] == 255
            return image.has_transparency_data and not is_opaque
    except StoreError:
        raise
    except Exception:  # Pillow's readers raise many types for a bad file, which no shard holds
        return False
