"""Datasets of float arrays are taken as they are."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import CROP, pairs
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset

import warpfeed as wf
from warpfeed import bundle, datasets, ops


def values(channels=3, dtype=torch.float32, height=9, width=7):
    return (torch.randn(5, channels, height, width, generator=torch.Generator().manual_seed(0)) * 99).to(
        dtype
    )


@given(
    st.sampled_from([1, 2, 3, 4, 17]),
    st.sampled_from([torch.float16, torch.float32]),
    st.sampled_from(["NCHW", "NHWC"]),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.booleans(),
)
def test_values_arrive_unchanged(device, channels, dtype, layout, size, channels_last):
    expected = values(channels, dtype, *size)
    dataset = datasets.Arrays(
        expected if layout == "NCHW" else expected.movedim(1, 3).contiguous(), layout=layout
    )
    [(images, _)] = wf.Loader(dataset, batch_size=5, device=device, channels_last=channels_last)
    assert torch.equal(images.cpu(), expected.float())


@pytest.mark.parametrize(
    ("recipe", "oracle"),
    [
        ([ops.CenterCrop(5), ops.RandomHorizontalFlip(1)], lambda x: x[..., 2:7, 1:6].flip(3)),
        ([ops.Pad(1, fill=-0.5)], lambda x: functional.pad(x, [1] * 4, value=-0.5)),
        ([ops.Resize((4, 5))], lambda x: functional.interpolate(x, (4, 5), mode="bilinear", antialias=True)),
        ([ops.Normalize([1] * 3, [2] * 3)], lambda x: (x - 1) / 2),
        ([ops.InstanceNorm()], functional.instance_norm),
        ([ops.Conv2d(np.ones((1, 3, 1, 1)))], lambda x: x.sum(1, keepdim=True)),
    ],
    ids=lambda value: str(value) if isinstance(value, list) else "",
)
def test_ops(device, monkeypatch, recipe, oracle):
    monkeypatch.setattr(bundle, "MAX_FILE_BYTES", 99)
    dataset = ConcatDataset([Subset(datasets.Arrays(values()), [0, 1]), datasets.Arrays(values()[2:])])
    [(images, _)] = wf.Loader(dataset, recipe, batch_size=5, device=device)
    torch.testing.assert_close(images.cpu().double(), oracle(values().double()), rtol=0, atol=2e-4)


def test_what_needs_levels_is_refused():
    floats = datasets.Arrays(values())
    for dataset, options, message in [
        (floats, {"ops": [ops.ColorJitter(1)]}, "works on 8-bit images"),
        (floats, {"dtype": torch.uint8}, "holds floats"),
        (ConcatDataset([floats, pairs([0])]), {}, "joined only with"),
    ]:
        with pytest.raises(ValueError, match=message):
            wf.Loader(dataset, **options)


def test_a_shard_that_has_changed_is_an_error_even_when_skipping(device, tmp_path):
    wf.preprocess(pairs(range(2)), CROP, tmp_path, format="npy", dtype=torch.float16, device="cpu")
    loader = wf.Loader(datasets.Shards(tmp_path), on_error="skip", device=device)
    (tmp_path / "images-000000.npy").write_bytes(b"")
    with pytest.raises(wf.StoreError, match="has changed"):
        list(loader)
