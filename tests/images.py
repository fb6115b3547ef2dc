"""Making test images and taking JPEG files apart."""

import io
import struct
import zlib

import numpy as np
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

SAMPLINGS = ["grey", "4:4:4", "4:2:2", "4:2:0", "4:4:0"]
SOF, DHT, SOS, DQT, APP0, APP1, APP14 = 0xC0, 0xC4, 0xDA, 0xDB, 0xE0, 0xE1, 0xEE


def textured(height, width, seed=0):
    """Smooth colours, hard edges and grain, so that a shifted or swapped pixel shows."""
    random = np.random.default_rng(seed)

    def layer(cell, method):
        coarse = random.integers(256, size=(height // cell + 2, width // cell + 2, 3), dtype=np.uint8)
        return np.asarray(Image.fromarray(coarse).resize((width, height), method), float)

    values = (
        layer(23, Image.BICUBIC)
        + (layer(5, Image.NEAREST) - 128) / 2
        + random.normal(0, 9, (height, width, 3))
    )
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def composite(image, background="white", mode="RGB"):
    """Return the CHW tensor of a PIL image or an RGBA array over `background`."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    result = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return pil_to_tensor(result.convert(mode))


def list_writable_formats(names):
    """Return those of the space-separated format `names` that this Pillow version writes."""
    Image.init()
    return [name for name in names.split() if name in Image.SAVE]


def encode_tiff(array, **options):
    import tifffile  # Only the tests of TIFF layouts need it.

    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def encode_bmp(indices, bit_depth, greys):
    """Store HW `indices` into a palette of `greys`."""
    rows = pack_rows(indices[::-1], bit_depth)
    pixels = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)]).tobytes()
    palette = b"".join(bytes([grey, grey, grey, 0]) for grey in greys)
    header = struct.pack(
        "<8xIIiiHH16xI4x", 54 + len(palette), 40, *indices.shape[::-1], 1, bit_depth, len(greys)
    )
    return b"BM" + header + palette + pixels


def pack_rows(samples, bit_depth):
    bits = samples[..., None] >> np.arange(bit_depth)[::-1] & 1
    return np.packbits(bits.reshape(len(samples), -1), axis=1)


def make_png_chunk(chunk_type, payload):
    return (
        struct.pack(">I", len(payload)) + chunk_type + payload + zlib.crc32(chunk_type + payload).to_bytes(4)
    )


def encode_png(samples, bit_depth, chunks=(), trailing_chunks=()):
    """Store HWC `samples` unscaled, with pairs of type and payload before and after IDAT."""
    height, width, channel_count = samples.shape
    rows = np.pad(pack_rows(samples, bit_depth), [(0, 0), (1, 0)])
    header = struct.pack(">IIBB3x", width, height, bit_depth, [0, 4, 2, 6][channel_count - 1])
    all_chunks = [
        (b"IHDR", header),
        *chunks,
        (b"IDAT", zlib.compress(rows.tobytes())),
        *trailing_chunks,
        (b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_png_chunk(*chunk) for chunk in all_chunks)


def jpeg(image, sampling="4:2:0", **options):
    if sampling == "grey":
        return encode(image.convert("L"), **options)
    if sampling != "4:4:0":
        return encode(image, subsampling=sampling, **options)
    # Pillow cannot write 4:4:0, but a transposed 4:2:2 image has as many MCUs, of the same blocks.
    segments, scan = take_apart(encode(image.transpose(Image.TRANSPOSE), subsampling="4:2:2", **options))
    frame = find(segments, SOF)
    frame[1:5], frame[7] = frame[3:5] + frame[1:3], 0x12
    return assemble(segments, scan)


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F], tags[0x0112] = "a maker with a long name", orientation
    return tags.tobytes()


def take_apart(data):
    """The header as [marker, contents] pairs, and all that follows it."""
    segments, at = [], 2
    while not segments or segments[-1][0] != SOS:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segments.append([data[at + 1], bytearray(data[at + 4 : end])])
        at = end
    return segments, data[at:]


def find(segments, marker):
    return next(contents for other, contents in segments if other == marker)


def assemble(segments, scan):
    parts = (
        bytes([0xFF, marker]) + (len(contents) + 2).to_bytes(2) + contents for marker, contents in segments
    )
    return b"\xff\xd8" + b"".join(parts) + scan
