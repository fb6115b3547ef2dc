"""Transparent pixels are composited over `background`. The oracle is Pillow's `alpha_composite`."""

import io

import numpy as np
import pytest
import reference
import torch
from images import composite, encode, encode_png, encode_tiff, exif, list_writable_formats, textured
from PIL import Image
from torch.utils.data import ConcatDataset

import warpfeed as wf
from warpfeed import datasets, helpers

BACKGROUND = 10, 200, 90


def make_rgba_image():
    image = textured(13, 17)
    image.putalpha(textured(13, 17, seed=1).getchannel(0).point(lambda value: 2 * value - 128))
    return image


def make_transparent_files():
    image = make_rgba_image()
    palette_image = image.convert("RGB").quantize(16)
    palette_alpha_image = palette_image.convert("PA")
    palette_alpha_image.putalpha(image.getchannel("A"))
    return [
        *(encode(image, name) for name in list_writable_formats("PNG WEBP AVIF TIFF TGA JPEG2000")),
        *(encode(image.convert("LA"), name) for name in ("PNG", "TIFF")),
        *(encode(palette_image, name, transparency=3) for name in ("PNG", "GIF")),
        encode(palette_image, "PNG", transparency=bytes(range(0, 256, 20))),
        encode(palette_alpha_image, "TIFF"),
        encode(image.convert("RGB"), "PNG", transparency=image.getpixel((2, 2))[:3]),
        encode_tiff(np.asarray(image.convert("RGBa")), photometric="rgb", extrasamples=["assocalpha"]),
    ]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_files_are_composited(device, monkeypatch, mode):
    monkeypatch.setattr(helpers, "FILES_WITHOUT", 0)
    files = make_transparent_files()
    images = wf.decode(files, device=device, mode=mode, background=BACKGROUND)
    for index, (image, file) in enumerate(zip(images, files, strict=True)):
        reference.assert_equal(image, composite(Image.open(io.BytesIO(file)), BACKGROUND, mode), index)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_background_none_drops_alpha(device):
    files = make_transparent_files()
    for image, file in zip(wf.decode(files, device=device, background=None), files, strict=True):
        reference.assert_equal(image, reference.F.pil_to_tensor(Image.open(io.BytesIO(file)).convert("RGB")))


def test_default_background_is_white_and_orientation_applies(device):
    image = make_rgba_image()
    [decoded] = wf.decode([encode(image, "PNG", exif=exif(3))], device=device)
    reference.assert_equal(decoded, composite(image.rotate(180)))


def test_pil_images_are_composited_and_not_modified(device):
    images = [Image.open(io.BytesIO(file)) for file in make_transparent_files()]
    expected = [composite(image, BACKGROUND) for image in images]
    rgba, grey_alpha = make_rgba_image(), make_rgba_image().convert("LA")
    images += [rgba, rgba.convert("RGBa"), grey_alpha.convert("La"), rgba.convert("RGBX")]
    expected += [
        composite(image, BACKGROUND)
        for image in (rgba, images[-3], images[-2].convert("LA"), rgba.convert("RGB"))
    ]
    images.append(Image.open(io.BytesIO(encode(rgba.convert("RGB"), "TIFF"))))
    images[-1].putalpha(rgba.getchannel("A"))
    expected.append(composite(rgba, BACKGROUND))
    snapshots = [(image.mode, image.tobytes(), dict(image.info)) for image in images]
    for index, image in enumerate(wf.decode(images, device=device, background=BACKGROUND)):
        reference.assert_equal(image, expected[index], index)
    assert snapshots == [(image.mode, image.tobytes(), image.info) for image in images]


