"""What an image's stored samples mean, where its Pillow mode does not say."""

from typing import Any, Literal, NamedTuple

import PIL
from PIL import Image

from . import tiff
from .errors import UnsupportedImageError
from .tiff import Tag

_PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))
_PNG_MAX_VALUES = {"L;2": 3, "L;4": 15, "RGB;16B": 65535, "LA;16B": 65535, "RGBA;16B": 65535}
_JPEG2000_HEADER_BYTES = 1 << 20  # that are searched for the codestream
_JPEG2000_CODESTREAM, _JPEG2000_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
_TGA_DESCRIPTOR_OFFSET = 17

ExtraBand = Literal["alpha", "undeclared", "padding", "data"]


class SampleFormat(NamedTuple):
    """The properties of the stored samples.

    Attributes:
        max_value: The stored value of full intensity. None if the range is unknown, as for signed samples.
        is_signed: Whether integer samples are signed.
        is_white_zero: Whether 0 is white. Pillow inverts such samples of up to 8 bits.
        extra_band: The band after the colour bands: "alpha" or absent; "undeclared", which Pillow reads as
            alpha; "padding", which it does too; or "data", which it drops.
        band_count: The number of stored bands, if it can differ from the mode's.
    """

    max_value: int | None
    is_signed: bool = False
    is_white_zero: bool = False
    extra_band: ExtraBand = "alpha"
    band_count: int | None = None


def read_sample_format(image: Image.Image) -> SampleFormat:
    """Call this before `image.load()`, which discards the raw mode and the file."""
    if image.mode in ("I", "F"):
        default = SampleFormat(None, is_signed=True)
    else:
        default = SampleFormat(65535 if image.mode.startswith("I;16") else 1 if image.mode == "1" else 255)
    raw_mode, *arguments = _get_decoder_arguments(image)
    match image.format:
        case "TIFF" if tags := getattr(image, "tag_v2", None):  # An unpickled image has no tags.
            return _read_tiff_format(image.mode, tags)
        case "PNG" if raw_mode in _PNG_MAX_VALUES:
            return SampleFormat(_PNG_MAX_VALUES[raw_mode])
        case "PPM" if image.mode != "F" and len(arguments) == 1:
            return SampleFormat(arguments[0])
        case "PPM" if image.mode == "I":
            return SampleFormat(65535)
        case "BMP" | "DIB" | "TGA" if raw_mode in ("BGR;15", "BGR;16", "BGRA;15Z"):
            default = SampleFormat(31)
        case "FITS" if image.mode != "L":
            return SampleFormat(None, is_signed=True)
        case "JPEG2000" if header := read_header(image, _JPEG2000_HEADER_BYTES):
            boxes, _, codestream = header.partition(_JPEG2000_CODESTREAM)
            depth = codestream[_JPEG2000_DEPTH_OFFSET - len(_JPEG2000_CODESTREAM) :][:1]
            if depth >= b"\x80":
                return SampleFormat(None, is_signed=True)
            return default._replace(extra_band="alpha" if b"cdef" in boxes else "undeclared")
    if image.format == "TGA" and image.mode == "RGBA":
        descriptor = read_header(image, _TGA_DESCRIPTOR_OFFSET + 1)[_TGA_DESCRIPTOR_OFFSET:]
        if descriptor and not descriptor[0] & 0x0F:  # the number of alpha bits
            return default._replace(extra_band="padding")
    return default


def read_header(image: Image.Image, byte_count: int) -> bytes:
    """Read from the start of the image's file. The result is empty once the image is loaded."""
    if not (file := getattr(image, "fp", None)):
        return b""
    file.seek(0)
    return bytes(file.read(byte_count))


def widen_to_int32(image: Image.Image) -> Image.Image:
    if image.mode == "I;16N":  # Pillow before 13 clips this mode to 8 bits.
        image = Image.frombytes("I;16", image.size, image.tobytes())
    return image.convert("I")


def _read_tiff_format(mode: str, tags: tiff.Tags) -> SampleFormat:
    bit_depth = tiff.get_values(tags, Tag.BitsPerSample, (1,))[0]
    sample_type = tiff.get_values(tags, Tag.SampleFormat, (1,))[0]
    extra_samples = tiff.get_values(tags, Tag.ExtraSamples)
    photometric = tags.get(Tag.PhotometricInterpretation)
    if _is_misread(mode, tags, bit_depth):
        raise UnsupportedImageError(
            f"it is {tiff.describe_layout(tags)}, which Pillow {PIL.__version__} decodes incorrectly. "
            "Convert it to PNG"
        )
    has_known_range = sample_type not in (tiff.SIGNED, tiff.FLOAT) and bit_depth <= 16
    # A caller may have added an alpha band to a loaded image.
    band_count = tags.get(Tag.SamplesPerPixel, 1)
    alpha_kind: ExtraBand = (
        "alpha" if extra_samples or band_count < Image.getmodebands(mode) else "undeclared"
    )
    return SampleFormat(
        (1 << bit_depth) - 1 if has_known_range else None,
        is_signed=sample_type == tiff.SIGNED,
        is_white_zero=photometric == tiff.WHITE_IS_ZERO or (photometric is None and bit_depth <= 8),
        extra_band="data" if tiff.UNSPECIFIED in extra_samples else alpha_kind,
        band_count=band_count,
    )


def _is_misread(mode: str, tags: tiff.Tags, bit_depth: int) -> bool:
    """Return whether Pillow opens this TIFF layout but decodes other values than it holds."""
    photometric = tags.get(Tag.PhotometricInterpretation)
    is_planar, is_compressed = tags.get(Tag.PlanarConfiguration) == 2, tags.get(Tag.Compression, 1) != 1
    if (mode == "LAB" and is_planar) or (mode == "CMYK" and tags.get(Tag.InkSet, 1) != 1):
        return True
    if photometric == tiff.YCBCR and mode != "L" and not is_compressed:
        return mode != "YCbCr" or tags.get(Tag.YCbCrSubSampling) != (1, 1)
    if _PILLOW_VERSION >= (13, 1):
        return False
    if is_compressed:
        return (is_planar and mode in ("LA", "PA")) or (mode == "I" and getattr(tags, "prefix", b"") == b"MM")
    return is_planar and (bit_depth not in (1, 8) or photometric == tiff.WHITE_IS_ZERO)


def _get_decoder_arguments(image: Image.Image) -> tuple[Any, ...]:
    """Return the first tile's arguments, which start with the raw mode."""
    arguments = tiles[0].args if (tiles := getattr(image, "tile", None)) else None
    return arguments if arguments and isinstance(arguments, tuple) else (arguments,)
