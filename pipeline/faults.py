"""Asking Pillow about one file, and putting what is wrong with it into words."""

import errno
import io
import os
import re
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from warpfeed.datasets.file_types import HEADER_BYTES, describe_file_type
from warpfeed.datasets.source import Bytes, StoreError, StrPath
from warpfeed.datasets.threads import check_stop
from warpfeed.ops import pillow, plain
from warpfeed.ops.pillow import tiff
from warpfeed.ops.pillow.errors import UnknownFormatError

_EXHAUSTED = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f]+")


def decode_item(
    item: StrPath | bytes | memoryview | Bytes, options: pillow.DecodeOptions
) -> pillow.DecodedImage:
    check_stop()
    if isinstance(item, np.ndarray):
        return pillow.DecodedImage(plain.to_image(item, options), reason="", orientation=1)
    with io.BytesIO(item) if isinstance(item, bytes | memoryview) else open_image_file(item) as file:
        try:
            return pillow.decode_file(file, options)
        except UnknownFormatError as error:
            raise UnknownFormatError(_diagnose_file(file, error.plugin_errors) or str(error)) from None


def cause_of(error: Exception | str, name: str) -> str:
    """Without the file's name. An error that is no file's fault is raised again."""
    if isinstance(error, MemoryError | StoreError) or (
        isinstance(error, OSError) and error.errno in _EXHAUSTED
    ):
        raise error
    if isinstance(error, OSError) and error.strerror and error.filename in (None, name):
        return error.strerror
    return str(error) or type(error).__name__


def _diagnose_file(file: BinaryIO, plugin_errors: dict[str, str]) -> str | None:
    """Return what a file that Pillow cannot open is, if that can be determined."""
    file.seek(0)
    header = file.read(HEADER_BYTES)
    if not (file_type := describe_file_type(header) or ("a text file" if _TEXT.fullmatch(header) else None)):
        return None
    if file_type == "a TIFF image":
        with suppress(Exception):  # Pillow raises many types for damaged tags.
            if tiff.has_image_data(tags := tiff.read_tags(file)):
                return (
                    f"it is {tiff.describe_layout(tags)}, which Pillow cannot read. "
                    "Convert it to PNG, or pass its values to datasets.Arrays"
                )
    for name, message in plugin_errors.items():
        if name in file_type.upper().replace(" ", ""):
            problem = "unsupported" if message.startswith("cannot handle") else "damaged or unsupported"
            return f"it is {file_type} whose header is {problem}: {message}"
    advice = ". Convert it, or register a Pillow plugin for its format" * file_type.endswith("image")
    return f"it is not an image that Pillow reads, but {file_type}{advice}"


def open_image_file(path: StrPath) -> BinaryIO:
    """Open `path` without waiting for a writer, should it be a named pipe."""
    try:
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    except FileNotFoundError as error:
        if os.path.islink(path) and (file_type := describe_file_type(os.fsencode(os.readlink(path)))):
            error.strerror = f"it is {file_type}"
        raise
