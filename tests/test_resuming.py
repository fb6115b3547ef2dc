"""A job that was stopped is finished by the same call, and no other call touches its folder."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import CROP, members, pairs, picture, snapshot, write_folder, write_tar

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.cli import main
from warpfeed.offline import writing

# Runs the command, but dies when a file of some name is about to appear.
DYING = """
import os, signal, sys
from warpfeed.cli import main

def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main(sys.argv[2:])
"""


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(tmp_path / "in", range(40))


def run(out="out", recipe=CROP, **options):
    return wf.preprocess(
        datasets.ImageFolder("in"), recipe, out, **{"shard_size": 4, "device": "cpu"} | options
    )


def identities(folder, pattern):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob(pattern)}


@pytest.mark.parametrize(
    ("format", "moment"), [("jpeg", "000007.tar"), ("npy", "000006.index.npz"), ("png", "skipped.jsonl")]
)
def test_kill_9(paths, format, moment):
    paths[2].write_bytes(b"")
    Path("mine.py").write_text("from warpfeed.ops import *\nops = [RandomResizedCrop(8)]")
    flags = ["--format", format, "--ops", "mine.py:ops", "--shard-size", "4", "--skip-bad"]
    killed = subprocess.run([sys.executable, "-c", DYING, moment, "preprocess", "in", "out", *flags])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match=r"not finished\. Run the same command"):
        datasets.Shards("out")
    before = identities("out", "*.npy" if format == "npy" else "*.tar")
    assert len(before) >= 2

    for out in "out", "unbroken":
        main(["preprocess", "in", out, *flags])
    assert snapshot(Path("out")) == snapshot(Path("unbroken"))
    assert before.items() <= identities("out", "*").items()


@pytest.mark.parametrize("place", ["write", "fsync"])
@pytest.mark.parametrize("format", ["jpeg", "npy"])
def test_a_full_disk(paths, device, monkeypatch, format, place):
    owner, name = (os, "fsync") if place == "fsync" else (writing._Shard, "_write")
    original, room = getattr(owner, name), iter(range(18 if place == "fsync" else 5))

    def until_full(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, until_full)
        with pytest.raises(OSError, match=r"out: No space left on device.*run the same command"):
            run(format=format, device=device)
    run("unbroken", format=format, device=device)
    left, whole = snapshot(Path("out")), snapshot(Path("unbroken"))
    assert all(data == whole[name] for name, data in left.items() if name != "warpfeed.json")
    assert 0 < run(format=format, device=device).written < 10
    assert snapshot(Path("out")) == whole


def test_a_bad_file_keeps_the_shards_before_it(paths, device):
    paths[37].write_bytes(b"")
    with pytest.raises(wf.ImageError, match=paths[37].name):
        run(recipe=[], device=device)
    assert run(recipe=[], device=device, on_error="skip")[:3] == (39, 10, 1)


def test_a_finished_job_is_left_alone_and_a_lost_shard_made_again(paths):
    run()
    whole, before = snapshot(Path("out")), identities("out", "*")
    Path("in").rename("moved")
    Path("in").symlink_to("moved")
    assert wf.preprocess(datasets.ImageFolder("moved"), CROP, "out", shard_size=4).written == 0
    assert identities("out", "*") == before
    os.truncate(shard := Path("out/images-000003.tar"), 512)
    with pytest.raises(ValueError, match=r"has 512 bytes.*Delete images-000003\.tar"):
        run()
    shard.unlink()
    assert run().written == 1
    assert snapshot(Path("out")) == whole


def blur(centre, bias=0):
    weight = np.ones((3, 1, 99, 99))
    weight[1, 0, 50, 50] = centre
    return [*CROP, ops.DepthwiseConv2d(weight, [bias] * 3, padding="same")]


def times(factor):
    weights = torch.tensor(factor)
    return [*CROP, ops.Lambda(lambda images: images * weights.to(images.device))]


@pytest.mark.parametrize(
    ("first", "second", "setting"),
    [
        ({}, {"quality": 90}, "quality was 95, and is now 90"),
        ({}, {"format": "png"}, "format"),
        ({}, {"shard_size": 5}, "shard_size"),
        ({}, {"mode": "L"}, "mode"),
        ({}, {"exif": False}, "exif"),
        ({}, {"seed": 1}, "seed"),
        ({}, {"background": "black"}, "background"),
        ({"background": None}, {"background": "white"}, "background"),
        ({"recipe": times(1), "dtype": torch.uint8}, {"dtype": torch.float32}, "function_dtype"),
        ({}, {"recipe": [ops.CenterCrop(11)]}, "ops"),
        ({"format": "npy"}, {"dtype": torch.float16}, "dtype"),
        ({"format": "npy", "recipe": blur(1)}, {"recipe": blur(1.001)}, "ops"),
        ({"format": "npy", "recipe": blur(1)}, {"recipe": blur(1, bias=1)}, "ops"),
        ({"format": "npy", "recipe": times(2)}, {"recipe": times(3)}, "ops"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_settings_are_refused(paths, first, second, setting):
    for path in paths[2:]:
        path.unlink()
    Path("in/odd").rmdir()
    run(**first)
    before = snapshot(Path("out"))
    with pytest.raises(FileExistsError, match=f"other settings: {setting}"):
        run(**first | second)
    assert snapshot(Path("out")) == before
    assert run(**first).written == 0


def rewrite(path):
    """To the same size."""
    time = path.stat().st_mtime_ns
    path.write_bytes(path.read_bytes()[:-3] + b"\0\xff\xd9")
    os.utime(path, ns=(time, time + 1000))


@pytest.mark.parametrize(
    "change",
    [
        rewrite,
        Path.unlink,
        lambda path: path.rename(path.with_suffix(".jpeg")),
        lambda path: path.parent.rename(path.parent.with_name("other")),
        lambda path: path.with_name("new.jpg").write_bytes(picture(0)),
    ],
)
def test_a_changed_folder_is_refused(paths, change):
    run()
    Path("out/images-000009.tar").unlink()
    before = snapshot(Path("out"))
    change(paths[-1])
    with pytest.raises(FileExistsError, match="source"):
        run()
    assert snapshot(Path("out")) == before


def test_other_changed_sources_are_refused(tmp_path):
    pixels = np.zeros((2, 12, 12, 3), np.uint8)
    for number, (first, second) in enumerate(
        [
            (pairs([0, 1]), [(picture(0), 0), (picture(2), 1)]),
            (pairs([0, 1]), [(picture(0), 0), (picture(1), 2)]),
            (datasets.Arrays(pixels), datasets.Arrays(pixels + 1)),
            (datasets.Shards(write_tar(tmp_path / "a.tar", members([0, 1]))), None),
        ]
    ):
        wf.preprocess(first, CROP, tmp_path / str(number), device="cpu")
        second = second or datasets.Shards(write_tar(tmp_path / "a.tar", members([1, 0])))
        with pytest.raises(FileExistsError, match="another source"):
            wf.preprocess(second, CROP, tmp_path / str(number), device="cpu")


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "images-000000.tar", "warpfeed.json"])
def test_a_folder_with_other_files_is_refused(paths, name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    with pytest.raises((FileExistsError, ValueError), match=name):
        run()
    assert snapshot(Path("out")) == {name: b"{}"}


def test_a_job_that_made_no_shard_holds_nothing_back(paths):
    with pytest.raises(ValueError, match="does not fit"):
        run(recipe=[ops.RandomCrop(99)])
    assert run().samples == 40


def test_two_jobs_cannot_share_a_folder(paths, monkeypatch):
    errors, finish = [], writing._Shard.finish

    def intrude():
        with pytest.raises(FileExistsError, match="Another job is writing") as error:
            run()
        errors.append(error)

    def finish_late(shard):
        (thread := threading.Thread(target=intrude)).start()
        thread.join()
        finish(shard)

    monkeypatch.setattr(writing._Shard, "finish", finish_late)
    assert run().samples == 40
    assert len(errors) == 10


def test_a_job_writes_nothing_into_a_folder_that_has_replaced_its_own(paths, monkeypatch):
    run("other", quality=50)
    before, start = snapshot(Path("other")), writing._Shard.__init__

    def replace_first(*arguments):
        if Path("other").exists():
            Path("out").rename("gone")
            Path("other").rename("out")
        start(*arguments)

    monkeypatch.setattr(writing._Shard, "__init__", replace_first)
    with pytest.raises(FileNotFoundError, match="does not see this job"):
        run()
    assert before.items() <= snapshot(Path("out")).items()
