"""A loader gives the same batches with a cache as without, and stops reading what it has kept."""

import weakref

import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import DQT, SAMPLINGS, assemble, exif, find, jpeg, take_apart, textured
from PIL import Image
from samples import AUGMENT, contents, epochs

import warpfeed as wf
from warpfeed import cache, datasets, host, ops

PLACES = ["host", "device"]


def load(dataset, device, recipe=AUGMENT, **options):
    options = {"batch_size": 5, "shuffle": True, "seed": 3, "dtype": torch.uint8} | options
    return wf.Loader(dataset, recipe, device=device, **options)


def photos(count, side=90):
    return [(jpeg(textured(side, side + n, n), SAMPLINGS[n % 5]), n) for n in range(count)]


@pytest.fixture
def folder(tmp_path):
    for data, number in photos(12):
        (tmp_path / f"{number:02}.jpg").write_bytes(data)
    return datasets.ImageFolder(tmp_path, labels=False)


@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    sampling=st.sampled_from(SAMPLINGS),
    quality=st.integers(20, 95),
    optimize=st.booleans(),
    restart=st.sampled_from([0, 0, 1, 7]),
    orientation=st.integers(1, 8),
    mode=st.sampled_from(["RGB", "L"]),
    place=st.sampled_from(PLACES),
)
def test_any_crop_of_any_file(kernels, size, sampling, quality, optimize, restart, orientation, mode, place):
    options = {"quality": quality, "optimize": optimize, "restart_marker_blocks": restart}
    dataset = [(jpeg(textured(*size), sampling, exif=exif(orientation), **options), 0)] * 2
    recipe = [ops.RandomResizedCrop(20, scale=(0.001, 1), ratio=(0.1, 10))]
    loader = load(dataset, kernels, recipe, mode=mode, cache=place)
    assert epochs(loader, 3) == epochs(load(dataset, "cpu", recipe, mode=mode), 3)
    assert loader.timings().cached == 4
    assert not loader.timings().pillow_files


@pytest.mark.parametrize("place", PLACES)
def test_later_epochs_neither_read_nor_search(kernels, folder, place, chained, bytes_read):
    expected = epochs(load(folder, "cpu"), 3)
    loader = load(folder, kernels, cache=place)
    assert contents(loader) == expected[0]
    chained.clear(), bytes_read.clear()
    assert epochs(loader, 2) == expected[1:]
    assert "gather" in chained
    assert not {"unstuff", "find_mcus", "keep"} & set(chained)
    assert not bytes_read
    assert "from the cache: 24" in str(loader.timings())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("budget", "kept"), [(0, [0]), (100, [0]), (40_000, range(2, 9)), (1e9, [12])])
def test_what_does_not_fit_is_read_as_before(kernels, folder, monkeypatch, place, budget, kept):
    monkeypatch.setattr(cache, "FIRST_SLAB_BYTES", 9000)
    loader = load(folder, kernels, cache=place, cache_bytes=budget)
    assert epochs(loader, 2) == epochs(load(folder, "cpu"), 2)
    assert loader.timings().cached in kept
    assert loader._engine.cache.size <= budget


@pytest.mark.parametrize(("method", "answer"), [("reserve", None), ("free_memory", 1 << 30)])
def test_memory_that_runs_out_ends_the_cache_and_not_the_run(kernels, folder, monkeypatch, method, answer):
    loader = load(folder, kernels, cache="device")
    monkeypatch.setattr(type(loader._engine.gpu), method, lambda *arguments: answer)
    assert epochs(loader, 2) == epochs(load(folder, "cpu"), 2)
    assert not loader.timings().cached


@pytest.mark.gpu
def test_a_slab_that_cannot_be_had_leaves_the_gpu_usable(folder):
    loader = load(folder, "cuda")
    assert loader._engine.gpu.reserve(1 << 48, on_host=True) is None
    assert loader._engine.gpu.reserve(1 << 48, on_host=False) is None
    assert contents(loader) == contents(load(folder, "cpu"))


@pytest.mark.parametrize("place", PLACES)
def test_other_formats_and_bad_files_among_them(device, place):
    cut, closed = photos(1)[0][0][:-900], photos(1)[0][0][:-900] + b"\xff\xd9"
    dataset = [*samples.pairs(range(20)), (cut, 20), (closed, 21), (b"", 22), (textured(9, 9), 23)]
    loader, plain = (load(dataset, d, on_error="skip", cache=c) for d, c in [(device, place), ("cpu", None)])
    assert epochs(loader, 4) == epochs(plain, 4)
    assert sorted(loader.skipped) == sorted(plain.skipped)
    assert (loader.timings().cached >= 3 * 18) == (device != "cpu")


