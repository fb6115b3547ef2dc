"""Each sample type and photometric interpretation gives its true pixels, or an error with the cause."""

import io
import itertools
import pickle
import struct

import numpy as np
import pytest
import torch
from images import composite, encode, encode_bmp, encode_tiff, pack_rows
from PIL import Image

import warpfeed as wf

RAMP = np.arange(256).reshape(16, 16)
SAMPLES = np.random.default_rng(0).integers(1, 255, size=(16, 16, 13), dtype=np.uint8)


def decode_hwc(item, **options):
    return wf.decode([item], device="cpu", **options)[0].permute(1, 2, 0).numpy()


def open_loaded(file):
    image = Image.open(io.BytesIO(file))
    image.load()
    return image


def replace_tag(file, tag, old_value, new_value):
    old_entry, new_entry = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old_value, new_value))
    assert old_entry in file
    return file.replace(old_entry, new_entry)


def encode_without_extra_samples(array):
    """Rename the ExtraSamples tag to DotRange, which readers ignore."""
    return encode_tiff(array, photometric="rgb").replace(
        struct.pack("<HHI", 338, 3, 1), struct.pack("<HHI", 336, 3, 1)
    )


UNSUPPORTED_FILES = {
    "float32": (encode_tiff(RAMP.astype("f4")), "floats"),
    "float64": (encode_tiff(RAMP.astype("f8")), "64-bit float"),
    "float RGB": (encode_tiff(SAMPLES[..., :3].astype("f4"), photometric="rgb"), "3 bands of 32-bit float"),
    "PFM": (encode(Image.new("F", (2, 2)), "PPM"), "floats"),
    "int8": (encode_tiff(RAMP.astype("i1")), "signed"),
    "int16": (encode_tiff(RAMP.astype("i2")), "signed"),
    "uint32": (encode_tiff(RAMP.astype("u4")), "32-bit"),
    "signed JPEG 2000": (encode(Image.new("L", (8, 8)), "JPEG2000", signed=True), "signed"),
    "13 bands": (encode_tiff(SAMPLES, photometric="minisblack", planarconfig="contig"), "13 bands"),
    "BigTIFF": (encode_tiff(SAMPLES, planarconfig="contig", bigtiff=True, byteorder=">"), "13 bands"),
    "2 bands": (encode_tiff(SAMPLES[..., :2], planarconfig="contig", extrasamples=[0]), "2 bands"),
    "RGB and infrared": (encode_tiff(SAMPLES[..., :4], photometric="rgb", extrasamples=[0]), "4 bands"),
    "CMYK and spot": (encode_tiff(SAMPLES[..., :5], photometric="separated", extrasamples=[0]), "5 bands"),
    "no ExtraSamples": (encode_without_extra_samples(SAMPLES[..., :4]), "not declared"),
    "other inks": (
        encode_tiff(SAMPLES[..., :4], photometric="separated", extratags=[(332, "H", 1, 2)]),
        "Photometric",
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unknown_ranges_and_other_bands_are_bad_files(name):
    file, cause = UNSUPPORTED_FILES[name]
    with pytest.raises(wf.ImageError, match=cause) as raised:
        decode_hwc(file)
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("name", ["RGB and infrared", "no ExtraSamples"])
def test_background_none_drops_the_band_after_rgb(name):
    assert (decode_hwc(UNSUPPORTED_FILES[name][0], background=None) == SAMPLES[..., :3]).all()


def test_unsupported_pil_images_are_skipped(device):
    images = [Image.new("F", (2, 2)), Image.new("I", (2, 2)), open_loaded(UNSUPPORTED_FILES["int8"][0])]
    images += [open_loaded(UNSUPPORTED_FILES["RGB and infrared"][0]), Image.new("L", (2, 2), 9)]
    options = {"batch_size": 5, "device": device, "on_error": "skip", "dtype": torch.uint8}
    loader = wf.Loader([(image, 0) for image in images], **options)
    assert all((batch == 9).all() for batch, _ in loader)
    assert {index for index, _, _ in loader.skipped} == {0, 1, 2, 3}


def make_grey_ramps():
    rows = pack_rows(np.rint(RAMP * 4095 / 255).astype(int), 12)
    padded = np.pad(rows.ravel(), (0, 128)).view("<u2").reshape(16, 16)
    color_map = np.tile(np.arange(256, dtype="u2")[::-1], (3, 1))
    return {
        "12-bit": replace_tag(encode_tiff(padded), 258, 16, 12),
        "WhiteIsZero 8-bit": encode_tiff((255 - RAMP).astype("u1"), photometric="miniswhite"),
        "WhiteIsZero 16-bit": encode_tiff(((255 - RAMP) * 257).astype("u2"), photometric="miniswhite"),
        "8-bit ColorMap": encode_tiff((255 - RAMP).astype("u1"), photometric="palette", colormap=color_map),
        "10-bit PGM": b"P5 16 16 1023 " + np.rint(RAMP * 1023 / 255).astype(">u2").tobytes(),
    }


@pytest.mark.parametrize("name", make_grey_ramps())
def test_grey_ramps_decode_as_files_and_as_pil_images(name):
    file = make_grey_ramps()[name]
    for item in file, Image.open(io.BytesIO(file)), open_loaded(file):
        assert (decode_hwc(item, mode="L")[..., 0] == RAMP).all()


@pytest.mark.parametrize(("mode", "dtype"), [("I;16", "<u2"), ("I;16B", ">u2"), ("I;16N", "=u2")])
def test_16_bit_pil_images_scale_in_every_byte_order(mode, dtype):
    image = Image.frombytes(mode, (16, 16), (RAMP * 257 + (RAMP < 255) * 99).astype(dtype).tobytes())
    assert (decode_hwc(image, mode="L")[..., 0] == RAMP).all()


@pytest.mark.parametrize(
    ("bit_depth", "greys"), [(1, [0, 255]), (4, [0, 255]), (8, [0, 255]), (4, range(16))]
)
def test_bmp_with_grey_palette_gives_its_greys(bit_depth, greys):
    indices = SAMPLES[..., 0] % len(greys)
    assert (decode_hwc(encode_bmp(indices, bit_depth, greys)) == np.take(greys, indices)[..., None]).all()


def test_unpickled_tiff_image_decodes():
    image = pickle.loads(pickle.dumps(open_loaded(encode_tiff(SAMPLES[..., :3]))))
    assert (decode_hwc(image) == SAMPLES[..., :3]).all()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_lab_converts_to_srgb(mode):
    # CIELAB under D50 of sRGB red, green, blue and grey.
    lab = np.array([[[54.3, 80.8, 69.9], [87.8, -79.3, 81.0], [29.6, 68.3, -112.0], [50, 0, 0]]])
    samples = np.rint(lab * [2.55, 1, 1]).astype(int).astype("u1")
    expected = Image.fromarray(np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255], [119] * 3]])).convert(mode)
    actual = decode_hwc(encode_tiff(samples, photometric="cielab"), mode=mode)
    assert np.abs(actual - np.atleast_3d(expected).astype(int)).max() <= 24  # LittleCMS interpolates


