"""Open PNG files without their unused ancillary chunks."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image, ImageFile

from .errors import UnsupportedImageError
from .plugins import open_image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_TEXT_BYTES = 16 << 20  # of decompressed EXIF or XMP text that is searched for the orientation

_HEADER_CHUNKS = b"IHDR", b"PLTE", b"tRNS"
_TEXT_CHUNKS = b"tEXt", b"zTXt", b"iTXt"
# The keywords of text that may hold the orientation. They are also the keys in `Image.info`.
_ORIENTATION_KEYWORDS = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"
_MAX_KEYWORD_BYTES = 80
_PALETTE_COLOR_TYPE, _COLOR_TYPE_OFFSET = b"\x03", 25


def remove_metadata(data: bytes) -> tuple[io.BytesIO, dict[str, bytes | str]]:
    """Return a file of the critical chunks and tRNS, and the `Image.info` entries that hold the orientation.

    Pillow decompresses and validates all other chunks under process-wide limits, and stores text under
    keys that its decoder reads, such as "transparency".
    """
    kept_chunks: list[bytes | memoryview] = [SIGNATURE]
    chunk_types, orientation_chunks = set(), {}
    for chunk_type, chunk in _iterate_chunks(data):
        if chunk_type in _HEADER_CHUNKS and b"IDAT" not in chunk_types:
            if not (ImageFile.LOAD_TRUNCATED_IMAGES or _has_valid_checksum(chunk)):
                raise UnsupportedImageError(
                    f"its {chunk_type.decode()} chunk is damaged: it is truncated, or its checksum is wrong"
                )
            kept_chunks.append(chunk)
        elif not (chunk_type[:1].islower() and chunk_type.isalnum()):
            kept_chunks.append(chunk)
        elif chunk_type == b"eXIf" or chunk_type in _TEXT_CHUNKS:
            keyword = (
                b"exif" if chunk_type == b"eXIf" else bytes(chunk[8:][:_MAX_KEYWORD_BYTES]).split(b"\0")[0]
            )
            if keyword in _ORIENTATION_KEYWORDS and _has_valid_checksum(chunk):
                orientation_chunks[keyword] = chunk_type, chunk
        chunk_types.add(chunk_type)
    if data.startswith(_PALETTE_COLOR_TYPE, _COLOR_TYPE_OFFSET) and b"PLTE" not in chunk_types:
        raise UnsupportedImageError("it is a damaged palette PNG without a PLTE chunk")
    info: dict[str, bytes | str] = {}
    for keyword, (chunk_type, chunk) in orientation_chunks.items():
        with suppress(zlib.error):
            value = _read_chunk_value(chunk_type, bytes(chunk[8:-4]))
            info[keyword.decode()] = value if keyword == b"exif" else value.decode("latin-1")
    return io.BytesIO(b"".join(kept_chunks)), info


def decode_low_bytes(image: Image.Image) -> Image.Image:
    """Decode the low bytes of an unloaded 16-bit RGB PNG, of which Pillow keeps only the high bytes."""
    low_bytes = open_image(image.fp, ["PNG"])  # type: ignore[attr-defined]
    [tile] = low_bytes.tile
    arguments = ("RGB;16L", *tile.args[1:]) if isinstance(tile.args, tuple) else "RGB;16L"
    low_bytes.tile = [tile._replace(args=arguments)]
    low_bytes.load()
    return low_bytes


def _iterate_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type and all its bytes. The last chunk may be truncated."""
    view, offset = memoryview(data), len(SIGNATURE)
    while offset + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        is_last = chunk_type == b"IEND" or not chunk_type.isalnum()
        end = len(data) if is_last else offset + length + 12
        yield chunk_type, view[offset:end]
        offset = end


def _has_valid_checksum(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _read_chunk_value(chunk_type: bytes, payload: bytes) -> bytes:
    if chunk_type == b"eXIf":
        return payload
    value, is_compressed = payload.partition(b"\0")[2], chunk_type == b"zTXt"
    if chunk_type == b"iTXt":
        value, is_compressed = value[2:].split(b"\0", 2)[-1], value.startswith(b"\1")
    elif is_compressed:
        value = value[1:]
    return zlib.decompressobj().decompress(value, MAX_TEXT_BYTES) if is_compressed else value
