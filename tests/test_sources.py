"""Arrays, and datasets that are not ours."""

import io
import time

import numpy as np
import pytest
import reference
import torch
import torchvision
from images import exif, jpeg, textured
from PIL import Image
from samples import AUGMENT, checked_labels, members, pairs, picture, write_tar
from torch.utils.data import ConcatDataset, Subset

import warpfeed as wf
from warpfeed import datasets
from warpfeed.datasets import items

PIXELS = np.random.default_rng(0).integers(256, size=(7, 9, 11, 4), dtype=np.uint8)
PIXELS[..., 3] = 255
LAYOUTS = {
    "NHWC": (PIXELS[..., :3].copy(), PIXELS[..., :3]),
    "RGBA": (PIXELS, PIXELS),
    "NHW": (PIXELS[..., 0].copy(), PIXELS[..., 0]),
    "NCHW": (torch.from_numpy(PIXELS[..., :3]).permute(0, 3, 1, 2).contiguous(), PIXELS[..., :3]),
    "with gaps": (PIXELS[:, ::2, :, 2::-1],) * 2,
    "backwards": (PIXELS[::-1],) * 2,
}


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays(device, fallbacks, layout, mode):
    given, images = LAYOUTS[layout]
    for dataset in datasets.Arrays(given, range(7)), list(zip(given, range(7), strict=True)):
        options = {"seed": 0, "device": device, "dtype": torch.uint8, "mode": mode}
        [(batch, labels)] = wf.Loader(dataset, AUGMENT, batch_size=7, shuffle=True, **options)
        for place, label in enumerate(labels.tolist()):
            whole = reference.F.pil_to_tensor(Image.fromarray(images[label]).convert(mode))
            reference.assert_equal(batch[place], reference.transform(whole, AUGMENT, place=place))
    assert not fallbacks


def test_npy_files_are_mapped(device, tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    np.save(tmp_path / "y.npy", np.arange(14, dtype=">f4").reshape(7, 2))
    dataset = datasets.Arrays(tmp_path / "x.npy", tmp_path / "y.npy")
    assert not dataset.images.flags.writeable
    [(images, targets)] = wf.Loader(dataset, batch_size=7, device=device, dtype=torch.uint8)
    reference.assert_equal(images, torch.from_numpy(PIXELS[..., :3]).permute(0, 3, 1, 2))
    reference.assert_equal(targets, torch.arange(14.0).view(7, 2))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:500])
    with pytest.raises(ValueError, match=r"cut\.npy is not a whole"):
        datasets.Arrays(tmp_path / "cut.npy")


def test_arrays_that_are_refused():
    for arguments, message in [
        ([PIXELS / 255], "holds float64"),
        ([PIXELS.reshape(7, -1)], "is not NHW"),
        ([PIXELS[:, :3]], "fits both layouts"),
        ([PIXELS, range(6)], "7 images, but 6 targets"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            datasets.Arrays(*arguments)
    assert datasets.Arrays(PIXELS[:, :3], layout="NCHW")[0][0].shape == (11, 4, 3)
    with pytest.raises(TypeError, match="Take the transform off"):
        list(wf.Loader([(torch.rand(3, 8, 8), 0)], device="cpu", on_error="skip"))


@pytest.mark.parametrize("budget", [items.MAX_PIXEL_BYTES, 1000])
def test_every_kind_of_item_in_one_batch(device, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(items, "MAX_PIXEL_BYTES", budget)

    class Mixed:
        def __len__(self):
            return 24

        def __getitem__(self, n):
            path, opened = tmp_path / str(n), Image.open(io.BytesIO(picture(n)))
            path.write_bytes(picture(n))
            tensor = reference.decode(path)
            kinds = [path, picture(n), opened, Image.fromarray(tensor.permute(1, 2, 0).numpy()), tensor]
            kinds += [tensor.permute(1, 2, 0).numpy(), np.frombuffer(picture(n), np.uint8)]
            return kinds[n % len(kinds)], n

    assert checked_labels(Mixed(), device, batch_size=12) == list(range(24))


def test_opened_images_are_turned_and_converted_like_files(device):
    files = [jpeg(textured(9, 14), exif=exif(6))] * 2
    opened, loaded = (Image.open(io.BytesIO(file)) for file in files)
    palette = textured(9, 14).convert("P")
    images = wf.decode([opened, loaded.convert("RGB"), palette], device=device)
    expected = [*map(reference.decode, files), reference.F.pil_to_tensor(palette.convert("RGB"))]
    for image, right in zip(images, expected, strict=True):
        reference.assert_equal(image, right)


def test_a_dataset_may_keep_state_between_calls(device):
    class OneBuffer:
        buffer = np.empty((8, 8), np.uint8)

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.buffer[:] = index
            time.sleep(0.001)
            return self.buffer, index

    whole = OneBuffer()
    halves = (wf.Loader(Subset(whole, range(n, 40, 2)), device=device, dtype=torch.uint8) for n in (0, 1))
    for batches in zip(*halves, strict=True):
        assert all((images == labels).all() for images, labels in batches)


def test_subsets_and_chains_keep_the_fast_way(device, tmp_path, monkeypatch):
    for n in range(6):
        (tmp_path / f"tree/{n}").mkdir(parents=True)
        (tmp_path / f"tree/{n}/a.jpg").write_bytes(picture(n))
    shards = datasets.Shards(write_tar(tmp_path / "a.tar", members(range(10, 16))))
    arrays = datasets.Arrays(reference.decode(picture(20))[None], [20])
    trees = datasets.ImageFolder(tmp_path / "tree"), torchvision.datasets.ImageFolder(tmp_path / "tree")
    dataset = Subset(ConcatDataset([Subset(shards, [5, -6, 2]), arrays, *trees]), range(1, 16))
    assert sorted(checked_labels(dataset + pairs([30]), device, shuffle=True))[-4:] == [10, 12, 20, 30]
    monkeypatch.setattr(items.Items, "fetch", None)
    assert checked_labels(dataset, device) == [10, 12, 20, *range(6), *range(6)]
    (tmp_path / "tree/3/a.jpg").write_bytes(b"")
    with pytest.raises(wf.ImageError, match=r"tree/3/a\.jpg: the file is empty"):
        checked_labels(dataset, device)


def test_a_subset_may_have_keys_for_indices():
    assert checked_labels(Subset({"owl": (picture(1), 1), 7: (picture(2), 2)}, ["owl", 7])) == [1, 2]


def test_a_datasets_bad_file_can_be_skipped_but_not_its_bug(device):
    class Opener:
        def __init__(self, error):
            self.error = error

        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                raise self.error
            return picture(index), index

    missing = Opener(FileNotFoundError(2, "No such file", "owl.jpg"))
    with pytest.raises(wf.ImageError, match=r"item 2: .*No such file: 'owl\.jpg'"):
        checked_labels(missing, device)
    assert checked_labels(missing, device, on_error="skip") == [0, 1, 3]
    with pytest.raises(KeyError):
        checked_labels(Opener(KeyError()), device, on_error="skip")