@pytest.mark.parametrize(
    ("photometric", "mode"),
    [("minisblack", "LA"), ("rgb", "RGB"), ("rgb", "RGBA"), ("separated", "CMYK"), ("ycbcr", "YCbCr")],
)
def test_tiff_layouts_give_true_pixels_or_an_error(photometric, mode):
    samples = SAMPLES[..., : Image.getmodebands(mode)]
    image = Image.frombytes(mode, (16, 16), samples.tobytes())
    expected = composite(image).permute(1, 2, 0).numpy().astype(int)
    errors = {}
    for layout in itertools.product(["u1", "u2"], [None, "zlib"], ["contig", "separate"], "<>"):
        dtype, compression, planar_configuration, byte_order = layout
        array = samples.astype(dtype) * (257 if dtype == "u2" else 1)
        file = encode_tiff(
            array if planar_configuration == "contig" else array.transpose(2, 0, 1),
            photometric=photometric,
            compression=compression,
            planarconfig=planar_configuration,
            byteorder=byte_order,
            extrasamples=[2] if mode.endswith("A") else None,
        )
        try:
            errors[layout] = np.abs(decode_hwc(file) - expected).max()
        except wf.ImageError:
            assert layout[:3] != ("u1", "zlib", "contig")
    assert max(errors.values()) <= (2 if mode == "YCbCr" else 0), errors
