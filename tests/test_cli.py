"""The command line."""

import json
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from images import textured
from PIL import Image

from warpfeed.cli import main


def test_demo_on_its_own_samples(tmp_path, capsys):
    main(["demo", "--seconds", "0", "--out", str(tmp_path / "batch.png")])
    assert re.search(r"[1-9][\d,]* images per second", capsys.readouterr().out)
    picture = np.asarray(Image.open(tmp_path / "batch.png"))
    assert picture.shape == (16 * 112, 16 * 112, 3)
    assert picture.std() > 30


def test_demo_draws_the_users_images(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (50, 40), (200, 100, 50)).save(tmp_path / "in/only.png")
    main(["demo", str(tmp_path / "in"), "--seconds", "0", "--out", str(tmp_path / "batch.png")])
    assert Image.open(tmp_path / "batch.png").getcolors() == [(112 * 112, (200, 100, 50))]


def test_errors_come_without_a_traceback(tmp_path):
    with pytest.raises(SystemExit, match="holds no images"):
        main(["demo", str(tmp_path)])
    textured(9, 9).save(tmp_path / "sound.jpg")
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(SystemExit, match=r"empty\.jpg: the file is empty"):
        main(["demo", str(tmp_path)])


RED, BLUE = (200, 0, 0), (0, 0, 200)


@pytest.fixture
def preview(tmp_path, monkeypatch):
    """Draws a 56-pixel image with a red left half, and returns the middles of its row's tiles."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    for folder in "images", "masks":
        Path(folder).mkdir()
    left = np.indices((56, 56))[1] < 28
    Image.fromarray(np.uint8(np.where(left[..., None], RED, BLUE))).save("images/a.png")
    Image.fromarray(np.uint8(left)).save("masks/a.png")
    objects = [{"image_id": 1, "category_id": 1, "bbox": [4, 20, 20, 20]}]
    Path("a.json").write_text(
        json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": objects})
    )

    def preview(recipe, *arguments):
        Path("mine.py").write_text(
            f"from warpfeed.ops import *\nFLIP = RandomHorizontalFlip(1)\nops = {recipe}"
        )
        main(["preview", *(arguments or ["images"]), "--ops", "mine.py:ops"])
        sheet = np.asarray(Image.open("warpfeed-preview.png"))
        return [tile[4:228, 4:228] for tile in np.split(sheet, sheet.shape[1] // 232, axis=1)]

    return preview


def test_preview_shows_the_sample_then_results_without_their_normalization(preview):
    stored, *results = preview("[FLIP, Normalize(IMAGENET_MEAN, IMAGENET_STD)]")
    assert (tuple(stored[0, 0]), tuple(stored[0, -1]), len(results)) == (RED, BLUE, 6)
    assert all((result == stored[:, ::-1]).all() for result in results)


def test_preview_shows_each_view(preview):
    stored, *results = preview("[Views([[], [FLIP]])]")
    assert [(result == stored).all() for result in results] == [True, False] * 3


@pytest.mark.parametrize("targets", [("--masks", "masks"), ("--annotations", "a.json")], ids=str)
def test_preview_draws_targets_where_their_image_has_gone(preview, targets):
    plain, drawn = preview("[FLIP]"), preview("[FLIP]", "images", *targets)
    for tile, columns in (0, range(112)), (1, range(112, 224)):
        marked = np.flatnonzero((plain[tile] != drawn[tile]).any(axis=(0, 2)))
        assert len(marked) >= 80
        assert set(marked) <= set(columns)


@pytest.mark.parametrize("source", ["list.csv", "pixels.npy", "shard.tar", "data.py:pairs"])
def test_preview_opens_other_sources(preview, source):
    Path("list.csv").write_text("path,label\nimages/a.png,owl\n")
    np.save("pixels.npy", np.asarray(Image.open("images/a.png"))[None])
    with tarfile.open("shard.tar", "w") as tar:
        tar.add("images/a.png")
    Path("data.py").write_text("pairs = [('images/a.png', 'a caption')]")
    np.testing.assert_array_equal(preview("[FLIP]", source), preview("[FLIP]"))


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ("[RandomCrop(99)]", ["images"], r"does not fit .*a\.png"),
        ("[abs]", ["images"], "use ops.Lambda"),
        ("[]\ndel ops", ["images"], "mine.py defines no 'ops'"),
        ("[]", ["nowhere"], "nowhere is not a folder"),
        ("[]", ["images", "--rows", "0"], "1 to 256 rows"),
    ],
)
def test_preview_errors(preview, recipe, arguments, message):
    with pytest.raises(SystemExit, match=message):
        preview(recipe, *arguments)
