"""Samplers, ranks and saved state."""

import json
import pickle
import random
import subprocess
import sys
from collections import Counter
from itertools import chain, count, cycle, islice
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from samples import AUGMENT, checked_labels, contents, members, pairs, picture, write_folder, write_tar
from torch.utils import data

import warpfeed as wf
from warpfeed import ranks

DATASET = pairs(range(23))
STATE_FIXTURES = Path(__file__).parent / "fixtures/loader-states"


class Shuffler:
    """A batch sampler as people write them."""

    def __iter__(self):
        order = random.sample(range(23), 23)
        return iter([order[:2], order[2:9], order[9:10], order[10:]])

    def __len__(self):
        return 4


ORDERS = {
    "own": lambda: {"shuffle": True, "batch_size": 4},
    "random": lambda: {"sampler": data.RandomSampler(DATASET), "batch_size": 4},
    "generator": lambda: {
        "sampler": data.RandomSampler(DATASET, generator=torch.Generator()),
        "batch_size": 4,
    },
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(23), 20), "batch_size": 4},
    "distributed": lambda: {"sampler": data.DistributedSampler(DATASET, 2, 1), "batch_size": 3},
    "batches": lambda: {"batch_sampler": Shuffler()},
}


def make(dataset=DATASET, **options):
    return wf.Loader(
        dataset, AUGMENT, **{"device": "cpu", "dtype": torch.uint8, "return_index": True} | options
    )


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 5, "drop_last": True},
        {"batch_size": 2, "sampler": [7, 7, -1, 3, 0]},
        {"batch_size": 2, "sampler": torch.tensor([7, 2, 5]), "drop_last": True},
        {"batch_sampler": [[4], [9, 1, 2], [3, 3]]},
    ],
)
def test_what_scripts_expect_of_a_dataloader(device, options):
    ours, theirs = make(device=device, **options), data.DataLoader(DATASET, **options)
    assert (len(ours), ours.batch_size, ours.drop_last) == (len(theirs), theirs.batch_size, theirs.drop_last)
    assert ours.dataset is DATASET
    assert (list(ours.sampler), list(ours.batch_sampler)) == (
        list(theirs.sampler),
        list(theirs.batch_sampler),
    )
    for (_, labels, indices), (_, expected) in zip(ours, theirs, strict=True):
        assert labels.tolist() == indices.tolist() == expected.tolist()


def test_the_loaders_own_sampler_tells_the_next_pass():
    loader = make(batch_size=4, shuffle=True)
    loader.sampler.set_epoch(3)
    expected = list(loader.batch_sampler)
    assert [indices.tolist() for *_, indices in loader] == expected != list(loader.batch_sampler)
    assert loader.batch_sampler.sampler.epoch == 4


def test_an_endless_sampler(device):
    batches = make(sampler=(n % 23 for n in count()), batch_size=10, device=device)
    assert [indices[0] for *_, indices in islice(batches, 4)] == [0, 10, 20, 7]


def test_ranks_draw_differently_under_a_sampler():
    same = [(picture(0), 0)] * 8
    first, second = (
        contents(make(same, sampler=data.DistributedSampler(same, 2, rank), seed=0)) for rank in (0, 1)
    )
    assert len({str(images) for images, *_ in first + second}) == 8


