"""The recipes for labelled images in DALI, and the two plain ones in a DataLoader with torchvision."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets
from torchvision.transforms import v2

from warpfeed.ops import IMAGENET_MEAN, IMAGENET_STD

# DINO's: the size, the share of the area, and the probabilities of blur and of solarizing.
VIEWS = [(224, (0.4, 1), 1, 0), (224, (0.4, 1), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0)] * 8]
BLUR_KERNEL = 9
LARGEST = 2000, 2600  # the height and the width for which DALI's hardware decoder allocates at once


class DaliSetting(NamedTuple):
    pipelines: int
    threads: int  # of each pipeline
    hardware_load: float  # the share of images for the JPEG engines

    def __str__(self) -> str:
        return f"DALI, {self.pipelines} x {self.threads} threads, hardware load {self.hardware_load}"


def dali_settings(shapes: list[tuple[int, float]], cores: int) -> list[DaliSetting]:
    """From numbers of pipelines, which share the cores, and hardware loads."""
    return [DaliSetting(pipelines, max(cores // pipelines, 1), load) for pipelines, load in shapes]


def dali_pipeline(
    root: str,
    recipe: str,
    batch_size: int,
    setting: DaliSetting,
    largest: tuple[int, int] = LARGEST,
    layout: str = "CHW",
) -> Any:
    """Where the recipe has one crop, only that is decoded."""
    from nvidia.dali import fn, math, pipeline_def
    from nvidia.dali.auto_aug import rand_augment

    decoder = {"device": "mixed", "hw_decoder_load": setting.hardware_load}
    decoder |= {"preallocate_height_hint": largest[0], "preallocate_width_hint": largest[1]}
    options = {"num_threads": setting.threads, "device_id": 0, "prefetch_queue_depth": 3}

    @pipeline_def(batch_size=batch_size, enable_conditionals=recipe == "RandAugment", **options)
    def graph() -> Any:
        training = recipe != "validation"
        data, labels = fn.readers.file(
            file_root=root, random_shuffle=training, prefetch_queue_depth=3, dont_use_mmap=True
        )
        if recipe == "multi-crop":
            whole = fn.decoders.image(data, **decoder)
            views = [_dali_view(whole, *settings) for settings in VIEWS]
        elif training:
            shape = {"random_area": [0.08, 1], "random_aspect_ratio": [3 / 4, 4 / 3]}
            views = [fn.resize(fn.decoders.image_random_crop(data, **shape, **decoder), size=[224, 224])]
        else:
            size = fn.peek_image_shape(data)
            side = math.min(size[0], size[1]) * (224 / 256)
            views = [
                fn.resize(fn.decoders.image_crop(data, crop_h=side, crop_w=side, **decoder), size=[224, 224])
            ]
        if recipe == "RandAugment":
            views = [rand_augment.rand_augment(views[0], n=2, m=9, max_translate_abs=101)]
        return *(_dali_normalize(images, training, layout) for images in views), labels.gpu()

    pipeline = graph()
    pipeline.build()
    return pipeline


def _dali_view(images: Any, size: int, scale: Any, blur: float, solarize: float) -> Any:
    """Jitter and grey are one `color_twist`. Neutral parameters are faster than DALI's conditionals."""
    from nvidia.dali import fn, types

    def coin(p: float) -> Any:
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    images = fn.random_resized_crop(images, size=size, random_area=scale, interp_type=types.INTERP_CUBIC)
    jitters = coin(0.8)
    brightness, contrast, saturation, hue = (
        jitters * fn.random.uniform(range=[-x, x]) for x in (0.4, 0.4, 0.2, 36)
    )
    images = fn.color_twist(
        images,
        brightness=1 + brightness,
        contrast=1 + contrast,
        saturation=(1 + saturation) * coin(0.8),
        hue=hue,
    )
    sigma = 0.1 + coin(blur) * fn.random.uniform(range=[0, 1.9])
    images = fn.gaussian_blur(images, window_size=BLUR_KERNEL, sigma=sigma)
    if solarize:
        inverted = (images >= types.Constant(128, dtype=types.UINT8)) & coin(solarize)
        images = images ^ inverted * types.Constant(255, dtype=types.UINT8)
    return images


def _dali_normalize(images: Any, training: bool, layout: str) -> Any:
    from nvidia.dali import fn, types

    return fn.crop_mirror_normalize(
        images,
        crop=None if training else [224, 224],
        mirror=fn.random.coin_flip() if training else 0,
        mean=[255 * value for value in IMAGENET_MEAN],
        std=[255 * value for value in IMAGENET_STD],
        dtype=types.FLOAT16,
        output_layout=layout,
    )


def dali_views(pipeline: Any) -> list[torch.Tensor]:
    return [torch.from_numpy(images.as_cpu().as_array()) for images in pipeline.run()[:-1]]


def dali_stream(pipeline: Any) -> Iterator[int]:
    """Batches stay in DALI's buffers; its PyTorch iterator would add a copy."""
    return (len(pipeline.run()[0]) for _ in itertools.count())


def dali_batches(
    root: str, batch_size: int, setting: DaliSetting
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The training recipe, channels last, shared with torch without a copy."""
    pipeline = dali_pipeline(root, "training", batch_size, setting, layout="HWC")
    while True:
        outputs = pipeline.run(torch.cuda.current_stream())
        images, labels = (torch.from_dlpack(output.as_tensor()) for output in outputs)
        yield images.permute(0, 3, 1, 2), labels[:, 0].long()


def torchvision_ops(recipe: str) -> list[Any]:
    if recipe == "training":
        return [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    return [v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()]


def torchvision_normalize(dtype: torch.dtype) -> v2.Transform:
    steps = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True)]
    return v2.Compose([*steps, v2.ToDtype(dtype)])


def dataloader_stream(
    root: str, recipe: str, batch_size: int, workers: int, device: torch.device
) -> Iterator[int]:
    """One endless epoch. With a GPU, the workers send uint8 and the GPU normalizes, which is faster."""
    on_gpu = device.type == "cuda"
    normalize = torchvision_normalize(torch.float16)
    dataset = datasets.ImageFolder(
        root, v2.Compose(torchvision_ops(recipe) + ([] if on_gpu else [normalize]))
    )
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**9)
    for images, _ in DataLoader(dataset, batch_size, sampler=sampler, num_workers=workers, pin_memory=on_gpu):
        yield len(normalize(images.to(device, non_blocking=True)) if on_gpu else images)
