"""The kernels give Pillow's bytes for sound JPEG files, and do the work themselves."""

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import (
    APP0,
    APP1,
    APP14,
    DHT,
    DQT,
    SAMPLINGS,
    SOF,
    SOS,
    assemble,
    encode,
    exif,
    find,
    jpeg,
    take_apart,
    textured,
)
from PIL import Image, ImageDraw

import warpfeed as wf
from warpfeed import ops
from warpfeed.ops.jpeg.kernels import PIECE_BYTES, TILE_BYTES


def assert_like_pillow(files, device, **options):
    for number, (image, file) in enumerate(
        zip(wf.decode(files, device=device, **options), files, strict=True)
    ):
        reference.assert_equal(image, reference.decode(file, **options), f"file {number}")


@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    sampling=st.sampled_from(SAMPLINGS),
    quality=st.integers(20, 100),
    optimize=st.booleans(),
    restart=st.sampled_from([0, 0, 1, 2, 7, 1000]),
    mode=st.sampled_from(["RGB", "L"]),
)
def test_any_baseline_file(kernels, fallbacks, size, sampling, quality, optimize, restart, mode):
    file = jpeg(textured(*size), sampling, quality=quality, optimize=optimize, restart_marker_blocks=restart)
    assert_like_pillow([file], kernels, mode=mode)
    assert not fallbacks


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_tiny_sizes(kernels, fallbacks, sampling):
    sizes = [(height, width) for height in (1, 2, 3, 8, 17) for width in (1, 2, 3, 4, 5, 6, 9, 16, 17)]
    assert_like_pillow([jpeg(textured(*size), sampling, quality=95) for size in sizes], kernels)
    assert not fallbacks


@pytest.mark.parametrize("restart", [{}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 3}], ids=str)
def test_files_of_many_tiles(kernels, fallbacks, restart):
    files = [jpeg(textured(600, 700), sampling, quality=92, **restart) for sampling in SAMPLINGS]
    assert min(map(len, files)) > 3 * TILE_BYTES
    assert_like_pillow(files, kernels)
    assert not fallbacks


def test_markers_on_either_side_of_a_piece_boundary(kernels, fallbacks):
    """Comments of growing length slide stuffed bytes, restarts and the end over the 16-byte grid."""
    segments, scan = take_apart(jpeg(textured(96, 96), "4:4:4", quality=100, restart_marker_blocks=1))
    assert len(scan) > PIECE_BYTES
    scan = scan[:-2] + bytes(-len(scan) % PIECE_BYTES - 8) + scan[-2:]
    assert_like_pillow([assemble([[0xFE, bytes(n)], *segments], scan) for n in range(16)], kernels)
    assert not fallbacks


@pytest.mark.parametrize("optimize", [False, True])
def test_flat_images_that_never_fall_into_step(kernels, fallbacks, optimize):
    product = Image.new("RGB", (900, 700), "white")
    product.paste(textured(200, 200), (350, 250))
    gradient = Image.linear_gradient("L").resize((640, 480)).convert("RGB")
    images = [Image.new("RGB", (1280, 720)), product, gradient]
    assert_like_pillow(
        [jpeg(image, kind, optimize=optimize) for image in images for kind in SAMPLINGS[:4:3]], kernels
    )
    assert not fallbacks


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("sampling", ["grey", "4:4:4", "4:2:0"])
def test_the_search_leaps_over_flat_areas(kernels, fallbacks, sampling, optimize):
    """Slice by slice, this page would take more rounds than the search may."""
    page = Image.new("RGB", (6000, {"grey": 4400, "4:4:4": 2000, "4:2:0": 3000}[sampling]), "white")
    page.paste(textured(40, 50), (90, 70))
    file = jpeg(page, sampling, optimize=optimize)
    [(images, _)] = wf.Loader([(file, 0)], [ops.CenterCrop(32)], device=kernels, dtype=torch.uint8)
    assert images.min() == 255
    assert not fallbacks


def test_a_file_that_is_cut_short_is_known_before_its_flight(kernels, chained):
    with pytest.raises(wf.ImageError, match="truncated"):
        wf.decode([jpeg(textured(90, 90))[:-500]], device=kernels)
    assert not chained


