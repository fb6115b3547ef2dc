"""The scripts in examples/ run, and do what they say."""

import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from images import textured
from PIL import Image
from torch.nn import functional as F

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns a script's variables."""
    (tmp_path / "images").mkdir()
    for seed in range(5):
        textured(90, 120, seed).save(tmp_path / "images" / f"{seed}.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", "images"])

    def run(name):
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert (tmp_path / f"{name}.png").exists()
        return variables

    return run


def test_standardize(run):
    std, mean = torch.std_mean(run("standardize")["images"], (2, 3))
    assert mean.abs().max() < 1e-5
    assert (std - 1).abs().max() < 0.01


def test_edges(run):
    slopes = run("edges")["slopes"]
    assert slopes.shape == (5, 2, 224, 224)
    assert 0 <= slopes.min() < slopes.max() < 0.5


def test_whitening(run):
    torch.testing.assert_close(run("whitening")["covariance"], torch.eye(12), rtol=0, atol=0.02)


def test_upsample(run):
    variables = run("upsample")
    expected = F.interpolate(variables["small"], scale_factor=2, mode="bilinear")
    torch.testing.assert_close(variables["large"][..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])


@pytest.mark.parametrize("framework", ["torchrun", "lightning"])
def test_training_lowers_the_loss_and_resumes(tmp_path, framework):
    for split, count in ("train", 32), ("val", 7):
        for channel, colour in enumerate(["red", "green", "blue"]):
            (tmp_path / split / colour).mkdir(parents=True)
            for seed in range(count):
                tint = Image.new("RGB", (40, 30), colour)
                image = Image.blend(textured(30, 40, 100 * channel + seed), tint, 0.4)
                image.save(tmp_path / split / colour / f"{seed}.jpg")
    (tmp_path / "train/red/empty.jpg").touch()
    ranks = str(min(torch.cuda.device_count() or 2, 2))
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node",
        ranks,
    ]
    script = (
        [*torchrun, EXAMPLES / "train.py"] if framework == "torchrun" else [EXAMPLES / "train_lightning.py"]
    )

    def losses(epochs):
        command = [sys.executable, *script, ".", "--size", "16", "--batch-size", "8", "--epochs", str(epochs)]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stderr
        assert framework != "torchrun" or "of 21 right" in process.stdout
        return {int(n): float(loss) for n, loss in re.findall(r"epoch (\d+): loss ([\d.]+)", process.stdout)}

    first, second = losses(2), losses(5)
    assert (list(first), list(second)) == ([0, 1], [2, 3, 4])
    assert second[4] < min(first[0], math.log(3) / 3)  # a third of what guessing loses
