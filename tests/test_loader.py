"""The loader's order, epochs, errors and ownership of batches."""

import sys
from itertools import chain
from pathlib import Path

import pytest
import reference
import torch
from images import encode, jpeg, textured
from torchvision.transforms import v2

import warpfeed as wf
from warpfeed import bundler, cpu_engine, datasets, flights, ops, reader
from warpfeed.ops.cuda import gpu

RECIPE = [ops.RandomResizedCrop(16), ops.RandomHorizontalFlip()]
COUNT = 23


@pytest.fixture
def folder(tmp_path):
    """A class for each image, so that a label says which image it is. Some files need Pillow."""
    for number in range(COUNT):
        image = textured(30 + number, 60 - number, number)
        data = encode(image, "PNG") if number % 5 == 3 else jpeg(image)
        (tmp_path / f"{number:02}").mkdir()
        (tmp_path / f"{number:02}/image.jpg").write_bytes(data[:-200] + data[-2:] if number == 6 else data)
    return datasets.ImageFolder(tmp_path)


def whole_epoch(batches):
    images, labels = zip(*batches, strict=True)
    return torch.cat(images).cpu(), torch.cat(labels).tolist()


def test_images_stay_with_their_labels_and_kept_batches_never_change(device, folder):
    batches = wf.Loader(folder, RECIPE, batch_size=2, shuffle=True, seed=3, device=device, dtype=torch.uint8)
    epochs = [list(batches) for _ in range(2)]
    assert {tensor.device for batch in epochs[0] for tensor in batch} == {batches.device}
    assert epochs[0][0][1].dtype == torch.int64
    orders = []
    for epoch, (images, labels) in enumerate(map(whole_epoch, epochs)):
        assert sorted(labels) == list(range(COUNT)) != labels
        for place, label in enumerate(labels):
            expected = reference.transform(reference.decode(folder.name(label)), RECIPE, 3, epoch, place)
            reference.assert_equal(images[place], expected)
        orders.append(labels)
    assert orders[0] != orders[1]


def test_results_ignore_device_batch_size_threads_and_memory_budgets(device, folder, monkeypatch):
    expected, order = whole_epoch(wf.Loader(folder, RECIPE, batch_size=5, shuffle=True, seed=1, device="cpu"))
    for engine in (cpu_engine, reader):
        monkeypatch.setattr(engine, "thread_count", lambda: 1)
    monkeypatch.setattr(cpu_engine, "TASK_BYTES", 1)
    monkeypatch.setattr(reader, "CHUNK_BYTES", 15_000)
    monkeypatch.setattr(reader, "GROUP_PIXELS", 8000)
    monkeypatch.setattr(flights, "LANE_BYTES", 1)
    monkeypatch.setattr(flights, "PILLOW_GROUP_BYTES", 1)
    images, labels = whole_epoch(
        wf.Loader(folder, RECIPE, batch_size=20, shuffle=True, seed=1, device=device)
    )
    assert labels == order
    reference.assert_equal(images, expected)


def test_seeds_and_epochs(folder):
    def make(seed=None):
        return wf.Loader(folder, RECIPE, batch_size=8, shuffle=True, seed=seed, device="cpu")

    torch.manual_seed(0)
    first, second = make(), make()
    torch.manual_seed(0)
    again = make()
    orders = [whole_epoch(first)[1] for _ in range(3)]
    assert whole_epoch(second)[1] != orders[0] == whole_epoch(again)[1]
    again.set_epoch(2)
    assert whole_epoch(again)[1] == orders[2]
    assert whole_epoch(make(-1))[1] == whole_epoch(make(2**64 - 1))[1]


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [10, 10, 3]), (True, [10, 10])])
def test_length(device, folder, drop_last, sizes):
    batches = wf.Loader(folder, RECIPE, batch_size=10, drop_last=drop_last, device=device)
    assert len(batches) == len(sizes)
    assert [images.shape for images, _ in batches] == [(size, 3, 16, 16) for size in sizes]
    assert list(wf.Loader([], RECIPE, shuffle=True, device=device)) == []


@pytest.mark.parametrize("formats", [["JPEG", "JPEG"], ["JPEG", "PNG"]])
def test_without_a_crop_equal_sizes_stack_and_others_come_as_a_list(device, formats):
    files = [
        encode(textured(9, width), format)
        for width, format in zip([12, 12, 12, 13], formats * 2, strict=True)
    ]
    dataset = [(file, 0) for file in files] * 5
    loader = wf.Loader(dataset, batch_size=2, device=device, dtype=torch.uint8, channels_last=True)
    batches = [images for images, _ in loader]
    assert all(equal.is_contiguous(memory_format=torch.channels_last) for equal in batches[::2])
    assert all(isinstance(unequal, list) for unequal in batches[1::2])
    for image, (file, _) in zip(chain(*batches), dataset, strict=True):
        reference.assert_equal(image, reference.decode(file))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([0.5, 2], torch.tensor([0.5, 2], dtype=torch.float64)),
        ([torch.ones(2), torch.zeros(2)], torch.tensor([[1.0, 1], [0, 0]])),
        (["an owl", {"id": 2}], ["an owl", {"id": 2}]),
    ],
)
def test_targets_of_other_datasets(device, targets, expected):
    [(_, actual)] = wf.Loader(
        [(jpeg(textured(8, 8)), target) for target in targets], batch_size=2, device=device
    )
    if isinstance(expected, list):
        assert actual == expected
    else:
        reference.assert_equal(actual, expected)


