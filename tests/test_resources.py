"""Helper processes, memory ceilings, timings, and what a loader leaves behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import chain

import numpy as np
import psutil
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, exif, jpeg, textured
from PIL import Image, ImageFile
from samples import AUGMENT, CROP, contents, pairs, wait_until

import warpfeed as wf
from warpfeed import bundler, canvas, fallback, flights, helpers, ops, output
from warpfeed.ops.cuda import gpu, pinned

PNGS = [(encode(textured(20 + n % 3, 30, n), "PNG"), n) for n in range(30)]


@pytest.fixture(autouse=True)
def eager_helpers(monkeypatch):
    monkeypatch.setattr(helpers, "FILES_WITHOUT", 0)


def children():
    return {child.pid for child in psutil.Process().children()}


def traces():
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("warpfeed")}
    return threads | children() | set(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("budget", [1, 1 << 20])
def test_helpers_give_pillows_pixels(kernels, fallbacks, monkeypatch, mode, budget):
    monkeypatch.setattr(fallback, "TASK_PIXEL_BYTES", budget)
    monkeypatch.setattr(fallback, "AHEAD_PIXEL_BYTES", budget)
    image = textured(37, 45)
    files = [encode(image, format, exif=exif(6)) for format in ("PNG", "WEBP", "TIFF", "AVIF", "JPEG")]
    files += [encode(image, progressive=True), jpeg(image)[:-200] + b"\xff\xd9", jpeg(textured(99, 99))]
    files += [encode(Image.fromarray(np.arange(65536, dtype=np.uint16).reshape(256, 256)), "PNG")]
    loader = wf.Loader(
        [(file, 0) for file in files * 3], batch_size=9, device=kernels, dtype=torch.uint8, mode=mode
    )
    for decoded, file in zip(chain(*(images for images, _ in loader)), files * 3, strict=True):
        reference.assert_equal(decoded, reference.decode(file, mode))
    assert not fallbacks
    reasons = {"PNG": 6, "WEBP": 3, "TIFF": 3, "AVIF": 3, "progressive JPEG": 3, "unusual or damaged JPEG": 3}
    assert loader.timings().pillow_files == reasons


def test_the_users_pillow_settings_hold_with_helpers(kernels, monkeypatch):
    cut = [PNGS[1][0], PNGS[0][0][:-300]]
    with pytest.raises(wf.ImageError, match=r"item 1: .*truncated"):
        wf.decode(cut, device=kernels)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    reference.assert_equal(wf.decode(cut, device=kernels)[1], reference.decode(cut[1]))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with pytest.warns(Image.DecompressionBombWarning):
        wf.decode(cut[:1], device=kernels)


def test_helpers_serve_the_next_epoch_and_may_die(kernels, monkeypatch):
    before, expected = children(), contents(wf.Loader(PNGS, CROP, batch_size=4, device="cpu"))
    loader = wf.Loader(PNGS, CROP, batch_size=4, device=kernels)
    assert contents(loader) == expected
    assert children() - before
    for pid in children() - before:
        os.kill(pid, signal.SIGKILL)
    assert contents(loader) == expected
    monkeypatch.setattr(sys, "executable", "/nowhere")
    assert contents(wf.Loader(PNGS, CROP, batch_size=4, device=kernels)) == expected


@pytest.mark.parametrize("end", ["break", "exception", "bad file", "epoch"])
def test_nothing_is_left_behind(device, end):
    def run():
        loader = wf.Loader([*PNGS, (b"", 0), *PNGS] if end == "bad file" else PNGS, CROP, device=device)
        with suppress(ZeroDivisionError, wf.ImageError):
            for step, _ in enumerate(loader):
                assert step or any(isinstance(trace, threading.Thread) for trace in traces())
                if step == 3 and end == "break":
                    break
                assert 1 / (step != 3 or end != "exception")
        return None if end == "epoch" else loader

    list(wf.Loader(PNGS[:1], CROP, device=device))
    gc.collect()
    before = traces()
    gc.disable()  # counting references must do
    try:
        kept = run()
        wait_until(lambda: traces() <= before)
    finally:
        gc.enable()
    assert (kept is None) == (end == "epoch")


@pytest.mark.parametrize("end", ["exit", "interrupt"])
def test_a_process_ends_promptly_in_mid_epoch(end):
    program = f"""
import time, numpy, warpfeed as wf
started = False
class Slow:
    def __len__(self): return 100_000
    def __getitem__(self, index):
        time.sleep(0.1 * started)
        return numpy.zeros((8, 8), "uint8"), 0
