"""Remove metadata from a file that Pillow failed to decode, in case the metadata was the cause."""

import io
import re
import struct
from collections.abc import Callable, Iterator

from . import tiff

# A file with the same pixels, and the `Image.info` entries that hold its orientation.
StrippedFile = tuple[io.BytesIO, dict[str, bytes | str]]

_APP0, _APP1, _APP14, _APP15, _COM, _SOS = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE, 0xDA
_JPEG_MARKER = re.compile(rb"\xff+([^\xff])")
_EXIF_PREFIX, _XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_WEBP_INFO_KEYS = {b"EXIF": "exif", b"XMP ": "xmp"}
_WEBP_PIXEL_CHUNKS = b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"
_WEBP_FRAME_HEADER_BYTES = 16


def find_metadata_remover(header: bytes) -> Callable[[bytes], StrippedFile] | None:
    """Return the function for the format of the file that starts with `header`."""
    if header.startswith(b"\xff\xd8\xff"):
        return _remove_jpeg_metadata
    if header.startswith(tiff.SIGNATURES):
        return tiff.remove_metadata
    if header.startswith(b"WEBP", 8):
        return _remove_webp_metadata
    if header.startswith(b"jP  ", 4):
        return _remove_jpeg2000_metadata
    return _remove_avif_metadata if header.startswith((b"ftypavi", b"ftypmif1"), 4) else None


def is_lossless_webp(data: bytes) -> bool:
    """Return whether the first frame is coded as VP8L."""
    for chunk_type, payload in _iterate_riff_chunks(data[12:]):
        if chunk_type == b"ANMF":
            return b"VP8L" in dict(_iterate_riff_chunks(payload[_WEBP_FRAME_HEADER_BYTES:]))
        if chunk_type == b"VP8L":
            return True
    return False


def _remove_jpeg_metadata(data: bytes) -> StrippedFile:
    """Keep valid JFIF and Adobe segments, from which libjpeg derives the colour space."""
    segments, offset = [data[:2]], 2
    info: dict[str, bytes | str] = {}
    while (match := _JPEG_MARKER.match(data, offset)) and (marker := match[1][0]) != _SOS:
        end = match.end() + max(int.from_bytes(data[match.end() : match.end() + 2]), 2)
        payload = data[match.end() + 2 : end]
        if marker == _APP1 and payload.startswith(_EXIF_PREFIX):
            info.setdefault("exif", payload)
        elif marker == _APP1 and payload.startswith(_XMP_PREFIX):
            info["xmp"] = payload
        elif (
            not (_APP0 <= marker <= _APP15 or marker == _COM)
            or (marker == _APP0 and payload.startswith(b"JFIF\0") and len(payload) >= 14)
            or (marker == _APP14 and payload.startswith(b"Adobe") and len(payload) >= 12)
        ):
            segments.append(data[offset:end])
        offset = end
    return io.BytesIO(b"".join([*segments, data[offset:]])), info


def _remove_webp_metadata(data: bytes) -> StrippedFile:
    parts = [b"WEBP"]
    info: dict[str, bytes | str] = {}
    for chunk_type, payload in _iterate_riff_chunks(data[12:]):
        if chunk_type in _WEBP_PIXEL_CHUNKS:
            parts += [chunk_type, struct.pack("<I", len(payload)), payload, bytes(len(payload) % 2)]
        elif chunk_type in _WEBP_INFO_KEYS:
            info[_WEBP_INFO_KEYS[chunk_type]] = payload
    return io.BytesIO(b"".join([b"RIFF", struct.pack("<I", sum(map(len, parts))), *parts])), info


def _iterate_riff_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the payload of each complete chunk."""
    offset = 0
    while offset + 8 <= len(data):
        chunk_type, length = struct.unpack_from("<4sI", data, offset)
        if (end := offset + 8 + length) <= len(data):
            yield chunk_type, data[offset + 8 : end]
        offset = end + length % 2


def _remove_avif_metadata(data: bytes) -> StrippedFile:
    """Give the EXIF and XMP items an unknown type, which libavif skips. The orientation is in other boxes."""
    return io.BytesIO(re.sub(rb"(?s)(infe\x02\0\0.{5})(?:Exif|mime)", rb"\1skip", data)), {}


def _remove_jpeg2000_metadata(data: bytes) -> StrippedFile:
    """Turn the resolution and XML boxes before the codestream into boxes that readers skip."""
    boxes, box_type, codestream = data.partition(b"jp2c")
    return io.BytesIO(re.sub(rb"res |xml ", b"free", boxes) + box_type + codestream), {}
