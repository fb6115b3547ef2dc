"""Working with DALI. Without a GPU, its decoder for the CPU stands in for the hardware engines."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from images import SAMPLINGS, exif, jpeg, textured
from PIL import Image, ImageFilter

import warpfeed as wf
from warpfeed import dali, ops
from warpfeed.ops import functional

nvidia_dali = pytest.importorskip("nvidia.dali")

ON_GPU = torch.cuda.is_available()
CROP = [ops.RandomResizedCrop(40), ops.RandomHorizontalFlip()]


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    monkeypatch.setattr(dali, "BACKEND", dali.BACKEND if ON_GPU else "cpu")


def soft(height, width, seed):
    """Without hard edges, at which decoders' ways to upsample chroma would show."""
    return textured(height, width, seed).filter(ImageFilter.GaussianBlur(4))


def compare(dataset, device, recipe=CROP, **options):
    options = {"batch_size": 7, "seed": 0, "dtype": torch.uint8} | options
    loader = wf.Loader(dataset, recipe, device=device, decoder="dali", **options)
    plain = wf.Loader(dataset, recipe, device="cpu", **options)
    for _ in range(2):
        for (images, labels), (expected, wanted) in zip(loader, plain, strict=True):
            assert labels.tolist() == wanted.tolist()
            for image, other in zip(images, expected, strict=True):
                assert image.shape == other.shape
                assert (image.cpu().float() - other).abs().mean() < 2.5
    assert loader.skipped == plain.skipped
    return loader


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("recipe", [CROP, []], ids=["cropped", "whole"])
def test_dali_decodes_and_the_ops_do_the_rest(kernels, chained, mode, recipe):
    files = [
        jpeg(soft(90 + n, 131 - n, n), SAMPLINGS[n % 4], exif=exif(n % 9), quality=95) for n in range(18)
    ]
    loader = compare(list(zip(files, range(18), strict=True)), kernels, recipe, mode=mode)
    assert "decode_blocks" not in chained
    assert not loader.timings().pillow_files


def test_other_formats_and_bad_files_go_to_pillow(kernels):
    good = jpeg(soft(90, 90, 0))
    files = [
        good,
        good[:-200],
        b"text",
        jpeg(soft(60, 60, 1), progressive=True),
        Image.new("RGB", (9, 9)),
        good,
    ]
    loader = compare(list(zip(files, range(6), strict=True)), kernels, on_error="skip")
    assert [bad.index for bad in loader.skipped] == [1, 2]


def test_a_run_that_dali_refuses_goes_to_pillow(kernels, monkeypatch):
    run, refusals = nvidia_dali.Pipeline.run, [RuntimeError("refused")]

    def refuse_once(*arguments, **inputs):
        if refusals:
            raise refusals.pop()
        return run(*arguments, **inputs)

    monkeypatch.setattr(nvidia_dali.Pipeline, "run", refuse_once)
    loader = compare([(jpeg(soft(60, 70, n)), n) for n in range(7)], kernels)
    assert loader.timings().pillow_files.total() == 7


def test_without_dali_the_error_says_how_to_get_it(kernels, monkeypatch):
    monkeypatch.delattr("nvidia.dali")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(ImportError, match="pip install nvidia-dali"):
        next(iter(wf.Loader(samples.pairs([0]), device=kernels, decoder="dali")))


def test_operators_take_its_batches_without_a_copy(monkeypatch):
    images, flags = np.stack([np.asarray(textured(20, 30, n)) for n in range(4)]), np.int8([1, 0, 0, 1])
    pipeline = nvidia_dali.Pipeline(4, 1, 0 if ON_GPU else None)
    with pipeline:
        outputs = [nvidia_dali.fn.external_source([array], cycle=True) for array in (images, flags)]
        pipeline.set_outputs(*(output.gpu() if ON_GPU else output for output in outputs))
    batch, mirror = pipeline.run()
    addresses, check = [], functional.tensors.check_input
    monkeypatch.setattr(
        functional.tensors, "check_input", lambda x, *rest: addresses.append(x.data_ptr()) or check(x, *rest)
    )
    expected = torch.stack(
        [torch.tensor(a).flip(1) if f else torch.tensor(a) for a, f in zip(images, flags, strict=True)]
    )
    for x in batch, batch.as_tensor():
        result = functional.crop_mirror_normalize(x, mirror=mirror, layout="NHWC")
        assert result.is_cuda == ON_GPU
        assert torch.equal(result.cpu(), expected.float())
    assert addresses == [batch.data_ptr()] * 2


def test_the_page_gives_the_same_loader_both_ways(tmp_path, monkeypatch):
    for number in range(6):
        (tmp_path / "train" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60, 50), (40 * number, 90, 200)).save(tmp_path / f"train/{number % 2}/{number}.jpg")
    page = (Path(__file__).parents[1] / "docs/dali.md").read_text()
    theirs, ours = re.findall(r"```python\n(.*?)```", page, re.S)[:2]
    if not ON_GPU:
        theirs = theirs.replace('"mixed"', '"cpu"').replace(".gpu()", "").replace("id=0", "id=None")
    monkeypatch.chdir(tmp_path)
    results = []
    for code in theirs, ours:
        Path("page.py").write_text(code)
        variables = runpy.run_path("page.py")
        order = variables["images"][:, 0, 0, 0].argsort()
        results.append((variables["images"][order], variables["labels"][order]))
    torch.testing.assert_close(*results, rtol=0, atol=0.04)
