"""What a job's output depends on, in a form that a later run can compare."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from warpfeed.datasets.source import Source
from warpfeed.offline.functions import hash_function
from warpfeed.ops.custom import Lambda
from warpfeed.ops.weights import Weights


class Survey(NamedTuple):
    """Of a run of samples."""

    folder: str  # that all their names begin with
    digest: bytes  # of the rest of their names, their targets and their images' stamps


def survey(source: Source, run: range) -> Survey:
    indices = np.arange(run.start, run.stop)
    names = source.names(indices)
    folder = _common_folder(names)
    rests = ascii([name[len(folder) :] for name in names]).encode()
    return Survey(folder, hashlib.sha256(rests + source.stamp(indices)).digest())


def origins_root(dataset: Any, surveys: Sequence[Survey]) -> str:
    """What origins leave out of the samples' names, so that the output tells nothing of this machine."""
    common = _common_folder([own.folder for own in surveys])
    root = f"{getattr(dataset, 'root', common).rstrip('/')}/" if isinstance(dataset, Source) else common
    return root if common.startswith(root) else common


def fingerprint(surveys: Sequence[Survey], root: str) -> str:
    """The same after the source has moved, if its files have kept their times."""
    return hashlib.sha256(
        ascii([(own.folder[len(root) :], own.digest) for own in surveys]).encode()
    ).hexdigest()


def describe_function(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name}:<{hash_function(function)[:16]}>"


def describe(value: Any, describe_function: Callable[[Any], str] = describe_function) -> str:
    """Describe an op with all its arguments. Weights and functions appear as hashes."""
    if isinstance(value, Lambda):
        return f"Lambda(lambd={describe_function(value.lambd)})"
    if isinstance(value, Weights):
        return digest_of(value.values.numpy())
    if isinstance(value, np.ndarray):
        return digest_of(value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(describe(item, describe_function) for item in value)}]"
    if dataclasses.is_dataclass(value):
        fields = (
            f"{field.name}={describe(getattr(value, field.name), describe_function)}"
            for field in dataclasses.fields(value)
        )
        version = getattr(value, "result_version", 0)  # of an op whose results differ between releases
        return f"{type(value).__name__}({', '.join(fields)}){f'@{version}' if version else ''}"
    return describe_function(value) if callable(value) else repr(value)


def digest_of(values: np.ndarray[Any, Any]) -> str:
    return f"<{hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()[:16]}>"


def _common_folder(names: list[str]) -> str:
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (names may be URLs, or no paths at all)
    return prefix[: prefix.rfind("/") + 1]
