"""Sources of samples: where each image's bytes are, and its target."""

from warpfeed.datasets.arrays import Arrays
from warpfeed.datasets.coco import Coco
from warpfeed.datasets.folder import ImageFolder
from warpfeed.datasets.parquet import Parquet
from warpfeed.datasets.segmentation import Segmentation
from warpfeed.datasets.shards import Shards
from warpfeed.datasets.table import Table

__all__ = ["Arrays", "Coco", "ImageFolder", "Parquet", "Segmentation", "Shards", "Table"]