def test_a_search_that_takes_too_long_ends_in_pillow(kernels, fallbacks):
    """With equal tables in different slots, the bits never tell which block comes next."""
    segments, scan = take_apart(encode(textured(560, 560), keep_rgb=True, quality=100))
    segments = [segment for segment in segments if segment[0] != APP14]
    copies = [[DHT, bytes([table[0] + 1]) + table[1:]] for marker, table in segments if marker == DHT]
    frame, header = find(segments, SOF), find(segments, SOS)
    frame[6:15:3] = header[1:7:2] = b"123"
    header[4] = header[6] = 0x11
    assert_like_pillow([assemble(copies + segments, scan)], kernels)
    assert fallbacks


@pytest.mark.parametrize("quality", [1, 10, 50, 100])
def test_saturated_noise_and_thin_coloured_text(kernels, quality):
    noise = Image.fromarray(np.random.default_rng(0).integers(2, size=(64, 64, 3), dtype=np.uint8) * 255)
    text = Image.new("RGB", (131, 33), "blue")
    ImageDraw.Draw(text).text((2, 10), "thin red text on blue", "red")
    assert_like_pillow(
        [jpeg(image, kind, quality=quality) for image in (noise, text) for kind in SAMPLINGS], kernels
    )


@pytest.mark.parametrize("size", [(1, 65500), (65500, 1)])
def test_longest_sides(kernels, fallbacks, size):
    assert_like_pillow([jpeg(textured(*size))], kernels)
    assert not fallbacks


@pytest.mark.parametrize("use_exif", [True, False])
@pytest.mark.parametrize("endian", "<>")
def test_orientations(device, fallbacks, endian, use_exif):
    files = [jpeg(textured(21, 38), exif=exif(orientation, endian)) for orientation in range(10)]
    assert_like_pillow(files, device, exif=use_exif)
    assert not fallbacks


def test_orientation_from_xmp_when_exif_has_none(device, fallbacks):
    attribute, element = b'<x tiff:Orientation="6"/>', b"<tiff:Orientation>8</tiff:Orientation>"
    image = textured(21, 38)
    files = [jpeg(image, xmp=attribute), jpeg(image, xmp=element), jpeg(image, xmp=element, exif=exif(3))]
    for decoded, orientation in zip(wf.decode(files, device=device), (6, 8, 3), strict=True):
        reference.assert_equal(decoded, reference.decode(jpeg(image, exif=exif(orientation))))
    assert not fallbacks


def test_damaged_exif_does_not_cost_the_image(device):
    segments, scan = take_apart(jpeg(textured(21, 38), dpi=(72, 72)))
    [image] = wf.decode([assemble([[APP1, b"Exif\0\0not a TIFF header"], *segments], scan)], device=device)
    reference.assert_equal(image, reference.decode(assemble(segments, scan)))


def test_unusual_headers_that_the_kernels_take(kernels, fallbacks):
    plain = jpeg(textured(40, 56))
    segments, scan = take_apart(plain)
    for marker, contents in segments:
        if marker in (DHT, DQT):
            contents[0] += 2
    frame, header = find(segments, SOF), find(segments, SOS)
    frame[8:15:3], header[2:7:2] = b"\2\3\3", b"\x22\x33\x33"
    files = [
        assemble(segments, scan),  # slots 2 and 3
        assemble([[DQT, b"\2" + b"\7" * 64], *segments], scan),  # a table that is defined again
        jpeg(textured(40, 56), qtables=[list(range(250, 314))] * 2),  # 16-bit tables, in an extended frame
        plain.replace(b"\xff\xc0", b"\xff\xff\xff\xc0", 1),  # fill before a marker
        plain[:-2] + bytes(40) + plain[-2:],  # spare bytes before the end
        plain + jpeg(textured(200, 300), restart_marker_blocks=2),  # a second image after it
    ]
    assert_like_pillow(files, kernels)
    assert not fallbacks


@pytest.mark.parametrize("jfif", [False, True])
@pytest.mark.parametrize("transform", [None, 0, 1])
@pytest.mark.parametrize("ids", [b"\1\2\3", b"RGB"])
def test_colour_space_follows_libjpeg(device, jfif, transform, ids):
    segments, scan = take_apart(jpeg(textured(16, 16), "4:4:4"))
    find(segments, SOF)[6:15:3] = find(segments, SOS)[1:7:2] = ids
    segments = [segment for segment in segments if jfif or segment[0] != APP0]
    if transform is not None:
        segments.insert(0, [APP14, b"Adobe\0d\0\0\0\0" + bytes([transform])])
    assert_like_pillow([assemble(segments, scan)], device)