def test_a_block_that_overflows_in_a_later_crop_goes_to_pillow(kernels):
    image = Image.new("L", (400, 16), 128)
    image.paste(textured(16, 16).convert("L").point(lambda level: level // 128 * 255), (384, 0))
    segments, scan = take_apart(jpeg(image, "grey", quality=100))
    find(segments, DQT)[1:] = b"\x09" * 64
    dataset, recipe = [(assemble(segments, scan), 0)], [ops.RandomCrop((16, 370))]
    loader = load(dataset, kernels, recipe, cache="host", seed=2)
    first = contents(loader)
    assert not loader.timings().pillow_files
    assert [first, *epochs(loader, 5)] == epochs(load(dataset, "cpu", recipe, seed=2), 6)
    assert loader.timings().pillow_files


def test_a_dataset_that_gives_other_images_in_each_epoch(kernels, folder):
    segments, scan = take_apart(data := photos(1)[0][0])
    find(segments, DQT)[1] += 5  # another image of the same length
    for first, second in [(data, assemble(segments, scan)), (folder.name(0), folder.name(1))]:
        dataset = [(first, 0)]
        loader = load(dataset, kernels, [ops.CenterCrop(30)], cache="host")
        before = contents(loader)
        dataset[:] = [(second, 0), (first, 1)]
        loader.set_epoch(0)
        assert contents(loader) == contents(load(dataset, "cpu", [ops.CenterCrop(30)])) != before


def test_a_sample_that_comes_many_times_is_kept_once(kernels, monkeypatch):
    monkeypatch.setattr(cache, "FIRST_SLAB_BYTES", 1)
    dataset, options = photos(2), {"sampler": [0, 1] * 20, "shuffle": False}
    loader = load(dataset, kernels, cache="device", **options)
    assert epochs(loader, 2) == epochs(load(dataset, "cpu", **options), 2)
    assert loader._engine.cache.size < 4 * sum(len(data) for data, _ in dataset)


def test_passes_that_stop_early_or_overlap(kernels, folder):
    loader, expected = load(folder, kernels, cache="host", batch_size=2), load(folder, "cpu", batch_size=2)
    for _ in range(2):
        assert contents([next(iter(loader))]) == contents([next(iter(expected))])
    for both, wanted in zip(
        zip(loader, loader, strict=True), zip(expected, expected, strict=True), strict=True
    ):
        assert contents(both) == contents(wanted)


def test_masks_follow_cached_images(kernels, tmp_path):
    for name in "images", "masks":
        (tmp_path / name).mkdir()
    for data, n in photos(6):
        (tmp_path / "images" / f"{n}.jpg").write_bytes(data)
        textured(90, 90 + n).convert("L").save(tmp_path / "masks" / f"{n}.png")
    dataset = datasets.Segmentation(tmp_path / "images", tmp_path / "masks")
    loader = load(dataset, kernels, cache="device")
    assert epochs(loader, 2) == epochs(load(dataset, "cpu"), 2)
    assert loader.timings().cached == 6


@pytest.mark.parametrize("place", PLACES)
def test_its_memory_goes_with_the_loader(kernels, folder, place):
    loader = load(folder, kernels, cache=place)
    contents(loader)
    slab = weakref.ref(loader._engine.cache._slabs[0])
    del loader
    samples.wait_until(lambda: slab() is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": True}, "cache must be 'host', 'device' or None"),
        ({"cache_bytes": 10}, "Pass cache='host'"),
        ({"cache": "host", "cache_bytes": -1}, "number of bytes"),
        ({"cache": "host", "cache_bytes": "20GB"}, "number of bytes"),
        ({"decoder": "nvjpeg"}, "decoder must be"),
        ({"cache": "host", "decoder": "dali"}, "DALI cannot read"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        wf.Loader([], **options)


def test_host_caches_without_cache_bytes_share_one_budget(kernels, monkeypatch):
    monkeypatch.setattr(cache, "_default_host_caches", set())
    loaders = [load(photos(12), kernels, cache="host") for _ in range(2)]
    monkeypatch.setattr(host, "get_memory_share", lambda: cache.SHARE * cache.FIRST_SLAB_BYTES)
    for loader in loaders:
        epochs(loader, 2)
    assert [loader.timings().cached for loader in loaders] == [12, 0]
