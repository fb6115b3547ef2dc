"""Decoding with Pillow: the definition of the right pixels, and the path of all that the kernels refuse.

Helper processes load this package alone, so it imports nothing but Pillow, and its own modules relatively.
"""

import io
import operator
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image, ImageColor

from . import bmp, metadata, png
from .colors import convert_colors, convert_mode
from .errors import UnsupportedImageError
from .masks import extract_classes
from .plugins import SIGNATURE_BYTES, open_image
from .sample_format import SampleFormat, read_sample_format

# Kernels index within an image in 32 bits.
MAX_PIXELS = 1 << 28
MAX_RETRY_BYTES = 1 << 30  # of a file that is read into memory to be decoded again without its metadata

MASK = "mask"  # in place of a mode: the raw values, as bytes or as 32-bit integers

Shape = tuple[int, int, int]  # height, width and the bytes of a pixel

# libjpeg's result for arithmetic-coded and damaged scans depends on where Pillow's reads end.
_JPEG_READ_BYTES = 64 << 20
_JPEG_FORMATS = "JPEG", "MPO"

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # each of the others is its own inverse


Background = str | int | Sequence[int] | None


class DecodeOptions(NamedTuple):
    """Every setting that a decoded image depends on. `background=None` drops alpha."""

    mode: str
    exif: bool
    background: tuple[int, ...] | None = None


class DecodedImage(NamedTuple):
    """`reason` says why the kernels refuse the file. `orientation` is the EXIF value that was applied."""

    image: Image.Image
    reason: str
    orientation: int


def parse_background(background: Background) -> tuple[int, ...] | None:
    """Convert a colour name, a grey value or an RGB triple to an RGB triple."""
    if background is None:
        return None
    with suppress(TypeError, ValueError):
        values = ImageColor.getrgb(background) if isinstance(background, str) else background
        color = tuple(map(operator.index, values if isinstance(values, Iterable) else [values] * 3))
        if len(color) == 3 and all(0 <= value <= 255 for value in color):
            return color
    raise ValueError(
        "background must be a colour name, a grey value or an RGB triple of integers from 0 to 255, "
        f"or None, not {background!r}."
    )


def decode_file(file: BinaryIO, options: DecodeOptions, formats: list[str] | None = None) -> DecodedImage:
    """Decode a file of one of `formats`, by default of any. Pillow's errors pass through."""
    if not (header := file.read(SIGNATURE_BYTES)):
        raise UnsupportedImageError("the file is empty")
    if header.startswith(png.SIGNATURE):
        file.seek(0)
        return _open_and_decode(*png.remove_metadata(file.read()), options, formats)
    try:
        return _open_and_decode(file, {}, options, formats)
    except (MemoryError, Image.DecompressionBombError):
        raise
    except Exception:  # Pillow's metadata parsers raise many types.
        remove_metadata = metadata.find_metadata_remover(header)
        if remove_metadata and file.seek(0, io.SEEK_END) <= MAX_RETRY_BYTES:
            file.seek(0)
            with suppress(Exception):
                return _open_and_decode(*remove_metadata(file.read()), options, formats)
        raise


def convert(image: Image.Image, options: DecodeOptions, is_alpha_declared: bool = True) -> Image.Image:
    """Convert an image that the caller has opened or created. The argument's pixels are not modified."""
    is_unloaded = getattr(image, "tile", None) and not image.tell()
    if image.format in ("BMP", "TIFF") and is_unloaded and (file := getattr(image, "fp", None)):
        file.seek(0)  # `decode_file` corrects how Pillow loads these formats
        return decode_file(file, options).image
    sample_format = (
        read_sample_format(image) if is_alpha_declared else SampleFormat(255, extra_band="undeclared")
    )
    return _convert_and_transpose(image, sample_format, options)[0]


def decode_parsed_jpeg(
    data: memoryview, size: tuple[int, int], components: int, orientation: int, mode: str
) -> Image.Image:
    """Decode a file that `read_headers` accepted, or raise ValueError.

    This skips Pillow's own parsing of the header, which holds the GIL and so limits many threads.
    """
    stored = "L" if components == 1 else "RGB"
    return _apply_orientation(
        convert_mode(Image.frombytes(stored, size, data, "jpeg", stored, ""), mode), orientation
    )


def to_bytes(image: Image.Image) -> tuple[bytes, Shape]:
    """An RGB image gets a fourth channel of no meaning, as Pillow keeps it, so this is a plain copy."""
    packing = "RGBX" if image.mode == "RGB" else image.mode
    return image.tobytes("raw", packing), (image.height, image.width, 4 if packing in ("RGBX", "I") else 1)


def _open_and_decode(
    file: BinaryIO, info: dict[str, bytes | str], options: DecodeOptions, formats: list[str] | None
) -> DecodedImage:
    image = open_image(file, formats)
    image.info.update(info)
    if image.format in _JPEG_FORMATS:
        image.decodermaxblock = _JPEG_READ_BYTES
    elif image.format == "BMP" and image.mode in ("1", "L"):
        bmp.restore_palette(image)
    pixels, orientation = _convert_and_transpose(image, read_sample_format(image), options)
    return DecodedImage(pixels, _describe_kind(image), orientation)


def _convert_and_transpose(
    image: Image.Image, sample_format: SampleFormat, options: DecodeOptions
) -> tuple[Image.Image, int]:
    if image.width * image.height > MAX_PIXELS:
        raise UnsupportedImageError(
            f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}"
        )
    # Loading a TIFF file applies and deletes its orientation. Loading a PNG file may reveal one.
    tiff_orientation = _read_orientation(image) if image.format == "TIFF" else None
    if options.mode == MASK:
        pixels = extract_classes(image, sample_format)
    else:
        pixels = convert_colors(image, sample_format, options.mode, options.background)
    if tiff_orientation and options.exif:
        return pixels, tiff_orientation
    if tiff_orientation:
        return _apply_orientation(pixels, _INVERSE_ORIENTATIONS.get(tiff_orientation, tiff_orientation)), 1
    orientation = _read_orientation(image) if options.exif else 1
    return _apply_orientation(pixels, orientation), orientation


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Damaged metadata, for which Pillow raises many types, has no orientation.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # Pillow 11.1 ignores a JPEG file's XMP, which the kernels' header parser and later versions read.
        if orientation is None and image.format in _JPEG_FORMATS:
            match = re.search(rb'tiff:Orientation(?:="|>)(\d)', image.info.get("xmp", b""))
            orientation = match and int(match[1])
        if orientation in _EXIF_TRANSPOSES:
            return int(orientation)
    return 1


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image


def _describe_kind(image: Image.Image) -> str:
    if image.format not in _JPEG_FORMATS:
        return str(image.format)
    if image.mode == "CMYK":
        return "CMYK JPEG"
    return "progressive JPEG" if image.info.get("progressive") else "unusual or damaged JPEG"
