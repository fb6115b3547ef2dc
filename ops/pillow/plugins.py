"""Choose the Pillow plugin that opens a file."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

from PIL import Image, ImageFile

from .errors import UnknownFormatError

SIGNATURE_BYTES = 16  # that a plugin's `accept` function receives

_PRIORITY_FORMATS = "JPEG", "PNG", "WEBP"


def iterate_formats() -> Iterator[str]:
    """Yield the names of this process's Pillow plugins, in the order in which they are tried."""
    Image.init()
    yield from (name for name in _PRIORITY_FORMATS if name in Image.OPEN)
    # Pillow reads EPS by running Ghostscript on it, which no file in a dataset should be able to cause.
    yield from (name for name in Image.ID if name in Image.OPEN and name not in (*_PRIORITY_FORMATS, "EPS"))


def open_image(file: BinaryIO, formats: list[str] | None = None) -> ImageFile.ImageFile:
    """Open `file` with the first of the plugins `formats` that accepts it, by default of all plugins.

    `Image.open` does the same, but it discards the plugins' errors, and libraries such as ultralytics
    replace it in the processes that import them.
    """
    file.seek(0)
    signature, plugin_errors = file.read(SIGNATURE_BYTES), {}
    for name in iterate_formats() if formats is None else formats:
        create_image, accept = Image.OPEN[name]
        try:
            if isinstance(is_accepted := not accept or accept(signature), str):
                plugin_errors[name] = is_accepted  # Pillow was built without this codec
            elif is_accepted:
                file.seek(0)
                image = create_image(file, "")
                Image._decompression_bomb_check(image.size)
                return image
        except (SyntaxError, IndexError, TypeError, struct.error) as error:
            if accept:  # the other plugins are tried on every file
                plugin_errors[name] = str(error)
    raise UnknownFormatError(plugin_errors=plugin_errors)
