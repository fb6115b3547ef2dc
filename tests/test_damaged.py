"""Whatever the bytes, the result is Pillow's: its pixels, or an error that names the file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from hypothesis import example, given
from hypothesis import strategies as st
from images import DHT, DQT, SAMPLINGS, SOF, assemble, exif, find, jpeg, take_apart, textured
from mutation import damage
from PIL import Image

import warpfeed as wf
from warpfeed.ops.jpeg.kernels import TILE_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")

SOUND = [
    jpeg(textured(50, 70), sampling, quality=90, restart_marker_blocks=restart, optimize=restart == 3)
    for sampling in SAMPLINGS
    for restart in (0, 1, 3)
]


def assert_pillows_verdict(files, device):
    """Each file that Pillow decodes has sound neighbours, which a stray write would spoil."""
    accepted, expected = [SOUND[0]], [reference.decode(SOUND[0])]
    for file in files:
        try:
            expected += [reference.decode(file), expected[0]]
            accepted += [file, SOUND[0]]
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            with pytest.raises(wf.ImageError, match="item 1"):
                wf.decode([SOUND[0], file], device=device)
    for number, image in enumerate(wf.decode(accepted, device=device)):
        reference.assert_equal(image, expected[number], f"file {number}")


@given(file=st.sampled_from(SOUND), seed=st.integers(0, 2**32))
def test_damaged_scan(device, file, seed):
    random, start = np.random.default_rng(seed), len(file) - len(take_apart(file)[1])
    assert_pillows_verdict([damage(file, random, start) for _ in range(4)], device)


@given(file=st.sampled_from(SOUND), seed=st.integers(0, 2**32))
def test_damaged_header(device, file, seed):
    random, (segments, scan) = np.random.default_rng(seed), take_apart(file)
    header = assemble(segments, b"")
    files = [damage(header, random, file.index(b"\xff\xdb")) + scan for _ in range(4)]
    assert_pillows_verdict([file for file in files if claimed_pixels(file) < 500_000], device)


def claimed_pixels(file):
    size = file.partition(b"\xff\xc0")[2][3:7]
    return int.from_bytes(size[:2]) * int.from_bytes(size[2:])


@pytest.mark.parametrize("restart", [0, 5])
def test_damage_in_a_file_of_many_tiles(kernels, restart):
    file = jpeg(textured(300, 400), "4:4:4", quality=92, restart_marker_blocks=restart)
    assert len(file) > 3 * TILE_BYTES
    random = np.random.default_rng(restart)
    assert_pillows_verdict([damage(file, random, 1000) for _ in range(16)], kernels)


@example(seed=61, endian="<")  # an orientation without a value
@given(seed=st.integers(0, 2**32), endian=st.sampled_from("<>"))
def test_damaged_exif_gives_one_orientation_on_every_path(kernels, seed, endian):
    tags = b"Exif\0\0" + damage(exif(6, endian)[6:], np.random.default_rng(seed), 0)
    files = [jpeg(textured(9, 14), exif=tags, progressive=progressive) for progressive in (False, True)]
    by_kernels, by_pillow = wf.decode(files, device=kernels)
    reference.assert_equal(by_kernels, by_pillow.cpu())


def test_scans_of_random_bytes(kernels):
    random = np.random.default_rng(0)
    scans = [
        random.bytes(3000).replace(b"\xff", b"\xff\0"),
        bytes(3000),
        b"\xff\0" * 1500,
        b"\xff" * 3000,
        b"",
    ]
    headers = [assemble(take_apart(file)[0], b"") for file in SOUND[::2]]
    assert_pillows_verdict([header + scan + b"\xff\xd9" for header in headers for scan in scans], kernels)


def test_restart_markers_out_of_order_missing_or_spare(kernels, fallbacks):
    file = SOUND[4]
    files = [
        file.replace(b"\xff\xd2", b"\xff\xd5", 1),
        file.replace(b"\xff\xd2", b"", 1),
        file.replace(b"\xff\xd2", b"\xff\0\xff\0", 1),  # the bits that the kernels write for a marker
        file.replace(b"\xff\xd2", b"\0\xff\xd2", 1),
        file[:-2] + b"\xff\xd6\xff\xd9",
    ]
    assert_pillows_verdict(files, kernels)
    assert len(fallbacks) == len(files)


def test_coefficients_beyond_16_bit_arithmetic(kernels, fallbacks):
    segments, scan = take_apart(jpeg(textured(32, 32), quality=100))
    find(segments, DQT)[1:] = b"\xff" * 64
    assert_pillows_verdict([assemble(segments, scan)], kernels)
    assert fallbacks


@pytest.mark.parametrize("fault", ["overfull code", "large DC symbol", "second frame", "no quantisation"])
def test_headers_that_libjpeg_refuses(device, fault):
    segments, scan = take_apart(SOUND[3])
    match fault:
        case "overfull code":
            find(segments, DHT)[1:4] = b"\2\0\4"
        case "large DC symbol":
            find(segments, DHT)[-1] = 16
        case "second frame":
            segments.insert(-1, [SOF, find(segments, SOF)])
        case "no quantisation":
            find(segments, SOF)[8] = 3
    with pytest.raises(wf.ImageError, match="item 0"):
        wf.decode([assemble(segments, scan)], device=device)


def test_a_small_file_that_claims_a_huge_image(device):
    segments, scan = take_apart(SOUND[3])
    find(segments, SOF)[1:5] = (60000).to_bytes(2) * 2
    with pytest.raises(wf.ImageError, match="exceeds limit"):
        wf.decode([assemble(segments, scan)], device=device)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n%%EOF\n", "not an image"),
        (SOUND[3][:100], "Truncated|damaged"),
        (SOUND[3][:2000], "truncated"),
        (None, "No such file"),
    ],
    ids=["empty", "text", "postscript", "cut in header", "cut in scan", "missing"],
)
def test_errors_name_the_file_and_the_cause(device, tmp_path, contents, cause):
    path = tmp_path / "owl.jpg"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(wf.ImageError, match=f"owl.jpg: .*({cause})") as raised:
        wf.decode([SOUND[0], path], device=device)
    assert raised.value.name == str(path)


def test_fuzz_under_address_sanitizer(pytestconfig):
    cache = pytestconfig.cache.mkdir("emulator")
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "--cases", "500", "--cache", cache]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1].startswith("500 cases")
    assert all(outcome in process.stdout for outcome in ("kernels", "pillow", "refused"))
