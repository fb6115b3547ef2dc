"""A mask file gives its stored class indices, or an error with the cause."""

import numpy as np
import pytest
from images import encode, encode_bmp, encode_png, encode_tiff, list_writable_formats
from PIL import Image

import warpfeed as wf
from warpfeed import datasets

CLASSES = np.random.default_rng(0).integers(4, size=(16, 24), dtype=np.uint8)
GREY = Image.fromarray(CLASSES)
ZEROS = np.zeros_like(CLASSES)


def encode_bands(*bands, image_format="PNG", **options):
    return encode(Image.fromarray(np.dstack(bands).astype(np.uint8)), image_format, **options)


def encode_palette_alpha(indices, alpha):
    image = Image.frombytes("PA", GREY.size, np.dstack([indices, alpha]).astype(np.uint8).tobytes())
    image.putpalette(np.random.default_rng(0).bytes(768))
    return encode(image, "TIFF")


def load_mask(directory, file):
    for name, data in ("images", encode(GREY, "PNG")), ("masks", file):
        (directory / name).mkdir()
        (directory / name / "a.png").write_bytes(data)
    [(_, masks)] = wf.Loader(datasets.Segmentation(directory / "images", directory / "masks"), device="cpu")
    return masks[0].numpy()


VALID_MASKS = {
    "2-bit PNG": (encode_png(CLASSES[..., None], 2), CLASSES),
    "4-bit PNG": (encode_png(CLASSES[..., None] * 5, 4), CLASSES * 5),
    "transparent class 0": (encode_bands(CLASSES, (CLASSES > 0) * 128), CLASSES),
    "opaque RGBA": (encode_bands(CLASSES, CLASSES, CLASSES, ZEROS + 255), CLASSES),
    "opaque PA": (encode_palette_alpha(CLASSES, ZEROS + 255), CLASSES),
    "lossless WebP": (encode(GREY, "WEBP", lossless=True), CLASSES),
    "PGM with maxval 3": (b"P5 24 16 3 " + CLASSES.tobytes(), CLASSES),
    "PGM with maxval 999": (
        b"P5 24 16 999 " + (CLASSES * np.uint16(333)).astype(">u2").tobytes(),
        CLASSES * 333.0,
    ),
    "int8 TIFF": (encode_tiff(CLASSES.astype("i1") - 1), CLASSES - 1.0),
    "16-bit WhiteIsZero": (encode_tiff(CLASSES.astype("u2"), photometric="miniswhite"), CLASSES),
    "TIFF with thumbnail": (encode(GREY, "TIFF", save_all=True, append_images=[GREY.reduce(2)]), CLASSES),
    "GIF": (encode(GREY, "GIF"), CLASSES),
    "4-bit BMP": (encode_bmp(CLASSES, 4, range(4)), CLASSES),
    "black and white 8-bit BMP": (encode_bmp(CLASSES % 2, 8, [0, 255]), CLASSES % 2),
    "BMP": (encode(GREY, "BMP"), CLASSES),
}
INVALID_MASKS = {
    "classes in LA alpha": (encode_bands(ZEROS, CLASSES), "alpha"),
    "classes in RGBA alpha": (encode_bands(ZEROS, ZEROS, ZEROS, CLASSES), "alpha"),
    "classes in PA alpha": (encode_palette_alpha(ZEROS, CLASSES), "alpha"),
    "classes in green": (encode_bands(ZEROS, CLASSES, ZEROS), "colours"),
    "16-bit RGB": (encode_png(np.dstack([CLASSES.astype(int)] * 3), 16), "not 8-bit"),
    "16-bit LA": (encode_png(np.dstack([CLASSES, ZEROS + 65535.0]).astype(int), 16), "not 8-bit"),
    "lossy WebP": (encode(GREY, "WEBP"), "lossy WebP"),
    "JPEG in TIFF": (encode(GREY, "TIFF", compression="jpeg"), "JPEG compression"),
    **{name: (encode(GREY, name), name) for name in list_writable_formats("JPEG AVIF JPEG2000")},
    "renumbered GIF": (encode(Image.fromarray(CLASSES * 7), "GIF"), "GIF"),
    "8-bit WhiteIsZero": (encode_tiff(CLASSES, photometric="miniswhite"), "WhiteIsZero"),
    "1-bit WhiteIsZero": (encode_tiff(CLASSES > 1, photometric="miniswhite"), "WhiteIsZero"),
    "2 bands": (encode_tiff(np.dstack([ZEROS, CLASSES]), planarconfig="contig", extrasamples=[0]), "bands"),
    "a page per class": (encode_tiff(np.stack([ZEROS, CLASSES]), photometric="minisblack"), "pages"),
    "uint32 maximum": (encode_tiff(CLASSES.astype("u4") - 1), "beyond"),
}


@pytest.mark.parametrize("name", VALID_MASKS)
def test_mask_has_its_stored_values(tmp_path, name):
    file, expected = VALID_MASKS[name]
    assert (load_mask(tmp_path, file) == expected).all()


@pytest.mark.parametrize("name", INVALID_MASKS)
def test_mask_without_reliable_classes_is_a_bad_file(tmp_path, name):
    file, cause = INVALID_MASKS[name]
    with pytest.raises(wf.ImageError, match=f"cannot be loaded: .*{cause}"):
        load_mask(tmp_path, file)
