"""Sequences of passes, inspections and checkpoints on several ranks, against a model of an epoch."""

import json
import pickle
from itertools import chain, islice
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch.utils import data

import warpfeed as wf
from warpfeed import datasets

SAMPLE_COUNT, BATCH_SIZE = 36, 3
DATASET = datasets.Arrays(np.zeros((SAMPLE_COUNT, 2, 2), np.uint8), np.arange(SAMPLE_COUNT))


class ShardedBatches:
    """Deals the batches of a random order to the ranks in turn, as accelerate does."""

    def __init__(self, rank, world_size, generator=None):
        self.process_index, self.num_processes = rank, world_size
        self.batch_sampler = data.BatchSampler(
            data.RandomSampler(DATASET, generator=generator), BATCH_SIZE, False
        )

    def __iter__(self):
        return islice(self.batch_sampler, self.process_index, None, self.num_processes)

    def __len__(self):
        return len(self.batch_sampler) // self.num_processes


SHUFFLED_ORDERS = {
    "shuffled": lambda *ranks: {"batch_size": BATCH_SIZE, "distributed": ranks, "shuffle": True},
    "dealt": lambda *ranks: {
        "batch_size": BATCH_SIZE,
        "distributed": ranks,
        "shuffle": True,
        "even_batches": True,
    },
    "DistributedSampler": lambda rank, world_size: {
        "batch_size": BATCH_SIZE,
        "sampler": data.DistributedSampler(DATASET, world_size, rank),
    },
    "global generator": lambda *ranks: {"batch_sampler": ShardedBatches(*ranks)},
    "own generator": lambda *ranks: {
        "batch_sampler": ShardedBatches(*ranks, torch.Generator().manual_seed(3))
    },
}
ORDERS = SHUFFLED_ORDERS | {"in order": lambda *ranks: {"batch_size": BATCH_SIZE, "distributed": ranks}}


def make_loaders(order, world_size, seed=0):
    return [
        wf.Loader(DATASET, device="cpu", seed=seed, **ORDERS[order](rank, world_size))
        for rank in range(world_size)
    ]


def collect_indices(batches):
    return [index for _, targets in batches for index in targets.tolist()]


class TrainingRun(RuleBasedStateMachine):
    """The model is the list of samples that all ranks have trained on in the current pass.

    A pass may span checkpoints. It must end on all ranks at once, with each sample seen exactly once.
    """

    @initialize(order=st.sampled_from(list(ORDERS)), world_size=st.integers(1, 3))
    def create_loaders(self, order, world_size):
        self.order, self.loaders = order, make_loaders(order, world_size)
        self.checkpoint, self.last_epoch = None, 0
        self.has_equal_history = (
            True  # whether all ranks have left the same passes, so that they can share a state
        )
        self.start_over()

    @precondition(lambda self: self.iterators is None or not self.step_count)
    @rule()
    def create_iterators(self):
        self.iterators, self.step_count = [iter(loader) for loader in self.loaders], 0

    @rule(count=st.sampled_from([1, 2, 3, 20]))
    def take_steps(self, count):
        if self.iterators is None or (self.inspection_count and not self.step_count):
            self.create_iterators()
        for _ in range(count):
            batches = [next(iterator, None) for iterator in self.iterators]
            if None in batches:
                assert batches == [None] * len(batches)
                assert sorted(self.seen) == list(range(SAMPLE_COUNT))
                self.start_over()
                return
            self.seen += collect_indices(batches)
            self.step_count, self.inspection_count, self.is_new_epoch = self.step_count + 1, 0, False
            assert len(set(self.seen)) == len(self.seen)

    @precondition(lambda self: self.step_count > 1)
    @rule()
    def abandon_pass(self):
        self.start_over()
        self.has_left_pass, self.is_new_epoch = True, False

    @rule(on_sampler=st.booleans())
    def set_epoch(self, on_sampler):
        self.last_epoch += 100  # never the epoch of a loaded position
        for loader in self.loaders:
            (loader.sampler if on_sampler else loader).set_epoch(self.last_epoch)
        self.start_over()
        self.has_equal_history = True

    @precondition(lambda self: self.inspection_count < (3 if self.seen else 1))
    @rule(rank=st.integers(0, 2))
    def inspect_first_batch(self, rank):
        if self.step_count or len(self.seen) < SAMPLE_COUNT:
            next(iter(self.loaders[rank % len(self.loaders)]), None)
            self.inspection_count, self.has_left_pass = self.inspection_count + 1, True
            self.has_equal_history = self.has_equal_history and self.is_new_epoch

    @precondition(
        lambda self: self.step_count > 1 and len(self.seen) < SAMPLE_COUNT and not self.inspection_count
    )
    @rule(rank=st.integers(0, 2), count=st.sampled_from([2, 3, None]))
    def inspect_during_pass(self, rank, count):
        list(islice(self.loaders[rank % len(self.loaders)], count))
        self.inspection_count, self.has_equal_history = 3, False

    @precondition(lambda self: self.step_count or not self.has_left_pass)
    @rule(rank=st.integers(0, 2), is_shared=st.booleans())
    def save_states(self, rank, is_shared):
        states = [json.dumps(loader.state_dict()) for loader in self.loaders]
        if is_shared and self.has_equal_history:
            states = [states[rank % len(states)]] * len(states)
        self.checkpoint = states, list(self.seen), self.has_equal_history

    @precondition(lambda self: self.checkpoint)
    @rule(is_new_process=st.booleans())
    def load_states(self, is_new_process):
        states, seen, self.has_equal_history = self.checkpoint
        self.start_over()
        if is_new_process:
            self.loaders = make_loaders(self.order, len(states), seed=1)
        for loader, state in zip(self.loaders, states, strict=True):
            loader.load_state_dict(json.loads(state))
        self.seen = list(seen)

    def start_over(self):
        self.iterators, self.step_count, self.seen, self.inspection_count = None, 0, [], 0
        self.has_left_pass, self.is_new_epoch = False, True