def test_subsets_and_subclasses_are_respected(folder):
    class Relabelled(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], 100 + index

    subset = torch.utils.data.Subset(folder, [7, 2])
    assert whole_epoch(wf.Loader(subset, RECIPE, device="cpu"))[1] == [7, 2]
    assert whole_epoch(wf.Loader(Relabelled(folder.root), RECIPE, device="cpu"))[1][:2] == [100, 101]


@pytest.mark.parametrize("bad", [1, 17])  # in a batch of its own, and inside a bundle
@pytest.mark.parametrize("kept", [900, 0])  # found by the kernels, and while reading
def test_a_bad_file_stops_the_loop_at_its_batch_and_the_loader_can_go_again(device, folder, bad, kept):
    path = Path(folder.name(bad))
    sound = path.read_bytes()
    path.write_bytes(sound[:kept])
    batches, seen = wf.Loader(folder, RECIPE, batch_size=2, device=device), []
    with pytest.raises(wf.ImageError, match=rf"{bad:02}/image.jpg: .*(truncated|empty)"):
        seen.extend(label for _, labels in batches for label in labels.tolist())
    assert seen == list(range(bad - 1))
    path.write_bytes(sound)
    assert whole_epoch(batches)[1] == list(range(COUNT))


def test_files_may_change_between_epochs(device, folder):
    batches = wf.Loader(folder, [ops.CenterCrop(16)], batch_size=8, device=device, dtype=torch.uint8)
    whole_epoch(batches)
    for index, side in enumerate([16, 99]):
        Path(folder.name(index)).write_bytes(jpeg(textured(side, side)))
    for _ in range(2):
        for index, image in enumerate(whole_epoch(batches)[0][:3]):
            reference.assert_equal(image, v2.CenterCrop(16)(reference.decode(folder.name(index))))


@pytest.mark.parametrize(
    ("recipe", "most"), [([ops.CenterCrop(16)], 16), ([ops.CenterCrop(32)], 4), ([ops.InstanceNorm()], 1)]
)
def test_batches_are_made_together_only_within_a_known_budget(kernels, folder, monkeypatch, recipe, most):
    sizes, read = [], reader.Reader.read
    monkeypatch.setattr(
        reader.Reader,
        "read",
        lambda self, bundle, *rest: sizes.append(len(bundle)) or read(self, bundle, *rest),
    )
    monkeypatch.setattr(bundler, "BUNDLE_OUTPUT_BYTES", 16 * 3 * 16 * 16 * 4)
    assert len(list(wf.Loader(folder, recipe, device=kernels))) == COUNT
    assert max(sizes) == most


def test_batches_that_were_made_together_are_independent(device, folder):
    for images, labels in wf.Loader(folder, RECIPE, device=device):
        assert images.untyped_storage().nbytes() == images.nbytes
        assert labels._version == 0  # or autograd would refuse an earlier batch's backward pass
        labels += 1


def test_ops_that_do_not_fit_name_the_file(device, folder):
    with pytest.raises(
        ValueError, match=r"RandomCrop.* does not fit .*00/image.jpg, which is 30 high and 60 wide"
    ):
        list(wf.Loader(folder, [ops.RandomCrop(31)], batch_size=8, shuffle=True, device=device))
    with pytest.raises(ValueError, match=r"00/image.jpg.*Resize.*the limit is"):
        list(wf.Loader(folder, [ops.Resize(16_000)], device=device))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": "train"}, "ImageFolder"),
        ({"batch_size": 0}, "at least 1"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"ops": [v2.ToImage()]}, "not an op from warpfeed"),
        ({"ops": v2.Compose([v2.ToImage()])}, "must be a list"),
        ({"ops": [ops.Normalize([0], [1])], "dtype": torch.uint8}, "float dtype"),
        ({"ops": [ops.Normalize(ops.IMAGENET_MEAN, [1])], "mode": "L"}, "each channel: 1, not 3"),
        ({"device": "meta"}, "'cuda' or 'cpu'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        iter(wf.Loader(**{"dataset": [], **arguments}))


def test_a_gpu_without_cupy_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(ImportError, match="pip install cupy-cuda12x"):
        gpu.Gpu(torch.device("cuda", 0))


@pytest.mark.gpu
def test_a_slow_kernel_may_read_a_batch_that_python_has_freed(folder):
    def sums(device):
        totals = []
        for images, labels in wf.Loader(folder, RECIPE, seed=0, device=device, dtype=torch.uint8):
            if device == "cuda":
                torch.cuda._sleep(20_000_000)
            totals.append(images.sum() + labels.sum())
        return torch.stack(totals)

    with torch.cuda.stream(torch.cuda.Stream()):
        reference.assert_equal(sums("cuda"), sums("cpu"))


@pytest.mark.gpu
def test_deterministic_mode_fills_new_tensors_before_the_kernels_write(folder):
    expected, _ = whole_epoch(wf.Loader(folder, RECIPE, seed=0, device="cpu"))
    torch.use_deterministic_algorithms(True)
    try:
        images, _ = whole_epoch(wf.Loader(folder, RECIPE, seed=0, device="cuda"))
    finally:
        torch.use_deterministic_algorithms(False)
    reference.assert_equal(images, expected)
