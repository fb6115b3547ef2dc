"""Train a classifier on all GPUs, or on CPUs: torchrun --nproc-per-node 2 examples/train.py FOLDER"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the process group exists, or its default arguments keep that alive
from classifier import make_loaders, make_network, parse_options
from torch.nn import functional as F

SAVE_EVERY = 500  # steps

options = parse_options(__doc__)
torch.manual_seed(options.seed)
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

train, val, classes = make_loaders(options)
network = make_network(classes).to(train.device)
optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3)

# The loader is saved like the rest, and goes on with the batch after the last one that was trained on.
parts, checkpoint = {"network": network, "optimizer": optimizer, "loader": train}, options.out / "train.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location="cpu").items():
        parts[name].load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(network)


def save() -> None:
    if dist.get_rank() == 0:
        options.out.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)


for epoch in range(train.sampler.epoch, options.epochs):
    totals = torch.zeros(4, device=train.device)  # loss, steps, right answers, validation samples
    for step, (images, labels) in enumerate(train, 1):
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        totals[0] += loss.detach()
        totals[1] += 1
        if step % SAVE_EVERY == 0:
            save()
    save()

    with torch.no_grad():
        for images, labels in val:  # each sample comes once, on one rank
            totals[2] += (network(images).argmax(1) == labels).sum()
            totals[3] += len(labels)
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        loss, steps, right, samples = totals.tolist()
        print(
            f"epoch {epoch}: loss {loss / max(steps, 1):.3f}, {right:.0f} of {samples:.0f} right", flush=True
        )

if dist.get_rank() == 0:
    print(train.timings())
del model  # so that the group's threads end now. Gloo's can abort an exiting interpreter.
dist.destroy_process_group()
