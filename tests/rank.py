"""One rank of test_order.py's process group. It prints what it saw."""

import json
import os
import sys
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from samples import AUGMENT, CROP, check, contents, pairs
from torch.utils import data

import warpfeed as wf
from warpfeed import datasets


def make(dataset, recipe=CROP, **options):
    return wf.Loader(
        dataset, recipe, batch_size=5, distributed=True, device="cpu", dtype=torch.uint8, **options
    )


def in_step(loader):
    """Each batch's labels. Ranks with unequal steps would not get through."""
    labels = []
    for batch in loader:
        labels.append(check([batch]))
        dist.all_reduce(torch.ones(1))
    assert len(labels) == len(loader)
    return labels


class Strided(data.Sampler):
    """Shards a random order, without the attributes by which a loader could tell."""

    def __iter__(self):
        return iter(torch.randperm(48).tolist()[rank::world_size])

    def __len__(self):
        return 48 // world_size


def make_sampled(sampler, global_seed, **options):
    torch.manual_seed(global_seed)
    return wf.Loader(
        pairs(range(48)), CROP, batch_size=4, sampler=sampler, device="cpu", dtype=torch.uint8, **options
    )


def interrupt_and_resume(first, create_second):
    """Return an epoch's labels. A second loader gives all but the first batch, from rank 0's state."""
    batches = iter(first)
    labels = [check([next(batches)])]
    dist.barrier()
    states = [first.state_dict()]
    dist.broadcast_object_list(states)
    second = create_second()
    second.load_state_dict(states[0])
    return labels + [check([batch]) for batch in second]


rank, world_size = map(int, sys.argv[1:])
torch.manual_seed(rank)
early = make(datasets.Shards("one"), shuffle=True)  # before the group, as under Lightning
dist.init_process_group("gloo", Path("group").absolute().as_uri(), timedelta(seconds=120), world_size, rank)

three = datasets.Shards("three")
report = {
    "one": in_step(early),
    "three": in_step(make(three, shuffle=True, seed=rank)),
    "validation": in_step(make(three)),
}
skipping = make(datasets.ImageFolder("tree"), shuffle=True, on_error="skip")
report["skipping"] = [labels for _ in range(5) for labels in in_step(skipping)]
report["skipped"] = [index for index, _, _ in skipping.skipped]

first, second = (make(skipping.dataset, AUGMENT, shuffle=True, on_error="skip") for _ in range(2))
batches = iter(first)
list(islice(batches, 1))
states = [first.state_dict()]
dist.broadcast_object_list(states)
second.load_state_dict(states[0])
report["resumed"] = contents(second) == contents(batches) != []

report["sharded"] = in_step(make_sampled(Strided(), 0))
report["sharded_resumed"] = interrupt_and_resume(
    make_sampled(Strided(), 0), partial(make_sampled, Strided(), 1)
)
weighted = data.WeightedRandomSampler([1] * 48, 12)
report["weighted_same_seed"] = in_step(make_sampled(weighted, 0, seed=0))
report["weighted"] = in_step(make_sampled(weighted, rank, seed=0))
report["weighted_resumed"] = interrupt_and_resume(
    make_sampled(weighted, rank, seed=0), partial(make_sampled, weighted, 99, seed=0)
)

try:
    list(wf.Loader(three, shuffle=True, distributed=(rank, world_size), seed=rank, device="cpu"))
except ValueError as error:
    report["seed_per_rank"] = str(error)
for name, loader in {
    "extra_pass": make(pairs(range(48)), shuffle=True),
    "extra_sampler_pass": make_sampled(data.DistributedSampler(range(48)), 0),
}.items():
    for _ in range(2 + rank):  # without collectives, a rank may be any number of epochs ahead
        list(loader)
    try:
        in_step(loader)
    except RuntimeError as error:
        report[name] = str(error)
    loader.set_epoch(9)
    report[f"after_{name}"] = in_step(loader)
loader.sampler.set_epoch(4)  # which then holds for all passes
for _ in range(rank):
    list(loader)
report["fixed_epoch"] = in_step(loader)
try:
    make(range(1 + rank))
except ValueError as error:
    report["unequal"] = str(error)
print(json.dumps(report), flush=True)
dist.barrier()
# torch 2.6 can deadlock in destroy_process_group: it holds the GIL and joins a gloo thread that needs it.
os._exit(0)