batches = iter(wf.Loader(Slow(), [wf.ops.CenterCrop(8)], batch_size=1000))
next(batches)
started = True
print(1, flush=True)
{"list(batches)" if end == "interrupt" else ""}
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", program], **pipes) as process:
        assert process.stdout.readline() == "1\n"
        if end == "interrupt":
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=30)[1]  # one batch would take 100 seconds
    if end == "interrupt":
        assert errors.endswith("KeyboardInterrupt\n")
    else:
        assert (process.returncode, errors) == (0, "")


def test_several_loaders_and_passes_at_once(kernels):
    dataset = pairs(range(30))
    cpu, first, second = (
        wf.Loader(dataset, AUGMENT, batch_size=4, seed=0, device=d) for d in ("cpu", kernels, kernels)
    )
    passes = zip(*zip(first, second, first, strict=True), strict=True)
    epochs = [contents(cpu), contents(cpu)]
    assert list(map(contents, passes)) == [epochs[n] for n in (0, 0, 1)]


def test_timings_account_for_a_slow_consumer(device):
    loader = wf.Loader(pairs(range(27)), CROP, batch_size=3, device=device)
    list(loader)
    before = loader.timings()
    for _ in loader:
        time.sleep(0.1)
    after = loader.timings()
    assert (before.images, after.images, after.pillow_files) == (27, 54, {"PNG": 6})
    assert after.consumer > before.consumer + 0.1
    assert min(after.reading, after.pillow, after.planning, after.stalled) > 0
    assert (after.gpu > 0) == (device != "cpu")
    assert "Files left to Pillow: 6 PNG" in str(after)


@given(st.lists(st.tuples(st.integers(0, 70_000), st.integers(0, 9)), max_size=60))
def test_pinned_pieces_never_overlap_and_stay_under_the_ceiling(monkeypatch, steps):
    for name, size in {"MAX_BYTES": 150_000, "SLAB_BYTES": 65_536, "FIRST_SLAB_BYTES": 16_384}.items():
        monkeypatch.setattr(pinned, name, size)
    memory, views = pinned.PinnedMemory(lambda size: np.empty(size, np.uint8)), {}
    for number, (size, slot) in enumerate(steps):
        views[slot] = number, memory.take(size)[size // 2 :].view(np.int8)  # a view alone keeps its piece
        views[slot][1][:] = number
        assert all((view == mark).all() for mark, view in views.values())
    assert memory.size <= 150_000
    views.clear()
    size = memory.size
    assert all(memory.take(16_384).base is not None for _ in range(20))
    assert memory.size == (size or 16_384)


@pytest.mark.parametrize(
    "recipe", [CROP, [ops.Resize(90), ops.Resize(60), *CROP], [ops.InstanceNorm(), *CROP]], ids=str
)
def test_large_images_go_through_in_parts(kernels, monkeypatch, chain_bytes, recipe):
    limit, waiting = 400_000, []
    monkeypatch.setattr(flights, "LANE_BYTES", limit)
    monkeypatch.setattr(canvas, "WAITING_BYTES", limit)
    reserve = output.Output.reserve

    def reserve_and_measure(self, *arguments):
        addresses = reserve(self, *arguments)
        waiting.append(sum(image.nbytes for view in self.views for image in view._loose.values()))
        return addresses

    sides = np.random.default_rng(0).integers(60, 130, (60, 2))
    dataset = [(encode(textured(*side), ["JPEG", "PNG"][n % 5 == 0]), n) for n, side in enumerate(sides)]
    [(expected, _)] = wf.Loader(dataset, recipe, batch_size=60, device="cpu")
    monkeypatch.setattr(output.Output, "reserve", reserve_and_measure)
    [(images, _)] = wf.Loader(dataset, recipe, batch_size=60, device=kernels)
    torch.testing.assert_close(images.cpu(), expected, rtol=0, atol=1e-4)
    assert max(chain_bytes) <= limit < sum(chain_bytes)
    assert max(waiting) <= (gpu.LANES + 2) * limit < 12 * sides.prod(axis=1).sum()


@pytest.mark.gpu
def test_huge_images_among_small_ones_stay_under_the_ceilings(monkeypatch):
    monkeypatch.setattr(bundler, "MAX_SCALE", 1)  # the ceilings grow with it, as timing decides
    huge = textured(700, 700).resize((8660, 5774))
    files = [jpeg(huge)] * 12 + [encode(huge, progressive=True)] + [jpeg(textured(200, 300))] * 600
    loader = wf.Loader(
        [(file, 0) for file in files], [ops.Resize(32), ops.CenterCrop(32)], batch_size=256, shuffle=True
    )
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert sum(len(images) for _ in range(20) for images, _ in loader) == 20 * len(files)
    assert torch.cuda.max_memory_allocated() - before < gpu.LANES * gpu.LANE_BYTES + (50 << 20)
    assert gpu.find_gpu(None).pinned_memory.size <= pinned.MAX_BYTES
