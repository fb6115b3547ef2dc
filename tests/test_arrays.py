"""The targets, identity and files of `Arrays`."""

import numpy as np
import pytest
import torch

import warpfeed as wf
from warpfeed.datasets import Arrays

PIXELS = np.random.default_rng(0).integers(256, size=(3, 5, 6), dtype=np.uint8)


@pytest.mark.parametrize(
    ("targets", "dtype"),
    [
        ([2**63, 1, 2], torch.uint64),
        ([np.uint64(2**63 - 1), -1, 2], torch.int64),
        (np.array([1, 2, 3], object), torch.int64),
        ([0.1, np.float32(0.5), 2.0], torch.float64),
        ([True, False, True], torch.bool),
        (torch.tensor([0.1, 2, 1e30], dtype=torch.bfloat16), torch.bfloat16),
    ],
)
def test_targets_keep_their_type_and_value(targets, dtype):
    batches = [batch for _, batch in wf.Loader(Arrays(PIXELS, targets), batch_size=2, device="cpu")]
    assert {batch.dtype for batch in batches} == {dtype}
    assert [value for batch in batches for value in batch.tolist()] == list(targets)


def test_whole_numbers_among_float_targets_become_float64():
    targets = Arrays(PIXELS, [1, 2.5, 3]).targets
    assert (targets.dtype, targets.tolist()) == (np.float64, [1, 2.5, 3])


@pytest.mark.parametrize(
    ("targets", "message"),
    [([2**53 + 1, 2.5, 3], "float64 would round"), ([2**63, -1, 0], "64-bit"), ([2**64, 0, 0], "64-bit")],
)
def test_targets_without_a_common_dtype_are_refused(targets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Arrays(PIXELS, targets)


def test_bfloat16_images_are_refused():
    with pytest.raises(TypeError, match="Pixels are uint8"):
        Arrays(torch.zeros(1, 5, 5, dtype=torch.bfloat16))


def test_identity_depends_on_contents_and_not_on_location(tmp_path):
    np.save(tmp_path / "images.npy", PIXELS)
    identity = Arrays(PIXELS, [0, 1, 2]).compute_identity()
    assert Arrays(tmp_path / "images.npy", torch.arange(3)).compute_identity() == identity
    others = [Arrays(PIXELS[::-1], [0, 1, 2]), Arrays(PIXELS, [0, 2, 1]), Arrays(PIXELS, np.eye(3))]
    others += [Arrays(PIXELS, ["a", "b", "c"]), Arrays(PIXELS, ["a", "c", "b"]), Arrays(PIXELS)]
    assert len({identity, *(other.compute_identity() for other in others)}) == len(others) + 1


def test_error_names_the_type_of_another_file(tmp_path):
    np.savez(tmp_path / "images.npz", PIXELS)
    with pytest.raises(ValueError, match=r"zip archive.*numpy\.load"):
        Arrays(tmp_path / "images.npz")
    (tmp_path / "labels.npy").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"labels\.npy .*git lfs pull"):
        Arrays(PIXELS, tmp_path / "labels.npy")
