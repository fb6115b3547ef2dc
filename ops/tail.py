"""Running a plan on a batch that is already stored, from tensors to tensors."""

import torch

from warpfeed.ops import plain
from warpfeed.ops.axis import uniform
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.cuda.work import NULL, Work
from warpfeed.ops.dense import Dense, Images, addresses_of, sizes_of
from warpfeed.ops.plan import Operation, Plan
from warpfeed.ops.pointwise import Ending
from warpfeed.ops.ragged import Ragged
from warpfeed.ops.resample import cpu
from warpfeed.ops.resample import gpu as kernels
from warpfeed.ops.resample.format import Format, as_bits
from warpfeed.ops.stage import Stage


def run_tail(gpu: Gpu | None, plan: Plan, images: Images, format: Format) -> Images:
    """`images` are float32, or uint8 if the plan starts from levels."""
    passes = plan.passes or [plan.stage]
    for number, step in enumerate(passes, 1):
        format_here = Format(
            format.dtype if number == len(passes) else torch.float32, len(images[0]), format.channels_last
        )
        if isinstance(step, Operation):
            images = _operate(gpu, step, images, format_here)
        else:
            images = _resample(gpu, step, images, format_here)
    return images


def _operate(gpu: Gpu | None, operation: Operation, images: Images, format: Format) -> Images:
    ending = Ending(format.dtype, steps=operation.pointwise)

    def run(batch: torch.Tensor) -> torch.Tensor:
        return operation.operator.run(gpu, Dense(batch, format.channels_last).like(batch), ending)

    if not isinstance(images, list):
        return run(images)
    results = [run(image[None]) for image in images]
    if uniform(operation.sizes):
        return Dense(results[0], format.channels_last).like(torch.cat(results)).tensor
    return [result[0] for result in results]


def _resample(gpu: Gpu | None, stage: Stage, images: Images, format: Format) -> Images:
    device, sizes = images[0].device, stage.sizes.T.tolist()
    images = [image.contiguous() for image in images] if isinstance(images, list) else images.contiguous()
    results: Images
    if uniform(stage.sizes):
        results = format.empty(device, *sizes[0], len(sizes))
    else:
        results = [format.empty(device, *size) for size in sizes]
    if not gpu:
        cpu.resample(stage, (cpu.to_planes(image.numpy()) for image in images), map(as_bits, results), format)
        return results
    work, lane = Work(gpu), gpu.new_pool_lane()
    kernels.resample(work, stage, _as_ragged(work, images), addresses_of(results), format)
    work.start(lane)
    work.finish(lane)
    return results


def _as_ragged(work: Work, images: Images) -> Ragged:
    addresses, sizes = addresses_of(images), sizes_of(images)
    if images[0].dtype == torch.float32:
        return Ragged.dense(NULL, addresses // torch.float32.itemsize, sizes)
    return plain.adopt(work, plain.describe(addresses, (*sizes, len(images[0])), planar=True))