@pytest.mark.parametrize(
    ("bit_depth", "channel_count"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)]
)
def test_color_key_matches_stored_samples_exactly(bit_depth, channel_count):
    max_value = 2**bit_depth - 1
    key = np.array(
        [max(max_value // 3, 1) - 7 * channel * (bit_depth > 4) for channel in range(channel_count)]
    )
    # Each pixel after the first differs from the key in one bit of its last channel.
    samples = np.tile(key, (1, bit_depth + 1, 1))
    samples[0, 1:, -1] ^= 1 << np.arange(bit_depth)
    file = encode_png(samples, bit_depth, [(b"tRNS", key.astype(">u2").tobytes())])
    [expected] = wf.decode([encode_png(samples, bit_depth)], device="cpu")
    expected[:, 0, 0] = torch.tensor(BACKGROUND)
    reference.assert_equal(wf.decode([file], device="cpu", background=BACKGROUND)[0], expected)


def test_corpus_is_composited(corpus):
    for path in corpus:
        if path.suffix in (".png", ".gif", ".webp"):
            with Image.open(path) as image:
                # Pillow's own conversion is inexact for colour keys, except at 8 bits.
                if image.has_transparency_data and image.mode in ("P", "LA", "RGBA"):
                    reference.assert_equal(
                        wf.decode([path], device="cpu", exif=False)[0], composite(image), path
                    )


def test_tga_without_alpha_bits_is_opaque():
    file = bytearray(encode(Image.new("RGBA", (2, 2), (1, 2, 3, 0)), "TGA"))
    file[17] &= 0xF0
    assert wf.decode([file], device="cpu")[0][:, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "strided"])
def test_arrays_with_declared_alpha_are_composited(device, layout, mode):
    values, alphas = np.indices((256, 256), np.uint8)
    pixels = np.dstack([values, values[::-1], values ^ 85, alphas])
    array = {
        "NHWC": pixels[None],
        "NCHW": pixels.transpose(2, 0, 1)[None].copy(),
        "strided": pixels[None, ::-1].copy()[:, ::-1],
    }[layout]
    arrays, original = datasets.Arrays(array, alpha=True), array.copy()
    options = {"device": device, "dtype": torch.uint8, "mode": mode, "background": BACKGROUND}
    [(images, _)] = wf.Loader(ConcatDataset([arrays, [arrays[0]]]), batch_size=2, **options)
    reference.assert_equal(images, composite(pixels, BACKGROUND, mode).expand(2, -1, -1, -1))
    assert (array == original).all()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["NHWC", "NCHW"])
def test_undeclared_fourth_channel_is_alpha_only_if_binary(device, monkeypatch, axes):
    monkeypatch.setattr(helpers, "FILES_WITHOUT", 0)
    pixels = np.random.default_rng(0).integers(256, size=(5, 9, 11, 4), dtype=np.uint8)
    pixels[0, ..., 3] = np.where(pixels[0, ..., 3] > 99, 255, 0)
    pixels[2:, ..., 3] = np.array([255, 0, 255])[:, None, None]
    pixels[4, -1, -1, 3] = 254
    dataset = datasets.Arrays(pixels.transpose(axes).copy(), range(5))
    options = {"batch_size": 5, "device": device, "dtype": torch.uint8}
    loader = wf.Loader(dataset, on_error="skip", **options)
    images, labels = next(iter(loader))
    reference.assert_equal(images, torch.stack([composite(pixels[label]) for label in labels]))
    assert {index for index, _, _ in loader.skipped} == {1, 3, 4}
    assert all("background=None" in cause and "alpha=True" in cause for _, _, cause in loader.skipped)
    [(images, _)] = wf.Loader(dataset, background=None, **options)
    reference.assert_equal(images, torch.from_numpy(pixels[..., :3]).permute(0, 3, 1, 2))


def test_float_arrays_of_four_bytes_per_pixel_are_not_composited(device):
    values = np.random.default_rng(0).random((2, 5, 7), np.float32)
    [(images, _)] = wf.Loader(datasets.Arrays(values), batch_size=2, device=device)
    reference.assert_equal(images[:, 0], torch.from_numpy(values))


def test_invalid_arguments_are_refused():
    with pytest.raises(ValueError, match="background must be"):
        wf.decode([], device="cpu", background="no such colour")
    with pytest.raises(ValueError, match="alpha=True requires uint8 images of 4 channels"):
        datasets.Arrays(np.zeros((1, 5, 5, 3), np.uint8), alpha=True)
