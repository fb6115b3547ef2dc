"""Read the tags that define a TIFF file's samples."""

import io
import logging
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

from PIL import ExifTags, TiffImagePlugin, TiffTags

Tag = ExifTags.Base
Tags = Mapping[int, Any]

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
WHITE_IS_ZERO, YCBCR = 0, 6  # values of PhotometricInterpretation
SIGNED, FLOAT = 2, 3  # values of SampleFormat
UNSPECIFIED = 0  # a value of ExtraSamples

# Geometry, compression, sample layout, orientation, palette, tiles, JPEG tables and YCbCr parameters.
_PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320, 332, 338, 339}
_PIXEL_TAGS |= {*range(322, 326), 347, *range(512, 522), *range(529, 533)}
_SAMPLE_TYPES = {1: "unsigned integer", SIGNED: "signed integer", FLOAT: "float"}

# Pillow also logs its error for a file with many bands, and without any handler that goes to stderr.
TiffImagePlugin.logger.addHandler(logging.NullHandler())


def get_values(tags: Tags, tag: int, default: tuple[int, ...] = ()) -> tuple[int, ...]:
    values = tags.get(tag, default)
    return tuple(values) if isinstance(values, tuple | bytes) else (values,)


def get_8_bit_palette(tags: Tags) -> bytes | None:
    """Return the ColorMap if it has 8-bit values, which libtiff accepts and Pillow reads as black."""
    color_map = get_values(tags, Tag.ColorMap)
    return bytes(color_map) if color_map and max(color_map) < 256 else None


def has_image_data(tags: Tags) -> bool:
    return (
        Tag.ImageWidth in tags
        and Tag.ImageLength in tags
        and (Tag.StripOffsets in tags or Tag.TileOffsets in tags)
    )


def describe_layout(tags: Tags) -> str:
    """Return a noun phrase with the bands, sample type, photometric interpretation and compression."""
    band_count = tags.get(Tag.SamplesPerPixel, 1)
    bit_depth = get_values(tags, Tag.BitsPerSample, (1,))[0]
    sample_type = _SAMPLE_TYPES.get(get_values(tags, Tag.SampleFormat, (1,))[0], "complex or untyped")
    settings = []
    for tag in Tag.PhotometricInterpretation, Tag.Compression, Tag.PlanarConfiguration, Tag.ExtraSamples:
        if tag in tags:
            names = {value: name for name, value in TiffTags.lookup(tag).enum.items()}
            settings.append(f"{tag.name}={names.get(tags[tag], tags[tag])}")
    bands = "1 band" if band_count == 1 else f"{band_count} bands"
    return f"a TIFF image with {bands} of {bit_depth}-bit {sample_type} samples ({', '.join(settings)})"


def read_tags(file: BinaryIO) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Read the first directory of a file that Pillow may be unable to open."""
    file.seek(0)
    header = file.read(16)
    # Older Pillow recognizes only the little-endian BigTIFF signature.
    is_bigtiff = b"+" in header[:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(
        b"II+\0" + header[4:] if is_bigtiff else header[:8], header[:2]
    )
    file.seek(tags.next)
    tags.load(file)
    return tags


def has_second_page(file: BinaryIO) -> bool:
    """Return whether a page of the first one's size follows it. Smaller ones are thumbnails or overviews."""
    tags = read_tags(file)
    if not tags.next:
        return False
    size = tags.get(Tag.ImageWidth), tags.get(Tag.ImageLength)
    file.seek(tags.next)
    tags.load(file)
    return size == (tags.get(Tag.ImageWidth), tags.get(Tag.ImageLength))


def remove_metadata(data: bytes) -> tuple[io.BytesIO, dict[str, bytes | str]]:
    """Return a file whose first directory has only the tags that define its pixels, and no `Image.info`."""
    byte_order, is_bigtiff = "<" if data.startswith(b"II") else ">", b"+" in data[:4]
    offset_field = struct.Struct(byte_order + ("Q" if is_bigtiff else "I"))
    count_field = struct.Struct(byte_order + ("Q" if is_bigtiff else "H"))
    entry_field = struct.Struct(byte_order + ("H18s" if is_bigtiff else "H10s"))
    [directory_offset] = offset_field.unpack_from(data, offset_field.size)
    [entry_count] = count_field.unpack_from(data, directory_offset)
    start = directory_offset + count_field.size
    end = start + entry_count * entry_field.size
    entries = entry_field.iter_unpack(data[start:end])
    kept_entries = [entry_field.pack(*entry) for entry in entries if entry[0] in _PIXEL_TAGS]
    file = io.BytesIO(data)
    file.seek(directory_offset)
    file.write(
        count_field.pack(len(kept_entries)) + b"".join(kept_entries) + data[end : end + offset_field.size]
    )
    return file, {}
