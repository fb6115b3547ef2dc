"""Bundles grow only where that pays and memory is ample, settle early, and never change a batch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from images import jpeg, textured
from samples import AUGMENT, epochs, pairs

import warpfeed as wf
from warpfeed import bundler, flights
from warpfeed.bundler import CHANCES, PATIENCE, Bundler
from warpfeed.offline import sweep
from warpfeed.ops.digests import Digest
from warpfeed.timings import Timings


class Paced:
    """A bundler, and made-up bundles that spend most of their time in one phase each."""

    def __init__(self, free_gib=70):
        self.own, self.timings = Bundler(SimpleNamespace(free_memory=lambda: free_gib << 30)), Timings()

    def scale_after(self, phases, file_bytes=1000, cached=False, slow=1.0, sets_size=True, digest=None):
        for phase in phases:
            self.timings.planning += 1
            vars(self.timings)[phase] += 3
            count = self.own.scale * bundler.BUNDLE_IMAGES
            bundle = SimpleNamespace(
                recipe=SimpleNamespace(sets_size=sets_size, digest=digest),
                lengths=np.full(count, file_bytes),
                cached=np.full(count, cached),
                pillow_reasons=range(int(slow * count)),
            )
            self.own.pace(bundle, self.timings)
        return self.own.scale


@pytest.mark.parametrize(
    ("phases", "free_gib", "scale"),
    [
        (["planning"] * (PATIENCE - 1), 70, 1),
        (["planning"] * PATIENCE, 70, 2),
        (["planning"] * 9 * PATIENCE, 70, 4),
        (["planning"] * 9 * PATIENCE, 20, 2),
        (["planning"] * 9 * PATIENCE, 10, 1),
        (["planning", "planning", "consumer"] * 9 * PATIENCE, 70, 1),
        (["reading", "pillow", "gpu"] * 9 * PATIENCE, 70, 1),
        (["planning", "gpu"] * 9 * PATIENCE, 70, 2),
        (["planning"] * 2 * PATIENCE + ["gpu"] * 9 * PATIENCE, 70, 4),
        (["planning"] * 2 * PATIENCE + ["consumer"] * PATIENCE, 70, 1),
    ],
)
def test_the_scale_follows_what_the_planner_waits_for(phases, free_gib, scale):
    assert Paced(free_gib).scale_after(phases) == scale


@pytest.mark.parametrize(
    ("phase", "bundles", "scale"),
    [
        ("planning", {"file_bytes": 30_000}, 4),
        ("planning", {"file_bytes": 110_000}, 2),
        ("planning", {"file_bytes": 10**6}, 1),
        ("planning", {"file_bytes": 10**6, "cached": True}, 4),
        ("planning", {"sets_size": False}, 1),
        ("planning", {"sets_size": False, "digest": Digest()}, 4),
        ("pillow", {"slow": 0.05}, 2),
        ("pillow", {"slow": 0.5}, 1),
    ],
)
def test_the_scale_follows_what_the_bundles_hold(phase, bundles, scale):
    assert Paced().scale_after([phase] * 9 * PATIENCE, **bundles) == scale


def test_bundles_grow_only_early_and_once_more_when_a_cache_serves_them():
    paced = Paced()
    assert paced.scale_after(["reading"] * CHANCES + ["planning"] * 9 * PATIENCE) == 1
    assert paced.scale_after(["planning"] * 9 * PATIENCE, cached=True) == 4
    assert paced.scale_after(["consumer"] * CHANCES + ["planning"] * 9 * PATIENCE, cached=True) == 1


@pytest.fixture
def growing(monkeypatch):
    """Doubles the scale after each bundle, and gets the number of its batches."""
    counts = []

    def pace(own, bundle, timings):
        own.scale = min(2 * own.scale, 4)
        counts.append(len(bundle.batch_sizes))

    monkeypatch.setattr(Bundler, "pace", pace)
    return counts


@pytest.mark.parametrize("cache", [None, "device"])
def test_batches_are_the_same_at_every_scale(kernels, monkeypatch, growing, cache):
    monkeypatch.setattr(bundler, "BUNDLE_IMAGES", 4)
    dataset = pairs(n for n in range(90) if n % 9 != 4)
    loader, plain = (
        wf.Loader(dataset, AUGMENT, batch_size=3, shuffle=True, seed=0, dtype=torch.uint8, **options)
        for options in [{"device": kernels, "cache": cache}, {"device": "cpu"}]
    )
    assert epochs(loader, 3) == epochs(plain, 3)
    assert max(growing) > 1


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_the_memory_for_decoding_grows_with_the_scale(kernels, monkeypatch, chain_bytes, scale):
    limit = 300_000
    monkeypatch.setattr(flights, "LANE_BYTES", limit)
    monkeypatch.setattr(Bundler, "pace", lambda own, *_: setattr(own, "scale", scale))
    loader = wf.Loader([(jpeg(textured(120, 120)), 0)] * 64, AUGMENT, batch_size=64, seed=0, device=kernels)
    epochs(loader, 2)
    assert scale * limit / 2 < max(chain_bytes) <= scale * limit


def test_offline_results_are_the_same_at_every_scale(kernels, monkeypatch, growing, tmp_path):
    monkeypatch.setattr(sweep, "DIGESTED_BATCH", (1 << 20, 3))
    dataset = [(b"" if n % 20 == 7 else file, label) for n, (file, label) in enumerate(pairs(range(90)))]

    def results(out):
        options = {"device": kernels, "on_error": "skip"}
        wf.preprocess(dataset, [], out, format="jpeg", shard_size=40, **options)
        files = [path.read_bytes() for path in sorted(out.glob("*.tar"))]
        return files, wf.stats(dataset, **options), wf.check(dataset, device=kernels)

    grown = results(tmp_path / "grown")
    assert max(growing) == 4
    monkeypatch.setattr(Bundler, "pace", lambda *_: None)
    assert grown == results(tmp_path / "plain")
