"""What becomes of the other batches of a bundle, and of its cache claims, when one part of it fails."""

import pytest
import torch
from images import jpeg, textured
from samples import CROP, check, pairs

import warpfeed as wf
from warpfeed import flights, ops, output
from warpfeed.ops.cuda.work import Work

SAMPLE_COUNT = 40


def make_loader(device, dataset=None, transforms=CROP, **options):
    dataset = pairs(range(SAMPLE_COUNT)) if dataset is None else dataset
    return wf.Loader(dataset, transforms, batch_size=2, dtype=torch.uint8, device=device, **options)


def collect_until_error(loader, error_type):
    batches = []
    with pytest.raises(error_type):
        batches.extend(loader)
    return check(batches)


def fail_batch_groups(monkeypatch, error):
    """Make each bundle of several batches raise `error`. Return a list of all bundles' batch counts."""
    batch_counts, finish = [], flights.Flights.finish

    def finish_or_raise(self, job):
        batch_counts.append(len(job.bundle.batch_sizes))
        if batch_counts[-1] > 1:
            raise error
        return finish(self, job)

    monkeypatch.setattr(flights.Flights, "finish", finish_or_raise)
    return batch_counts


@pytest.mark.parametrize("error_type", [NameError, KeyError, RuntimeError, TypeError])
def test_an_unexpected_error_is_raised_without_a_retry(kernels, monkeypatch, error_type):
    batch_counts = fail_batch_groups(monkeypatch, error_type())
    collect_until_error(make_loader(kernels), error_type)
    assert batch_counts[-1] > 1


def test_an_error_that_a_retry_does_not_repeat_is_still_raised(kernels, monkeypatch):
    fail_batch_groups(monkeypatch, ValueError())
    collect_until_error(make_loader(kernels), ValueError)


def test_batches_that_do_not_fit_in_memory_together_come_one_at_a_time(kernels, monkeypatch):
    batch_counts = fail_batch_groups(monkeypatch, torch.OutOfMemoryError())
    assert check(make_loader(kernels)) == list(range(SAMPLE_COUNT))
    assert max(batch_counts) > 1


@pytest.mark.parametrize("bad_index", [30, 39])
def test_batches_before_a_bad_file_come(device, bad_index):
    dataset = pairs(range(SAMPLE_COUNT))
    dataset[bad_index] = b"no image", bad_index
    assert collect_until_error(make_loader(device, dataset), wf.ImageError) == list(range(bad_index // 2 * 2))


@pytest.mark.parametrize("bad_index", [30, 39])
def test_batches_before_an_error_of_the_dataset_come(device, bad_index):
    class Failing(list):
        def __getitem__(self, index):
            if index == bad_index:
                raise KeyError(index)
            return super().__getitem__(index)

    loader = make_loader(device, Failing(pairs(range(SAMPLE_COUNT))))
    assert collect_until_error(loader, KeyError) == list(range(bad_index // 2 * 2))


def test_batches_before_an_error_of_a_lambda_come_once(device):
    calls = iter(range(17))
    transforms = [*CROP, ops.Lambda(lambda images: images + 0 // (16 - next(calls)))]
    assert collect_until_error(make_loader(device, transforms=transforms), ZeroDivisionError) == list(
        range(32)
    )


@pytest.mark.parametrize("failure", ["overgrown", "out of memory", "split launch"])
def test_an_abandoned_launch_leaves_the_cache_as_it_would_have_been(kernels, monkeypatch, failure):
    dataset = [(jpeg(textured(16, 16 + index % 3, index)), index) for index in range(SAMPLE_COUNT)]
    options = {"dataset": dataset, "transforms": [], "cache": "host", "cache_bytes": 100_000}

    def count_cached_files():
        loader = make_loader(kernels, **options)
        _, batches = list(loader), list(loader)
        torch.testing.assert_close(batches, list(make_loader("cpu", **options)), check_device=False)
        return loader.timings().cached

    def start_once_failing(work, lane, start=Work.start, calls=iter(range(1000))):  # noqa: B008
        if next(calls) == 6:
            raise torch.OutOfMemoryError
        start(work, lane)

    expected = count_cached_files()
    patches = {
        "overgrown": (output, "MOST_BYTES", 1),
        "out of memory": (Work, "start", start_once_failing),
        "split launch": (flights, "LANE_BYTES", 1),
    }
    monkeypatch.setattr(*patches[failure])
    assert count_cached_files() == expected > 20
