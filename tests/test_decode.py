"""`wf.decode` on every kind of file and argument."""

import numpy as np
import pytest
import reference
import torch
from images import APP14, SOF, assemble, encode, exif, find, jpeg, take_apart, textured
from PIL import Image

import warpfeed as wf
from warpfeed import bundle, ops


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_other_formats_share_a_batch_with_jpeg(device, fallbacks, mode):
    image = textured(37, 45)
    others = [
        encode(image, progressive=True, exif=exif(6)),
        encode(image, keep_rgb=True),
        encode(image.convert("CMYK")),
        encode(image, "WEBP", exif=exif(8)),
        *(encode(image.convert(kind), "PNG") for kind in ["1", "L", "P", "LA", "RGBA"]),
        *(encode(image, format) for format in ["BMP", "GIF", "TIFF", "PPM"]),
    ]
    files = [file for other in others for file in (other, jpeg(image))]
    for decoded, file in zip(wf.decode(files, device=device, mode=mode), files, strict=True):
        assert decoded.is_contiguous()
        reference.assert_equal(decoded, reference.decode(file, mode))
    assert len(fallbacks) == len(others)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_images_scale_by_their_full_range(device, format):
    ramp = Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None])
    [image] = wf.decode([encode(ramp, format)], device=device)
    reference.assert_equal(image, torch.arange(256, dtype=torch.uint8).expand(3, 1, 256))


@pytest.mark.parametrize("transform", [0, 2, None], ids=["CMYK", "YCCK", "no Adobe marker"])
def test_four_channel_jpeg(device, transform):
    segments, scan = take_apart(encode(textured(21, 30).convert("CMYK")))
    find(segments, APP14)[-1] = transform or 0
    file = assemble([segment for segment in segments if transform is not None or segment[0] != APP14], scan)
    reference.assert_equal(wf.decode([file], device=device)[0], reference.decode(file))


@pytest.mark.parametrize("sampling", [(0x41, 0x11, 0x11), (0x22, 0x12, 0x12), (0x14, 0x11, 0x11)])
def test_rare_samplings(device, sampling):
    """Pillow writes none of them, so another file's blocks are given a new order."""
    segments, scan = take_apart(jpeg(textured(99, 99)))
    frame = find(segments, SOF)
    frame[1:5], frame[7::3] = b"\0\x21\0\x2b", sampling
    file = assemble(segments, scan)
    reference.assert_equal(wf.decode([file], device=device)[0], reference.decode(file))


def test_a_1_bit_checkerboard_and_a_grey_jpeg_get_three_equal_channels(device):
    board = np.indices((7, 13)).sum(axis=0) % 2 == 1
    files = [encode(Image.fromarray(board), "PNG"), jpeg(textured(7, 13), "grey"), jpeg(textured(7, 13))]
    [(images, _)] = wf.Loader([(file, 0) for file in files], batch_size=3, device=device, dtype=torch.uint8)
    reference.assert_equal(images[0], torch.from_numpy(board).byte().expand(3, -1, -1) * 255)
    reference.assert_equal(images[1], reference.decode(files[1], "L").expand(3, -1, -1))


def test_paths_and_bytes_mix_and_the_format_comes_from_the_bytes(device, tmp_path):
    photo, drawing = jpeg(textured(20, 30)), encode(textured(30, 20), "PNG")
    (tmp_path / "photo.png").write_bytes(photo)
    (tmp_path / "dessin é.JPEG").write_bytes(drawing)
    items = [tmp_path / "photo.png", bytearray(drawing), str(tmp_path / "dessin é.JPEG"), memoryview(photo)]
    for image, file in zip(
        wf.decode(iter(items), device=device), [photo, drawing, drawing, photo], strict=True
    ):
        reference.assert_equal(image, reference.decode(file))


def test_long_lists_keep_their_order(device):
    files = [jpeg(Image.new("L", (1 + number % 7, 1 + number // 7)), "grey") for number in range(300)]
    sizes = [image.shape[1:] for image in wf.decode(files, device=device)]
    assert sizes == [(1 + number // 7, 1 + number % 7) for number in range(300)]


def test_files_too_long_for_the_kernels_go_to_pillow(device, fallbacks, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_FILE_BYTES", 2000)
    files = [jpeg(textured(99, 99)), jpeg(textured(8, 8))]
    for image, file in zip(wf.decode(files, device=device), files, strict=True):
        reference.assert_equal(image, reference.decode(file))
    assert len(fallbacks) == 1


def test_arguments(device, tmp_path):
    assert wf.decode([], device=device) == []
    with pytest.raises(TypeError, match="takes a list"):
        wf.decode("one.jpg", device=device)
    with pytest.raises(TypeError, match="Image 0 is a int"):
        wf.decode([7], device=device)
    with pytest.raises(wf.ImageError, match="Is a directory"):
        wf.decode([tmp_path], device=device)
    with pytest.raises(ValueError, match="mode must be"):
        wf.decode([], device=device, mode="RGBA")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corpus(device, corpus):
    """Files from many encoders: each decodes as Pillow does, whole and through the validation recipe."""
    expected = {}
    for path in corpus:
        try:
            expected[path] = reference.decode(path)
        except OSError:
            with pytest.raises(wf.ImageError):
                wf.decode([path], device=device)
    recipe = [ops.Resize(256), ops.CenterCrop(224)]
    options = {"device": device, "background": None}
    loader = wf.Loader([(path, 0) for path in expected], recipe, batch_size=64, dtype=torch.uint8, **options)
    crops = torch.cat([images for images, _ in loader])
    for path, image, crop in zip(expected, wf.decode(expected, **options), crops, strict=True):
        reference.assert_equal(image, expected[path], path)
        reference.assert_equal(crop, reference.transform(expected[path], recipe), path)
