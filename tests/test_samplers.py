"""Users' samplers: their epochs, their generators and their errors, beside a DataLoader."""

import random
import threading
from itertools import islice

import lightning
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

import warpfeed as wf
from warpfeed import datasets, sampler_stream

DATASET = datasets.Arrays(np.zeros((40, 2, 2), np.uint8), np.arange(40))


class FunctionSampler(data.Sampler):
    def __init__(self, draw_order, generator=None):
        self.draw_order, self.generator, self.indices = draw_order, generator, list(range(40))

    def __iter__(self):
        return iter(self.draw_order(self))

    def __len__(self):
        return 40


class ReseedingSampler(FunctionSampler):
    """Reseeds its generator in `set_epoch`, and has an `epoch` attribute only if `shows_epoch`."""

    def __init__(self, shows_epoch):
        super().__init__(lambda self: self.generator.permutation(40), np.random.RandomState(0))
        self._attribute = "epoch" if shows_epoch else "_epoch"
        setattr(self, self._attribute, 0)

    def set_epoch(self, epoch):
        setattr(self, self._attribute, epoch)
        self.generator.seed(100 + epoch)


class EndlessSampler:
    def __iter__(self):
        while True:
            yield from np.random.permutation(40)


class BucketSampler:
    """Shuffles arrays within a dict, and replaces a tensor by a permutation of itself."""

    def __init__(self):
        self.buckets, self.bucket_order = dict(enumerate(np.arange(40).reshape(8, 5))), torch.arange(8)

    def __iter__(self):
        self.bucket_order = self.bucket_order[torch.randperm(8)]
        for key in self.bucket_order.tolist():
            np.random.shuffle(self.buckets[key])
            yield from self.buckets[key].tolist()


RANDOM_SAMPLERS = {
    "torch": lambda: data.RandomSampler(DATASET),
    "torch generator": lambda: data.RandomSampler(DATASET, generator=torch.Generator().manual_seed(1)),
    "subset": lambda: data.SubsetRandomSampler(range(40)),
    "global torch": lambda: FunctionSampler(lambda _: torch.randperm(40).tolist()),
    "global numpy": lambda: FunctionSampler(lambda _: np.random.permutation(40)),
    "global python": lambda: FunctionSampler(lambda _: random.sample(range(40), 40)),
    "numpy generator": lambda: FunctionSampler(
        lambda s: s.generator.permutation(40), np.random.default_rng()
    ),
    "python generator": lambda: FunctionSampler(lambda s: s.generator.sample(range(40), 40), random.Random()),
    "distributed": lambda: data.DistributedSampler(DATASET, 1, 0),
    "list in place": lambda: FunctionSampler(lambda s: random.shuffle(s.indices) or s.indices),
    "buckets in place": BucketSampler,
    "wrapped by Lightning": lambda: DistributedSamplerWrapper(
        data.RandomSampler(DATASET, generator=torch.Generator().manual_seed(1)), num_replicas=1, rank=0
    ),
}


def make_loader(sampler, **options):
    return wf.Loader(DATASET, **{"sampler": sampler, "batch_size": 4, "device": "cpu"} | options)


def collect_indices(batches):
    return [index for _, targets in batches for index in targets.tolist()]


def get_visible_state(sampler):
    generator = getattr(sampler, "generator", None)
    state = generator.get_state().tolist() if isinstance(generator, torch.Generator) else None
    global_states = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
    return repr(vars(sampler)), state, global_states


@pytest.mark.parametrize("name", RANDOM_SAMPLERS)
def test_loaders_that_share_a_sampler_resume_and_change_no_visible_state(name):
    sampler = RANDOM_SAMPLERS[name]()
    first, second = make_loader(sampler, seed=0), make_loader(sampler, seed=0)
    initial_state = get_visible_state(sampler)
    epochs = [collect_indices(first) for _ in range(2)]
    assert collect_indices(second) == epochs[0] != epochs[1]
    batches = iter(second)
    consumed = collect_indices(islice(batches, 3))
    assert get_visible_state(sampler) == initial_state

    resumed = make_loader(RANDOM_SAMPLERS[name](), seed=5)
    resumed.load_state_dict(second.state_dict())
    assert consumed + collect_indices(resumed) == epochs[1]
    assert collect_indices(resumed) == collect_indices(first)


