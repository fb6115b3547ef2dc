"""`check` lists JPEG files whose scans are damaged although Pillow decodes them."""

import io
import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from images import DHT, SAMPLINGS, assemble, encode, jpeg, take_apart, textured
from PIL import Image

import warpfeed as wf
from warpfeed.offline import checking
from warpfeed.offline.jpeg_validation import find_scan_errors

EOI = b"\xff\xd9"
IMAGE = textured(56, 72)
BASELINE = jpeg(IMAGE)
RESTARTS = jpeg(IMAGE, restart_marker_blocks=2)
PROGRESSIVE = jpeg(IMAGE, progressive=True)
ENCODINGS = st.fixed_dictionaries(
    {
        "progressive": st.booleans(),
        "optimize": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 0, 1, 5]),
        "quality": st.sampled_from([5, 75, 100]),
    }
)


def find_error(data):
    return find_scan_errors(
        np.frombuffer(bytearray(data), np.uint8), np.array([0]), np.array([len(data)])
    ).get(0, "")


def decode_pixels(data):
    try:
        return Image.open(io.BytesIO(data)).tobytes()
    except OSError:
        return None


def find_markers(data, pattern):
    return [match.start() for match in re.finditer(b"\xff" + pattern, data)]


def replace_range(data, start, end, replacement=b""):
    return data[:start] + replacement + data[end:]


def make_damaged_files():
    restarts, scans = find_markers(RESTARTS, b"[\xd0-\xd7]"), find_markers(PROGRESSIVE, b"\xda")
    tables = find_markers(PROGRESSIVE, b"\xc4")
    return [
        BASELINE[:-900] + EOI,
        BASELINE[:-3] + EOI,
        BASELINE[:-500] + bytes(20_000) + EOI,
        replace_range(BASELINE, -99, -99, b"\xff\xd3"),
        replace_range(BASELINE, -500, -490, b"\xff\x00" * 5),
        replace_range(BASELINE, -300, -300, BASELINE[-900:-300]),
        RESTARTS[: restarts[4]] + EOI,
        replace_range(RESTARTS, restarts[2], restarts[3]),
        replace_range(RESTARTS, restarts[2], restarts[2] + 2),
        replace_range(RESTARTS, restarts[2] - 9, restarts[2]),
        replace_range(RESTARTS, restarts[2], restarts[2] + 2, b"\xff\xd6"),
        PROGRESSIVE[:-30] + EOI,
        PROGRESSIVE[: scans[-1]] + EOI,
        PROGRESSIVE[: scans[1]] + EOI,
        replace_range(PROGRESSIVE, tables[2], tables[3]),
        replace_range(PROGRESSIVE, tables[3] - 9, tables[3]),
    ]


def make_unusual_files():
    segments, scan = take_apart(BASELINE)
    thumbnail = jpeg(textured(16, 16))[:-20] + EOI
    return [
        PROGRESSIVE,
        RESTARTS,
        RESTARTS[:-2] + b"\xff\xd1" + EOI,
        BASELINE + b"trailer\xff\xda",
        BASELINE[:-2] + b"\xff" * 9 + EOI,
        BASELINE[:-2] + bytes(40) + EOI,
        BASELINE[:-2] + b"\xff\x00" + EOI,
        BASELINE[:-2] + b"\xff\xfe\x00\x04hi" + EOI,
        assemble([segment for segment in segments if segment[0] != DHT], scan),
        assemble([[0xE5, thumbnail], *segments], scan),
        encode(IMAGE.convert("CMYK"), progressive=True),
        encode(IMAGE, keep_rgb=True),
        encode(IMAGE, "MPO", save_all=True, append_images=[IMAGE]),
        jpeg(Image.new("RGB", (600, 600)), optimize=True),
        jpeg(Image.new("RGB", (600, 600)), progressive=True),
    ]


def test_check_lists_damaged_scans_as_bad_and_unusual_files_as_valid(device):
    damaged, unusual = make_damaged_files(), make_unusual_files()
    assert all(map(decode_pixels, damaged + unusual))
    findings = wf.check([(file, 0) for file in damaged + unusual], device=device)
    assert [index for index, _, cause in findings.bad if "damaged" in cause] == list(range(len(damaged)))
    assert (len(findings.bad), findings.slow[0][::2]) == (len(damaged), (len(damaged), "progressive JPEG"))


def test_kernels_and_host_agree_on_changed_bytes_and_intact_files_are_parsed_once(kernels, monkeypatch):
    random, files = np.random.default_rng(0), []
    for file in BASELINE, RESTARTS, jpeg(IMAGE, quality=100):
        offsets = random.integers(file.index(b"\xff\xda") + 14, len(file) - 2, 100).tolist()
        files += [replace_range(file, offset, offset + 1, random.bytes(1)) for offset in offsets]
    expected = wf.check([(file, 0) for file in files], device="cpu").bad
    assert len({cause for *_, cause in expected}) > 3
    assert wf.check([(file, 0) for file in files], device=kernels).bad == expected

    monkeypatch.setattr(
        checking,
        "find_scan_errors",
        lambda _, offsets, __: dict.fromkeys(range(len(offsets)), "parsed on the host"),
    )
    findings = wf.check([(file, 0) for file in (BASELINE, RESTARTS, PROGRESSIVE)], device=kernels)
    assert [index for index, *_ in findings.bad] == [2]


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(SAMPLINGS[:4]), ENCODINGS, st.floats(0, 1))
def test_valid_scans_pass_and_each_truncation_that_changes_pixels_fails(
    height, width, sampling, options, fraction
):
    file = jpeg(textured(height, width), sampling, **options)
    assert find_error(file) == ""
    scan_start = file.index(b"\xff\xda")
    truncated = file[: scan_start + int(fraction * (len(file) - 3 - scan_start))] + EOI
    assume(decode_pixels(truncated) not in (None, decode_pixels(file)))
    assert "damaged" in find_error(truncated)


@pytest.mark.parametrize(
    "file", [BASELINE, RESTARTS, PROGRESSIVE], ids=["baseline", "restarts", "progressive"]
)
def test_validator_survives_corrupt_headers(file):
    random = np.random.default_rng(0)
    offsets = random.integers(2, file.index(b"\xff\xda") + 14, 300).tolist()
    errors = {find_error(replace_range(file, offset, offset + 1, random.bytes(1))) for offset in offsets}
    assert "" in errors
    assert len(errors) > 2


def test_corpus_has_no_damaged_scans(corpus):
    files = {path.name: data for path in corpus if (data := path.read_bytes()).startswith(b"\xff\xd8")}
    assert [name for name, data in files.items() if decode_pixels(data) and find_error(data)] == []