def test_a_sampler_leaves_the_global_generators_alone():
    loader = make(**ORDERS["batches"](), seed=0)
    before = random.getstate(), torch.get_rng_state().tolist()
    list(loader)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@given(
    total=st.integers(0, 70),
    world=st.integers(1, 9),
    size=st.integers(1, 12),
    shuffle=st.booleans(),
    drop=st.booleans(),
    even=st.sampled_from([None, True, False]),
)
@example(total=21, world=8, size=2, shuffle=False, drop=False, even=None)
@example(total=101, world=2, size=1, shuffle=False, drop=False, even=None)
@example(total=101, world=2, size=1, shuffle=False, drop=False, even=False)
@example(total=3, world=4, size=2, shuffle=False, drop=False, even=True)
def test_ranks_share_the_samples_and_keep_in_step(total, world, size, shuffle, drop, even):
    options = {"batch_size": size, "shuffle": shuffle, "drop_last": drop, "even_batches": even}
    max_steps = -(-total // (world * size))
    if even is None and not (shuffle or drop) and max_steps * world > total:
        with pytest.raises(ValueError, match=r"even_batches=True.*even_batches=False"):
            make(range(total), distributed=(0, world), **options)
        return
    loaders = [make(range(total), distributed=(rank, world), **options) for rank in range(world)]
    epochs = [list(loader.batch_sampler) for loader in loaders]
    steps, seen = {len(epoch) for epoch in epochs}, Counter(chain(*chain(*epochs)))
    assert steps == set(map(len, loaders))
    assert all(size >= len(batch) >= (size if drop else 1) for batch in chain(*epochs))
    assert len(steps) == 1 or even is False
    if drop:
        assert seen.total() == len(seen) == total // (world * size) * world * size
        return
    assert set(seen) == set(range(total))
    if even and world > 1:
        gathered = [index for step in zip(*epochs, strict=True) for batch in step for index in batch]
        assert len(gathered) == max_steps * world * size
        assert gathered == list(islice(cycle(gathered[:total] if shuffle else range(total)), len(gathered)))
    else:
        assert seen.total() == total + (-total % world if shuffle and even is None else 0)


@pytest.mark.parametrize(
    "options", [{"distributed": (0, 2)}, {"sampler": data.DistributedSampler(range(4), 2, 0, False)}]
)
def test_a_rank_yields_an_empty_batch_for_a_step_without_valid_rows(device, options):
    dataset = [(b"invalid", 0), *pairs(range(1, 4))]
    batches = list(make(dataset, device=device, on_error="skip", **options))
    assert [(images.shape, labels.tolist()) for images, labels, _ in batches] == [
        ((0, 3, 8, 8), []),
        ((1, 3, 8, 8), [2]),
    ]
    assert batches[0][1].dtype == torch.int64


def test_the_number_of_ranks_does_not_change_a_steps_samples_or_draws():
    def steps(world):
        loaders = (
            make(batch_size=6 // world, shuffle=True, drop_last=True, distributed=(r, world))
            for r in range(world)
        )
        return [
            sorted(chain(*(zip(*batch, strict=True) for batch in step)))
            for step in zip(*map(contents, loaders), strict=True)
        ]

    assert steps(1) == steps(2) == steps(3)


def test_ranks_do_not_read_the_same_samples_by_accident(monkeypatch):
    early = make()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(make(distributed=True))
    monkeypatch.setattr(ranks, "in_group", lambda: ranks.Ranks(1, 2))
    for attempt in make, lambda: list(early):
        with pytest.raises(ValueError, match="distributed=False"):
            attempt()
    assert (len(make(distributed=False)), len(make(sampler=[1]))) == (23, 1)


@pytest.mark.parametrize("world_size", [2, 4])
def test_real_processes_over_gloo(tmp_path, world_size):
    for name, numbers in (
        ("one/0", range(21)),
        ("three/0", range(2)),
        ("three/1", range(2, 15)),
        ("three/2", range(15, 21)),
    ):
        write_tar(tmp_path / f"{name}.tar", members(numbers))
    for number in range(41):
        (tmp_path / f"tree/{number:02}").mkdir(parents=True)
        bad = {5: b"", 17: b"text", 30: picture(30)[:-40]}
        (tmp_path / f"tree/{number:02}/a.jpg").write_bytes(bad.get(number, picture(number)))
    script = Path(__file__).with_name("rank.py")
    processes = [
        subprocess.Popen(
            [sys.executable, script, str(rank), str(world_size)], cwd=tmp_path, stdout=subprocess.PIPE
        )
        for rank in range(world_size)
    ]
    reports = [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]

    def labels(name):
        assert len({len(report[name]) for report in reports}) == 1
        return sorted(label for report in reports for batch in report[name] for label in batch)

    assert labels("validation") == list(range(21))
    assert set(labels("one")) == set(labels("three")) == set(range(21))
    assert set(labels("skipping")) == set(range(41)) - {5, 17, 30}
    assert {index for report in reports for index in report["skipped"]} == {5, 17, 30}
    for name in "extra_pass", "extra_sampler_pass":
        assert all("samples overlap" in report[name] for report in reports)
    for name in "sharded", "sharded_resumed", "after_extra_pass", "after_extra_sampler_pass", "fixed_epoch":
        assert labels(name) == list(range(48))
    assert len({str(report["weighted_same_seed"]) for report in reports}) == 1
    assert len({str(report["weighted"]) for report in reports}) == world_size
    assert all(report["weighted_resumed"] == report["weighted"] for report in reports)
    assert all("same seed" in report["seed_per_rank"] for report in reports)
    assert all(report["resumed"] and "rank 1 has 2 samples" in report["unequal"] for report in reports)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("step", [0, 2, None])  # None: after the last batch
def test_state_resumes_exactly(device, order, step):
    first, second = (make(device=device, **ORDERS[order]()) for _ in range(2))
    earlier = contents(first)
    batches = iter(first)
    list(islice(batches, len(first) if step is None else step))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == first.state_dict()
    iter(second)  # unused, as frameworks do
    second.set_epoch(1)
    assert contents(second) == contents(batches)
    assert second.state_dict() == first.state_dict()
    assert contents(second) == contents(first) != earlier


def test_state_at_step_25_of_epoch_2_resumes_in_a_new_process(kernels, tmp_path):
    dataset = pairs(range(120))
    loader = make(dataset, batch_size=3, shuffle=True, device=kernels)
    loader.set_epoch(2)
    batches = iter(loader)
    list(islice(batches, 25))
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    program = f"""
import torch, test_order as test
loader = test.make(test.pairs(range(120)), batch_size=3, shuffle=True)
loader.load_state_dict(torch.load({str(tmp_path / "state.pt")!r}))
print(test.contents(loader))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent, timeout=120)
    assert json.loads(output) == contents(batches)


def test_state_after_a_break_and_another_epoch():
    loader, other = (make(batch_size=4, shuffle=True) for _ in range(2))
    for _ in loader:
        break
    state = loader.state_dict()
    assert (state["epoch"], state["step"]) == (0, 1)
    other.load_state_dict(state)
    other.sampler.set_epoch(1)
    assert contents(other) == contents(loader)


def test_a_state_of_version_1():
    """Its samples and pixels are what this version gave, and must never change."""
    state = {"version": 1, "seed": 7, "epoch": 2, "step": 4, "samples": 23, "batch_size": 2}
    state |= {"world_size": 2, "shuffle": True, "cache_size": None}
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).expand(23, -1, -1)
    loader = make(wf.datasets.Arrays(ramp), batch_size=2, shuffle=True, distributed=(1, 2))
    loader.load_state_dict(state)
    assert [(indices.tolist(), images[:, 0, 0, 0].tolist()) for images, _, indices in loader] == [
        ([7, 14], [22, 21]),
        ([0, 12], [9, 51]),
    ]

    for change, message in [
        ({"samples": 24}, "samples=24, but this loader has 23"),
        ({"world_size": 8, "step": 0}, "world_size=8"),
        ({"batch_size": 4}, r"batch_size=4.*set_epoch\(2\)"),
        ({"version": 3}, "format version 3"),
        ({"step": -1}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state | change)
    loader.load_state_dict(state | {"batch_size": 4, "step": 0})
    assert len(list(loader)) == 6


@pytest.mark.parametrize("path", sorted(STATE_FIXTURES.glob("*.json")), ids=lambda path: path.stem)
def test_stored_states_resume_with_the_batches_that_their_version_gave(path):
    fixture = json.loads(path.read_text())
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).expand(23, -1, -1)
    loader = make(wf.datasets.Arrays(ramp), **ORDERS[fixture["order"]]())
    loader.load_state_dict(fixture["state"])
    assert [[indices.tolist(), images[:, 0, 0, 0].tolist()] for images, _, indices in loader] == fixture[
        "batches"
    ]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: data.Subset(dataset, [2, 0, 1])])
def test_a_state_requires_the_same_samples_but_not_the_same_directory(tmp_path, wrap):
    for name, numbers in ("saved", range(4)), ("copy", range(4)), ("other", range(1, 5)):
        write_folder(tmp_path / name, numbers)
    saved, copy, other = (
        make(wrap(wf.datasets.ImageFolder(tmp_path / name))) for name in ("saved", "copy", "other")
    )
    copy.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="another dataset"):
        other.load_state_dict(saved.state_dict())


def test_a_state_requires_the_same_subset():
    with pytest.raises(ValueError, match="another dataset"):
        make(data.Subset(DATASET, [0, 1])).load_state_dict(make(data.Subset(DATASET, [0, 2])).state_dict())


@pytest.mark.parametrize("order", ORDERS)
def test_a_loader_that_has_run_can_be_pickled(device, order):
    loader = make(device=device, **ORDERS[order]())
    list(loader)
    assert contents(pickle.loads(pickle.dumps(loader))) == contents(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "even_batches": True}, "A sampler decides"),
        ({"sampler": [0], "shuffle": True}, "A sampler decides"),
        ({"sampler": [0], "distributed": True}, "A sampler decides"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "takes the place"),
        ({"batch_sampler": [[]]}, "empty batch"),
        ({"sampler": [23]}, "Index 23 is outside"),
        ({"sampler": ["owl"]}, "must be integers"),
        ({"distributed": (2, 2)}, "rank must be"),
        ({"distributed": 2}, "must be True, False or"),
        ({"on_error": "ignore"}, "on_error must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        checked_labels(DATASET, **{"batch_size": 1} | options)
