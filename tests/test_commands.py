"""`warpfeed preprocess`, `stats` and `check`."""

import io
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from images import jpeg, textured
from PIL import Image
from samples import members, picture, write_folder, write_parquet, write_tar

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives a command's output, and what it exits with. The folder `in` has ten images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    write_folder(tmp_path / "in", range(10))

    def run(line):
        status = None
        try:
            main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return capsys.readouterr().out, status

    return run


def test_resize_only_shrinks(run, device):
    Path("in/odd/large.jpg").write_bytes(jpeg(textured(90, 60)))
    text, status = run(f"preprocess in out --resize 30 --quality 80 --device {device}")
    assert (text.startswith("out holds 11 samples"), status) == (True, None)
    images = [Image.open(io.BytesIO(data)) for data, _ in datasets.Shards("out")]
    assert (images[0].size, images[-1].size, images[0].quantization[0][0]) == ((20, 14), (30, 45), 6)


def test_flags_come_before_the_users_ops(run):
    Path("mine.py").write_text("from warpfeed import ops\nrecipe = [ops.Pad(1), ops.Normalize([0.5], [0.5])]")
    text, _ = run(
        "preprocess in out --format npy --crop 4x6 --ops mine.py:recipe --dtype float16 --mode L --json"
    )
    assert json.loads(text) == {"samples": 10, "shards": 1, "written": 1, "bytes": 1088, "skipped": []}
    images = np.load("out/images-000000.npy")
    assert (images.shape, images.dtype, images[0, 0, 0, 0]) == ((10, 1, 6, 8), np.float16, -1)
    assert json.loads(run("stats out --json")[0])["mean"] == pytest.approx([images.mean(dtype=float)])


@pytest.mark.parametrize("source", ["list.csv", "tars", "tars/a.tar", "'tars/*.tar'", "tables", "first"])
def test_targets_go_along_from_each_source(run, source):
    Path("list.csv").write_text("path,label\nin/odd/003.jpg,3\nin/odd/005.jpg,5\n")
    write_tar(Path("tars/a.tar"), members([3, 5]))
    write_parquet(Path("tables/a.parquet"), map(picture, [3, 5]), [3, 5])
    run("preprocess list.csv first")
    assert run(f"preprocess {source} out")[1] is None
    assert list(datasets.Shards("out")) == [(picture(3), 3), (picture(5), 5)]


def test_targets_are_never_dropped_in_silence(run):
    write_tar(Path("a.tar"), [("0.jpg", picture(0)), ("0.txt", b"an owl")])
    assert "--target NAME" in run("preprocess a.tar out")[1]
    run("preprocess a.tar out --target txt")
    assert datasets.Shards("out")[0][1] == "an owl"
    assert run("check a.tar")[1] is None

    Path("bare.csv").write_text("path\nin/odd/003.jpg\n")
    assert "--no-labels" in run("preprocess bare.csv bare")[1]

    Path("in/stray.jpg").write_bytes(picture(0))
    assert re.search("stray.jpg.*--no-labels", run("preprocess in flat")[1])
    assert "holds 11 samples" in run("preprocess in flat --no-labels")[0]
    assert "Checked 11 images" in run("check in")[0]


def test_stats_can_be_pasted(run):
    first, *others = run("stats in --crop 12")[0].splitlines()
    found = wf.stats(datasets.ImageFolder("in"), [ops.CenterCrop(12)])
    assert (*eval(first).mean, *eval(first).std) == pytest.approx(found.mean + found.std, abs=1e-6)
    assert {"5 even", "1 14x20", "9 JPEG", "Images: 10"} <= {" ".join(line.split()) for line in others}
    assert json.loads(run("stats in --json")[0])["formats"] == {"JPEG": 9, "PNG": 1}


def test_check_exits_with_1_for_a_bad_file_whose_name_stays_text(run):
    text, status = run("check in")
    assert (status, "in/even/004.jpg: PNG" in text) == (None, True)
    Path("in/odd/\x1b[2J\n\udcff.jpg").touch()
    text, status = run("check in")
    assert (status, r"in/odd/\x1b[2J\n\udcff.jpg: the file is empty" in text) == (1, True)
    text, status = run("check in --json")
    assert (status, json.loads(text)["bad"][0]["cause"]) == (1, "the file is empty")
    assert "\x1b" not in run("stats in")[1]


def test_a_bad_file_stops_the_job_with_advice(run):
    Path("in/odd/empty.jpg").touch()
    assert re.search(r"empty\.jpg: the file is empty\n--skip-bad", run("preprocess in out")[1])
    assert "left out: 1. out/skipped.jsonl" in run("preprocess in out --skip-bad")[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("preprocess nowhere out", "nowhere is not a folder"),
        ("preprocess in in/even", "inside the source"),
        ("preprocess in broken.py", "broken.py is a file"),
        ("preprocess in out --resize 0", "size"),
        ("preprocess in out --dtype float16", "Choose npy"),
        ("stats in --ops broken.py:ops", "NameError: name 'oops'"),
    ],
)
def test_errors(run, line, message):
    Path("broken.py").write_text("oops")
    text, status = run(f"{line} --json")
    assert status == f"warpfeed: {json.loads(text)['error']}"
    assert message in status


def test_a_terminal_without_a_letter_gets_its_escape(run, monkeypatch):
    Path("in/odd").rename("in/Bär")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["stats", "in"])
    assert rb"B\xe4r" in terminal.buffer.getvalue()


def test_a_warning_is_one_line(run, capsys):
    Path("in/odd/photo.heic").touch()
    main(["check", "in"])
    assert re.fullmatch(r"warpfeed: warning: .*photo\.heic.*\n", capsys.readouterr().err)


def test_a_terminal_gets_a_bar_with_rate_and_time_left(run, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    run("preprocess in out")
    assert re.search(r"Writing: 100%.*<00:00, [\d.k]+ images/s", terminal.getvalue())


def test_the_commands_in_the_docs_run(run):
    page = (Path(__file__).parents[1] / "docs/preprocessing.md").read_text()
    Path("in").rename("train")
    for code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        Path(code[0]).write_text(code[1])
    lines = re.findall(r"^warpfeed ((?:preprocess|stats|check) [^#\n]*)", page, re.M)
    assert [run(line)[1] for line in lines if "--ray" not in line] == [None] * 5
    exec(re.search(r"```python\n(import warpfeed.*?)```", page, re.S)[1], variables := {})
    assert len(variables["loader"].dataset) == 10
