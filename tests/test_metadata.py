"""Unused metadata never makes a file bad, and damage to the pixels' own data still does."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import reference
from images import (
    encode,
    encode_bmp,
    encode_png,
    encode_tiff,
    exif,
    list_writable_formats,
    make_png_chunk,
    textured,
)
from PIL import Image

import warpfeed as wf
from warpfeed.ops.pillow import png

IMAGE = textured(9, 14)
SAMPLES = np.asarray(IMAGE)
EXPECTED = reference.F.pil_to_tensor(IMAGE)
LARGE_TEXT = zlib.compress(bytes(2 << 20))
XMP = b" " * (2 << 20) + b'tiff:Orientation="3"'


def decode(file):
    return wf.decode([file], device="cpu")[0]


def corrupt_checksum(file, chunk_type):
    data, offset = bytearray(file), file.index(chunk_type)
    data[offset + 4 + int.from_bytes(file[offset - 4 : offset])] ^= 255
    return data


UNUSED_CHUNKS = {
    "large profile": (b"iCCP", b"name\0\0" + LARGE_TEXT),
    "invalid profile": (b"iCCP", b"name\0\7"),
    "large zTXt": (b"zTXt", b"key\0\0" + LARGE_TEXT),
    "large iTXt": (b"iTXt", b"key\0\1\0\0\0" + LARGE_TEXT),
    "invalid XMP": (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0invalid"),
    "invalid EXIF": (b"eXIf", b"II*\0\xff"),
    "invalid EXIF text": (b"tEXt", b"Raw profile type exif\0\n\n\nzz"),
    "keyword transparency": (b"tEXt", b"transparency\0none"),
    "keyword interlace": (b"tEXt", b"interlace\0none"),
    **{f"empty {name}": (name.encode(), b"") for name in ("pHYs", "gAMA", "cHRM", "sRGB", "acTL", "prVt")},
}


@pytest.mark.parametrize("name", UNUSED_CHUNKS)
def test_png_loads_despite_unused_chunk(name):
    chunk = UNUSED_CHUNKS[name]
    leading, trailing = encode_png(SAMPLES, 8, [chunk]), encode_png(SAMPLES, 8, trailing_chunks=[chunk])
    files = [leading, trailing, corrupt_checksum(leading, chunk[0]), trailing[:-17]]
    for image in wf.decode(files, device="cpu"):
        reference.assert_equal(image, EXPECTED)


@pytest.mark.parametrize(
    "chunk",
    [
        (b"eXIf", exif(3)[6:]),
        (b"tEXt", b"exif\0" + exif(3)),
        (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n0\n" + exif(3).hex().encode())),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP)),
    ],
    ids=["eXIf", "tEXt", "raw profile", "XMP", "compressed XMP"],
)
def test_png_keeps_its_orientation(chunk):
    chunks = [UNUSED_CHUNKS["large profile"], chunk]
    for file in encode_png(SAMPLES, 8, chunks), encode_png(SAMPLES, 8, trailing_chunks=chunks):
        reference.assert_equal(decode(file), EXPECTED.flip(1, 2))


def test_png_text_is_decompressed_within_a_limit(monkeypatch):
    monkeypatch.setattr(png, "MAX_TEXT_BYTES", 1 << 16)
    text = zlib.compress(bytes(32 << 20))
    file = encode_png(SAMPLES, 8, [(b"zTXt", b"XML:com.adobe.xmp\0\0" + text), (b"iCCP", b"a\0\0" + text)])
    decode(encode(IMAGE, "PNG"))
    tracemalloc.start()
    try:
        reference.assert_equal(decode(file), EXPECTED)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_png_with_damaged_critical_data_is_refused():
    file = encode(IMAGE.quantize(8), "PNG", transparency=1)
    cases = [
        (corrupt_checksum(file, name), f"{name.decode()}.*checksum") for name in (b"IHDR", b"PLTE", b"tRNS")
    ]
    cases += [(file.replace(b"PLTE", b"pLTE"), "PLTE"), (file[:-40], "truncated")]
    cases += [(file[: file.index(b"IDAT") - 4] + make_png_chunk(b"IDAT", b"invalid" * 9), "broken")]
    for damaged_file, cause in cases:
        with pytest.raises(wf.ImageError, match=cause):
            decode(damaged_file)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    ("marker", "payload"),
    [(0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\x008BIM\4\4"), (0xEE, b"Adobe")],
)
def test_jpeg_loads_despite_truncated_segment(device, marker, payload, progressive):
    file = encode(IMAGE, progressive=progressive, exif=exif(6))
    damaged_file = file[:2] + struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload + file[2:]
    reference.assert_equal(wf.decode([damaged_file], device=device)[0], reference.decode(file))


@pytest.mark.parametrize("image_format", list_writable_formats("WEBP AVIF"))
def test_file_loads_despite_invalid_exif(image_format):
    tags = Image.Exif()
    tags[0x010F] = "maker"
    file = encode(IMAGE, image_format, exif=tags.tobytes())
    reference.assert_equal(decode(file.replace(tags.tobytes()[6:10], b"????")), reference.decode(file))


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_orientation_comes_from_xmp_in_every_decoder(progressive):
    file = encode(IMAGE, progressive=progressive, xmp=b'<x tiff:Orientation="3"/>')
    reference.assert_equal(decode(file), reference.decode(file, exif=False).flip(1, 2))


def test_jpeg2000_loads_despite_invalid_resolution_box():
    file, box = encode(IMAGE, "JPEG2000"), struct.pack(">I4sI4s", 16, b"res ", 8, b"resc")
    start = file.index(b"jp2h") - 4
    length = int.from_bytes(file[start : start + 4])
    header = (length + len(box)).to_bytes(4) + file[start + 4 : start + length] + box
    reference.assert_equal(decode(file[:start] + header + file[start + length :]), EXPECTED)


def test_webp_loads_when_truncated_in_its_metadata():
    file = encode(IMAGE, "WEBP", exif=exif(6), xmp=bytes(100))
    reference.assert_equal(decode(file[:-50]), reference.decode(file))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("bigtiff", [False, True])
def test_tiff_loads_despite_invalid_tags(compression, bigtiff):
    options = {"photometric": "rgb", "compression": compression, "bigtiff": bigtiff}
    invalid_xmp = encode_tiff(SAMPLES, extratags=[(700, "H", 2, (1, 2)), (274, "H", 1, 3)], **options)
    reference.assert_equal(decode(invalid_xmp), EXPECTED.flip(1, 2))
    file = encode_tiff(SAMPLES, description="d" * 99, metadata=None, **options)
    entry = struct.Struct("<HHQ" if bigtiff else "<HHI")
    description_past_end = file.replace(entry.pack(270, 2, 100), entry.pack(270, 2, 1 << 20))
    assert description_past_end != file
    reference.assert_equal(decode(description_past_end), EXPECTED)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_tiff_keeps_its_stored_pixels_without_exif(orientation, compression):
    file = encode(IMAGE, "TIFF", exif=exif(orientation), compression=compression)
    opened = Image.open(io.BytesIO(file))
    for image in wf.decode([file, opened, opened], device="cpu", exif=False):
        assert np.array_equal(image.permute(1, 2, 0), IMAGE)


def test_opened_bmp_with_grey_palette_has_its_true_pixels():
    indices = np.eye(5, 7, dtype=np.uint8)
    [image] = wf.decode([Image.open(io.BytesIO(encode_bmp(indices, 8, [0, 255])))], device="cpu", mode="L")
    assert np.array_equal(image[0], indices * 255)