@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: data.DistributedSampler(DATASET, 2, 1),
        lambda: ReseedingSampler(True),
        lambda: ReseedingSampler(False),
    ],
)
def test_indices_after_set_epoch_are_those_of_a_dataloader(make_sampler):
    sampler, reference = make_sampler(), make_sampler()
    loader = make_loader(sampler)
    for epoch in 0, 0, 5, 5, 1, 0:
        sampler.set_epoch(epoch)
        list(islice(loader, 2))
        sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert collect_indices(loader) == collect_indices(data.DataLoader(DATASET, 4, sampler=reference))


@pytest.mark.parametrize("create_generator", [random.Random, lambda _: random])
def test_the_order_that_set_epoch_shuffled_is_not_shuffled_again(create_generator):
    class ShufflingSampler(FunctionSampler):
        def set_epoch(self, epoch):
            self.epoch = epoch
            create_generator(epoch).shuffle(self.indices)

    sampler = ShufflingSampler(lambda self: self.indices)
    sampler.epoch = 0
    loader = make_loader(sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected = list(sampler)
        next(iter(loader))
        assert collect_indices(loader) == expected == list(sampler)


def test_generators_move_on_while_the_samplers_epoch_stays():
    sampler = RANDOM_SAMPLERS["wrapped by Lightning"]()
    loader = make_loader(sampler)
    sampler.set_epoch(3)
    assert len({tuple(collect_indices(loader)) for _ in range(3)}) == 3


def test_epochs_count_on_from_the_loaders_set_epoch():
    loader, reference = (
        make_loader(data.DistributedSampler(DATASET, 2, 0)),
        data.DistributedSampler(DATASET, 2, 0),
    )
    loader.set_epoch(7)
    for epoch in 7, 8, 9:
        reference.set_epoch(epoch)
        assert collect_indices(loader) == list(reference)


def test_torchs_samplers_never_replace_the_global_generator():
    class ObservedLength:
        def __len__(self):
            observed_states.append(torch.get_rng_state().tolist())
            return 40

    observed_states = []
    list(make_loader(data.RandomSampler(ObservedLength()), seed=0))
    assert observed_states == [torch.get_rng_state().tolist()] * max(len(observed_states), 1)


def test_loaders_on_two_threads_keep_their_orders():
    def record_order(seed):
        orders[seed] = [collect_indices(make_loader(sampler, seed=seed)) for _ in range(5)]

    sampler, orders = FunctionSampler(lambda _: (int(torch.randint(40, ())) for _ in range(40))), {}
    expected = {seed: [collect_indices(make_loader(sampler, seed=seed))] * 5 for seed in (1, 2)}
    initial_state = get_visible_state(sampler)
    threads = [threading.Thread(target=record_order, args=[seed]) for seed in expected]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (orders, get_visible_state(sampler)) == (expected, initial_state)


def test_an_endless_sampler_resumes_beyond_its_lookahead(device, monkeypatch):
    monkeypatch.setattr(sampler_stream, "LOOKAHEAD_SAMPLES", 64)
    loader, resumed = (
        make_loader(EndlessSampler(), batch_size=50, seed=seed, device=device) for seed in (0, 1)
    )
    batches = iter(loader)
    list(islice(batches, 150))
    resumed.load_state_dict(loader.state_dict())
    assert collect_indices(islice(resumed, 30)) == collect_indices(islice(batches, 30))


def shuffle_with_fixed_seed(sampler):
    random.seed(0)
    random.shuffle(sampler.indices)
    return sampler.indices


def test_a_sampler_that_seeds_its_own_shuffle_gives_the_orders_of_a_dataloader():
    loader = make_loader(FunctionSampler(shuffle_with_fixed_seed))
    reference = data.DataLoader(DATASET, 4, sampler=FunctionSampler(shuffle_with_fixed_seed))
    for _ in range(3):
        assert collect_indices(loader) == collect_indices(reference)


def test_a_sampler_keeps_its_cursor_between_epochs():
    def take_half(sampler):
        if not sampler.cursor:
            random.shuffle(sampler.indices)
        start, sampler.cursor = sampler.cursor, (sampler.cursor + 20) % 40
        return sampler.indices[start : start + 20]

    sampler = FunctionSampler(take_half)
    sampler.cursor = 0
    loader = make_loader(sampler)
    assert sorted(collect_indices(loader) + collect_indices(loader)) == list(range(40))


def test_a_state_after_the_last_batch_needs_no_repeatable_order():
    saved, resumed = (
        make_loader(FunctionSampler(lambda _: np.random.default_rng().permutation(40))) for _ in range(2)
    )
    list(islice(saved, 10))
    resumed.load_state_dict(saved.state_dict())
    assert [len(collect_indices(resumed)) for _ in range(2)] == [0, 40]


def test_a_state_is_refused_if_the_sampler_cannot_repeat_its_order():
    def make_batched(size):
        return make_loader(None, batch_size=1, batch_sampler=data.BatchSampler(range(40), size, False))

    in_place = [make_loader(FunctionSampler(shuffle_with_fixed_seed)) for _ in range(2)]
    for saved, resumed in in_place, [make_batched(4), make_batched(8)]:
        list(saved)
        list(islice(saved, 2))
        with pytest.raises(ValueError, match=r"other batches.*set_epoch\(1\)"):
            resumed.load_state_dict(saved.state_dict())
        assert sorted(collect_indices(resumed)) == list(range(40))


@pytest.mark.parametrize("has_length", [False, True])
def test_a_samplers_error_follows_all_its_batches(device, has_length):
    def generate_batches(_=None):
        yield from ([step % 40] for step in range(300))
        raise KeyError("sampler")

    batch_sampler = FunctionSampler(generate_batches) if has_length else generate_batches()
    batches = iter(make_loader(None, batch_size=1, batch_sampler=batch_sampler, device=device))
    assert collect_indices(islice(batches, 300)) == [step % 40 for step in range(300)]
    with pytest.raises(KeyError, match="sampler"):
        next(batches)


class RecordingModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.batches.append(batch[1].tolist())
        return self.weight

    def validation_step(self, batch):
        self.log("value", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("argument", ["sampler", "batch_sampler"])
@pytest.mark.parametrize(("val_check_interval", "every_n_train_steps"), [(0.5, None), (1.0, 5)])
def test_lightning_resumes_a_sampler_without_set_epoch(
    tmp_path, argument, val_check_interval, every_n_train_steps
):
    def fit_model(callbacks, checkpoint=None):
        sampler, module = data.WeightedRandomSampler([1] * 40, 40), RecordingModule()
        batched = {"batch_size": 1, "batch_sampler": data.BatchSampler(sampler, 4, False)}
        loader = make_loader(sampler) if argument == "sampler" else make_loader(None, **batched)
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"accelerator": "cpu", "enable_checkpointing": bool(callbacks), "callbacks": callbacks}
        trainer = lightning.Trainer(max_epochs=3, val_check_interval=val_check_interval, **options)
        trainer.fit(module, loader, make_loader([0]), ckpt_path=checkpoint)
        return module.batches

    expected = fit_model(
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=every_n_train_steps)
    )
    assert len(expected) == 30
    for step in 5, 10, 20:
        assert fit_model([], tmp_path / f"step={step}.ckpt") == expected[step:]