TestTrainingRun = TrainingRun.TestCase
TestTrainingRun.settings = settings(stateful_step_count=25)


@pytest.mark.parametrize("order", SHUFFLED_ORDERS)
@pytest.mark.parametrize("inspected_batches", [1, 4])
def test_inspecting_one_rank_keeps_the_partition(order, inspected_batches):
    loaders, epochs = make_loaders(order, 2), []
    for _ in range(3):
        list(islice(loaders[0], inspected_batches))
        epochs.append([collect_indices(loader) for loader in loaders])
        assert sorted(chain(*epochs[-1])) == list(range(SAMPLE_COUNT))
    assert len({frozenset(first_rank) for first_rank, _ in epochs}) == 3


@pytest.mark.parametrize("order", SHUFFLED_ORDERS)
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("step_count", [1, 2])
def test_a_loop_that_always_breaks_gets_all_samples(order, world_size, step_count):
    loaders, seen = make_loaders(order, world_size), set()
    for _ in range(90 // world_size // step_count):
        indices = collect_indices(chain(*(islice(loader, step_count) for loader in loaders)))
        assert len(set(indices)) == len(indices)
        seen.update(indices)
    assert seen == set(range(SAMPLE_COUNT))


@pytest.mark.parametrize("world_size", [1, 2])
def test_zipped_passes_differ_and_move_on(world_size):
    loader = make_loaders("shuffled", world_size)[0]
    orders = [
        collect_indices(own) for _ in range(2) for own in zip(*zip(loader, loader, strict=False), strict=True)
    ]
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_retained_inspection_does_not_hold_the_saved_position(world_size):
    loader = make_loaders("shuffled", world_size)[0]
    loader.set_epoch(4)
    retained = iter(loader)
    first_batch = collect_indices([next(retained)])
    batches = iter(loader)
    assert collect_indices(islice(batches, 3))[:BATCH_SIZE] == first_batch
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (4, 3)
    list(batches)
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (5, 0)


def test_the_dataset_is_hashed_once_for_all_states_of_a_pass():
    dataset = datasets.Arrays(DATASET.images, DATASET.targets)
    loader = wf.Loader(dataset, batch_size=BATCH_SIZE, device="cpu")
    with mock.patch.object(dataset, "compute_identity", wraps=dataset.compute_identity) as compute_identity:
        identities = {loader.state_dict()["dataset"] for _ in loader}
    assert (identities, compute_identity.call_count) == ({DATASET.compute_identity().hex()}, 1)


def test_a_copy_of_a_running_loader_saves_its_own_position():
    [loader] = make_loaders("shuffled", 1)
    batches = iter(loader)
    list(islice(batches, 5))
    copied = pickle.loads(pickle.dumps(loader))
    assert copied.state_dict() == loader.state_dict()
    list(islice(copied, 2))
    assert (copied.state_dict()["epoch"], copied.state_dict()["step"]) == (1, 2)
