"""Helper processes give the main process's result, and belong to one process."""

import os
import warnings
from contextlib import closing

import numpy as np
import psutil
import pytest
import reference
import torch
from images import encode, exif, textured
from PIL import BmpImagePlugin, Image, ImageFile, PngImagePlugin

import warpfeed as wf
from warpfeed import helpers
from warpfeed.chunk import Chunk
from warpfeed.datasets.source import SPAN
from warpfeed.ops import pillow
from warpfeed.ops.pillow.state import capture_state

IMAGE = textured(9, 14)
PNG, BMP = encode(IMAGE, "PNG"), encode(IMAGE, "BMP")


@pytest.fixture(autouse=True)
def start_helpers_immediately(monkeypatch):
    monkeypatch.setattr(helpers, "FILES_WITHOUT", 0)
    Image.init()


def decode_with_helpers(pool, file):
    spans = np.zeros(1, SPAN)
    spans["length"] = len(file)
    chunk = Chunk(np.arange(1), np.frombuffer(file, np.uint8), np.arange(1), spans)
    options = pillow.DecodeOptions("L", exif=True)
    [outcome], pixels = pool.decode(chunk, options, capture_state(), 1, lambda size: np.empty(size, np.uint8))
    return outcome, pixels.tobytes()


def test_helpers_copy_settings(kernels, fallbacks, monkeypatch):
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 100 << 20)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr(BmpImagePlugin, "USE_RAW_ALPHA", True, raising=False)
    files = [encode(IMAGE, "PNG", icc_profile=bytes(2 << 20)), encode(Image.new("RGBA", (2, 2)), "BMP")]
    images = wf.decode(files, device=kernels)
    assert not fallbacks
    for image, expected in zip(images, wf.decode(files, device="cpu"), strict=True):
        reference.assert_equal(image, expected)


def test_patched_pillow_decodes_in_the_main_process(kernels, monkeypatch):
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "getexif", lambda image: {0x0112: 3})
    with pytest.warns(UserWarning, match="PngImageFile.getexif has been replaced"):
        [image] = wf.decode([PNG], device=kernels)
    reference.assert_equal(image, reference.F.pil_to_tensor(IMAGE).flip(1, 2))


def test_patches_that_decoding_never_calls_keep_the_helpers(kernels, fallbacks, monkeypatch):
    monkeypatch.setattr(Image, "open", lambda *_, **__: Image.new("RGB", (1, 1)))
    monkeypatch.setattr(Image.Image, "pixel_count", property(lambda image: 0), raising=False)
    [image] = wf.decode([PNG], device=kernels)
    assert not fallbacks
    reference.assert_equal(image, reference.F.pil_to_tensor(IMAGE))
    reference.assert_equal(image, wf.decode([PNG], device="cpu")[0])


def test_replaced_plugin_decodes_in_the_main_process(kernels, fallbacks, monkeypatch):
    class GreyFile(ImageFile.ImageFile):
        format = "BMP"

        def _open(self):
            self._mode, self._size, self.tile = "L", (2, 1), [ImageFile._Tile("raw", (0, 0, 2, 1), 0, "L")]

    monkeypatch.setitem(Image.OPEN, "BMP", (GreyFile, Image.OPEN["BMP"][1]))
    bmp_image, _ = wf.decode([BMP, PNG], device=kernels, mode="L")
    assert bmp_image.flatten().tolist() == list(b"BM")
    assert len(fallbacks) == 1


def test_warning_filters_apply_on_every_path(kernels):
    file = encode(IMAGE, "PNG", exif=exif(3)[:-30])
    for action in "ignore", "error":
        with warnings.catch_warnings(action=action, category=UserWarning):
            reference.assert_equal(*(wf.decode([file], device=name)[0].cpu() for name in (kernels, "cpu")))


def test_numpy_pixel_limit_applies(kernels, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", np.int64(10))
    with pytest.raises(wf.ImageError, match="exceeds limit"), pytest.warns(match="MAX_IMAGE_PIXELS"):
        next(iter(wf.Loader([(PNG, 0)], device=kernels, dtype=torch.uint8)))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
def test_helpers_report_the_orientation(image_format):
    with closing(helpers.Helpers()) as pool:
        (shape, _, orientation), _ = decode_with_helpers(pool, encode(IMAGE, image_format, exif=exif(6)))
    assert (shape, orientation) == ([14, 9, 1], 6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_starts_its_own_helpers():
    with closing(helpers.Helpers()) as pool:
        other_children = set(psutil.Process().children())
        expected = decode_with_helpers(pool, PNG)
        [helper] = set(psutil.Process().children()) - other_children
        if not (child_pid := os.fork()):
            exit_code = 1
            try:
                is_correct = decode_with_helpers(pool, PNG) == expected and psutil.Process().children()
                pool.close()
                exit_code = int(not is_correct)
            finally:
                os._exit(exit_code)
        assert os.waitpid(child_pid, 0)[1] == 0
        assert decode_with_helpers(pool, PNG) == expected
        assert expected[1] == IMAGE.convert("L").tobytes()
        assert set(psutil.Process().children()) - other_children == {helper}
