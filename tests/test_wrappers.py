"""Subset and ConcatDataset: indices, classes and the types of targets."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import CROP, checked_labels, members, pairs, picture, write_tar
from torch.utils import data

import warpfeed as wf
from warpfeed import datasets
from warpfeed.datasets.adapters import as_source

LEAVES = [pairs(range(0, 3)), pairs(range(3, 4)), pairs(range(4, 9))]


def make_arrays(targets):
    return datasets.Arrays(np.zeros((len(targets), 2, 2), np.uint8), targets)


def write_classes(root, names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "a.jpg").write_bytes(picture(0))
    return root


def load_targets(dataset, device, batch_size):
    return [targets for _, targets in wf.Loader(dataset, CROP, batch_size=batch_size, device=device)]


def wrap_datasets(children):
    def draw_subset(dataset):
        indices = st.lists(st.integers(-len(dataset), len(dataset) - 1), min_size=1, max_size=6)
        return indices.map(lambda values: data.Subset(dataset, values))

    return children.flatmap(draw_subset) | st.lists(children, min_size=1, max_size=3).map(data.ConcatDataset)


@given(dataset=st.recursive(st.sampled_from(LEAVES), wrap_datasets, max_leaves=6))
def test_any_nesting_gives_the_samples_of_getitem(dataset):
    assert checked_labels(dataset) == [dataset[index][1] for index in range(len(dataset))]


def test_deep_nesting_needs_no_recursion():
    subset = chain = LEAVES[0]
    for _ in range(1500):
        subset, chain = data.Subset(subset, [2, 0, 1]), data.ConcatDataset([chain, LEAVES[1]])
    assert checked_labels(subset) == [0, 1, 2]
    assert checked_labels(chain, sampler=[1, 1502, 0]) == [1, 3, 0]


def test_repeated_shards_count_once_against_the_cache(tmp_path):
    shards = datasets.Shards(write_tar(tmp_path / "a.tar.gz", members(range(4)), "w:gz"))
    repeated = data.ConcatDataset([data.Subset(shards, [3, 1]) for _ in range(300)])
    assert as_source(repeated, None).sharding().sizes.tolist() == shards.sharding().sizes.tolist()
    assert checked_labels(repeated, batch_size=600) == [3, 1] * 300


@pytest.mark.parametrize(
    ("names", "message"),
    [(["dog", "fox"], r"label 0 is 'cat' in .*/a/cat.* but 'dog' in .*/b/dog"), (["cat", "fox"], "label 1")],
)
def test_conflicting_classes_are_refused_until_aligned(tmp_path, names, message):
    roots = write_classes(tmp_path / "a", ["cat", "dog"]), write_classes(tmp_path / "b", names)
    with pytest.raises(ValueError, match=f"{message}.*classes="):
        wf.Loader(data.Subset(data.ConcatDataset(map(datasets.ImageFolder, roots)), [0, 2]))
    classes = ["cat", "dog", "fox"]
    aligned = data.ConcatDataset([datasets.ImageFolder(root, classes=classes) for root in roots])
    assert [classes[label] for label in load_targets(aligned, "cpu", 4)[0]] == ["cat", "dog", *names]


@pytest.mark.parametrize("floats", [make_arrays([0.5]), [(picture(0), 0.5)], make_arrays(np.uint64([2**63]))])
def test_integer_targets_are_not_converted_to_floats(floats):
    with pytest.raises(ValueError, match=r"one type of target.*int64"):
        wf.Loader(data.ConcatDataset([make_arrays([1, 2]), floats]))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.int8([1, 2]), np.int64([2**40, 3]), torch.int64),
        (np.float32([0.5, 2]), np.float64([0.1, 3]), torch.float64),
        (np.int64([-1, -1]), np.float32([0.5, 3]), torch.float32),
        (np.int64([-1, -1]), np.uint8([200, 3]), torch.int16),
    ],
)
def test_target_dtype_is_the_same_in_every_batch(device, batch_size, first, second, dtype):
    batches = load_targets(data.ConcatDataset([make_arrays(first), make_arrays(second)]), device, batch_size)
    assert {batch.dtype for batch in batches} == {dtype}
    assert torch.cat(batches).tolist() == first.tolist() + second.tolist()


@pytest.mark.parametrize(
    "targets", [[2**63, 1, 2], [2**53 + 1, 0.5], [np.uint64(1), np.int64(-1)], [2**63]], ids=str
)
def test_targets_without_a_common_dtype_stay_a_list(device, targets):
    [batch] = load_targets([(picture(0), target) for target in targets], device, 4)
    assert [(type(value), value) for value in batch] == [(type(value), value) for value in targets]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64, torch.bool], ids=str)
def test_tensor_targets_keep_their_dtype(device, dtype):
    expected = torch.tensor([[0.0, 1.5], [3.0, 0.0]], requires_grad=True).to(dtype)
    [batch] = load_targets([(picture(0), row) for row in expected], device, 2)
    assert batch.dtype == dtype
    assert torch.equal(batch.cpu(), expected)


class ConstantTargets:
    def __init__(self, target):
        self.target = target

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.zeros((4, 4, 3), np.uint8), self.target


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("float_target", [0.5, np.float32(2), torch.tensor(0.5)])
def test_integer_and_float_targets_of_custom_parts_are_refused(device, batch_size, float_target):
    dataset = data.ConcatDataset([ConstantTargets(1), ConstantTargets(float_target)])
    with pytest.raises(ValueError, match=r"one type of target, but item \d of one part has an int"):
        list(wf.Loader(dataset, batch_size=batch_size, device=device, on_error="skip"))


def test_an_unlabelled_custom_part_joins_float_targets():
    loader = wf.Loader(
        data.ConcatDataset([ConstantTargets(-1), ConstantTargets(0.5)]), batch_size=4, device="cpu"
    )
    assert [targets.tolist() for _, targets in loader] == [[-1, -1, 0.5, 0.5]]
