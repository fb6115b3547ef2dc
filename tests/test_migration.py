"""Jobs that warpfeed 0.1 began."""

import io
import json
import os
from pathlib import Path

import pytest
import torch
from images import encode
from PIL import Image
from samples import snapshot

import warpfeed as wf
from warpfeed import datasets, ops


def invert_images(images):
    return 255 - images


RECIPE = [ops.CenterCrop(4), ops.Lambda(invert_images)]

# What that release wrote for this job.
OLD_MANIFEST = {
    "version": 1,
    "settings": {
        "format": "png",
        "ops": ["CenterCrop(size=[4, 4])", "Lambda(lambd=invert_images:<d938ec830050262e>)"],
        "mode": "RGB",
        "exif": True,
        "seed": 0,
        "first_results": [
            "<653762e6459637b3>",
            "<a4731d3c7ef7650a>",
            "<1bc6dec602bcbc58>",
            "<558de078d26e9459>",
            "<4bc418f60eb0a078>",
            "<50e29dbe1d093bbe>",
        ],
        "shard_size": 2,
    },
    "source": {
        "samples": 6,
        "fingerprint": "a99c8ec8d14e7063fea0af3e0deb4cc320234b83976190a860757adc84503eea",
    },
    "classes": ["owl"],
}


def write_source(has_transparency):
    for index in range(6):
        mode = "RGBA" if has_transparency and index == 2 else "RGB"
        path = Path(f"in/owl/{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(Image.new(mode, (4, 4), (index, 0, 0, 0)), "PNG").ljust(500, b"\0"))
        os.utime(path, (1000, 1000))


def run_job(output_directory="out", **options):
    options = {"format": "png", "dtype": torch.uint8, "shard_size": 2, "device": "cpu"} | options
    return wf.preprocess(datasets.ImageFolder("in"), RECIPE, output_directory, **options)


def write_old_output(has_transparency, is_finished):
    write_source(has_transparency)
    run_job(background=None)
    shards = json.loads(Path("out/warpfeed.json").read_text())["shards"] if is_finished else None
    Path("out/warpfeed.json").write_text(json.dumps(OLD_MANIFEST | {"shards": shards}))
    if not is_finished:
        Path("out/images-000002.tar").unlink()
        Path("out/.warpfeed-unfinished").mkdir()
        Path("out/.warpfeed-unfinished/0123abcd").touch()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("has_transparency", "background", "expected_count"),
    [(False, "white", 1), (True, "white", 2), (True, None, 1)],
)
def test_unfinished_job_resumes_and_rewrites_shards_with_hidden_pixels(
    has_transparency, background, expected_count
):
    write_old_output(has_transparency, is_finished=False)
    with pytest.raises(FileExistsError, match="seed was 0"):
        run_job(seed=1)
    with pytest.warns(UserWarning, match="recorded only its Lambda's source text"):
        assert run_job(background=background).written == expected_count
    run_job("unbroken", background=background)
    assert snapshot(Path("out")) == snapshot(Path("unbroken"))


def test_unfinished_job_on_pil_images_resumes():
    source = [(Image.new("RGBA", (4, 4), (index, 0, 0, 255 * index)), index) for index in range(2)]
    settings = {"format": "png", "ops": [], "mode": "RGB", "exif": True, "seed": 0, "shard_size": 1}
    old_source = {
        "samples": 2,
        "fingerprint": "6ee1ae30ba755e432e8e80d1ec38e46191e906a29c45228b4e9f995e944724d1",
    }
    wf.preprocess(source, [], "out", format="png", shard_size=1, background=None)
    manifest = {"version": 1, "settings": settings, "source": old_source, "classes": [], "shards": None}
    Path("out/warpfeed.json").write_text(json.dumps(manifest))
    wf.preprocess(source, [], "out", format="png", shard_size=1)
    assert [Image.open(io.BytesIO(file)).getpixel((0, 0)) for file, _ in datasets.Shards("out")] == [
        (255, 255, 255),
        (1, 0, 0),
    ]


@pytest.mark.filterwarnings("ignore:An earlier release")
@pytest.mark.parametrize("has_transparency", [False, True])
def test_finished_output_opens_and_is_never_changed(has_transparency):
    write_old_output(has_transparency, is_finished=True)
    expected = snapshot(Path("out"))
    assert run_job(background=None if has_transparency else "white").written == 0
    if has_transparency:
        with pytest.raises(FileExistsError, match="background was None"):
            run_job()
    assert (snapshot(Path("out")), len(datasets.Shards("out"))) == (expected, 6)


def test_finished_output_of_opaque_rgba_images_is_accepted():
    source = [(encode(Image.new("RGBA", (4, 4), "red"), "PNG"), 0)]
    wf.preprocess(source, [], "out", format="png", device="cpu")
    manifest = json.loads(Path("out/warpfeed.json").read_text())
    del manifest["settings"]["background"]
    Path("out/warpfeed.json").write_text(json.dumps(manifest))
    assert wf.preprocess(source, [], "out", format="png", device="cpu").written == 0
