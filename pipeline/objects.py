"""The targets of a detection dataset."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from warpfeed.bundle import Bundle


class Followed(NamedTuple):
    """A batch's masks or boxes."""

    targets: Any
    tensors: list[torch.Tensor]  # that hold their memory


def follow_objects(
    bundle: Bundle, view: int, kept: Sequence[Sequence[int]], device: torch.device
) -> list[Followed]:
    """For each batch's kept rows, their boxes as they lie in a view, with their labels."""
    if not len(rows := np.array(list(chain(*kept)))):
        return [Followed([], []) for _ in kept]
    sizes, track = bundle.sizes[:, rows], bundle.recipe.views[view]
    boxes = track.plan_targets(view, bundle.samples(rows), sizes, bundle.boxes(rows, sizes)).boxes
    assert boxes
    shown, labels = boxes.kept(), np.concatenate([objects.labels for objects in bundle.targets.of(rows)])
    counts = np.bincount(boxes.images[shown], minlength=len(rows)).tolist()
    arrays = boxes.corners[shown].reshape(-1, 4).astype(np.float32), labels[shown]
    wholes = [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]
    parts = zip(*(whole.unsafe_split_with_sizes(counts) for whole in wholes), strict=True)
    targets = ({"boxes": corners, "labels": own} for corners, own in parts)
    return [Followed(list(islice(targets, len(batch))), wholes) for batch in kept]
