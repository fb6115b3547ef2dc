"""Datasets and recipes as a command line names them."""

import argparse
import os
import pkgutil
import runpy
import sys
import warnings
from contextlib import suppress
from typing import Any, get_args

import torch

from warpfeed import datasets
from warpfeed.datasets.annotations import Frame
from warpfeed.datasets.image_scanner import ImageScanner
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.listing import is_split_name
from warpfeed.datasets.shelf import MissingTargetError
from warpfeed.datasets.urls import redact_url
from warpfeed.offline.paths import check_links
from warpfeed.ops.pillow import Background, parse_background
from warpfeed.source_types import SourceType, detect_source_type

_DTYPES = ("uint8", "float16", "float32")


def add_source(command: argparse.ArgumentParser) -> None:
    kinds = (
        "a folder; a CSV, tar, Parquet or .npy file; a pattern or URL of shards; or a dataset as module:name"
    )
    command.add_argument("source", metavar="SRC", help=kinds)
    command.add_argument(
        "--source-type",
        choices=get_args(SourceType),
        help="what SRC is (default: by its extension or its files)",
    )
    command.add_argument("--alpha", action="store_true", help="the fourth channel of a .npy file is alpha")
    labels = command.add_mutually_exclusive_group()
    labels.add_argument(
        "--target",
        metavar="NAME",
        help="a tar's extension or a table's column with the targets (default: cls or label)",
    )
    labels.add_argument("--no-labels", action="store_true", help="take all images, without targets")
    command.set_defaults(masks=None, annotations=None, annotation_frame=None, ignore_index=None)
    add_device(command)


def add_device(command: argparse.ArgumentParser) -> None:
    command.add_argument("--device", help="cuda, cuda:N or cpu (default: the GPU, if there is one)")


def add_annotations(command: argparse.ArgumentParser) -> None:
    targets = command.add_mutually_exclusive_group()
    targets.add_argument(
        "--masks", type=parse_local_path, metavar="FOLDER", help="masks with the stems of the folder's images"
    )
    targets.add_argument(
        "--annotations", type=parse_local_path, metavar="JSON", help="the COCO file of the folder's images"
    )
    command.add_argument(
        "--annotation-frame",
        choices=get_args(Frame),
        help="whether masks or boxes were drawn before or after a photo's EXIF orientation was applied",
    )
    command.add_argument(
        "--ignore-index", type=int, metavar="N", help="the value that pads masks (default: 255)"
    )


def add_pixel_options(command: Any) -> None:
    command.add_argument(
        "--background",
        type=_parse_background,
        default="white",
        metavar="COLOR",
        help="under transparent pixels: a name, #RRGGBB or R,G,B, or none to drop alpha (default: white)",
    )
    command.add_argument(
        "--dtype",
        choices=_DTYPES,
        help="that a Lambda gets and npy stores (default: uint8, or float32 with a float op or a Lambda)",
    )


def get_pixel_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"background": options.background, "dtype": options.dtype and getattr(torch, options.dtype)}


def parse_local_path(text: str) -> str:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{redact_url(text)} must be a local path, not a URL")
    return text


def _parse_background(text: str) -> Background:
    if text.lower() == "none":
        return None
    value: Background = text
    with suppress(ValueError):  # a colour's name
        value = [int(part) for part in text.split(",")] if "," in text else int(text)
    try:
        return parse_background(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def open_dataset(options: argparse.Namespace, *, requires_labels: bool = False) -> Dataset:
    """Open the source in `options`. Labels that it has must be valid, as for a loader.

    Unless `requires_labels`, a source without any labels is opened with a warning.
    """
    source = os.path.expanduser(options.source)
    check_links(source)
    is_annotated = options.masks or options.annotations
    source_type = options.source_type or ("images" if is_annotated else detect_source_type(source))
    _check_options(options, source_type)
    if options.masks:
        return datasets.Segmentation(
            source,
            options.masks,
            ignore_index=options.ignore_index,
            annotation_frame=options.annotation_frame,
        )
    if options.annotations:
        return datasets.Coco(source, options.annotations, annotation_frame=options.annotation_frame)
    if source_type == "npy":
        return datasets.Arrays(source, alpha=options.alpha)
    if source_type == "python":
        dataset: Dataset = find_object(source)
        return dataset
    try:
        if source_type == "table":
            return datasets.Table(source, label=options.target, labels=not options.no_labels)
        if source_type == "images":
            return _open_images(source, options, requires_labels)
        return _open_shards(source, source_type, options, requires_labels)
    except (ValueError, FileNotFoundError) as error:
        is_empty_class = (
            source_type == "images" and not options.no_labels and isinstance(error, FileNotFoundError)
        )
        if is_empty_class or "target=" in str(error) or "label=" in str(error):
            error.add_note(
                "On the command line, --target NAME chooses the targets, and --no-labels takes none."
            )
        raise


def _check_options(options: argparse.Namespace, source_type: SourceType) -> None:
    """Refuse the options that would have no effect."""
    if "://" in options.source and source_type not in ("tar", "parquet"):
        raise ValueError(
            f"{redact_url(options.source)} is a URL, and only tar and Parquet shards can be remote."
        )
    is_annotated = bool(options.masks or options.annotations)
    for name, applies in {
        "masks": source_type == "images",
        "annotations": source_type == "images",
        "alpha": source_type == "npy",
        "target": source_type in ("tar", "parquet", "table"),
        "no_labels": source_type != "python" and not is_annotated,
    }.items():
        if getattr(options, name) and not applies:
            raise ValueError(
                f"--{name.replace('_', '-')} does not apply to {options.source}, of the type {source_type}."
            )
    if options.ignore_index is not None and not options.masks:
        raise ValueError("--ignore-index requires --masks.")
    if options.annotation_frame and not is_annotated:
        raise ValueError("--annotation-frame requires --masks or --annotations.")


def _open_images(root: str, options: argparse.Namespace, requires_labels: bool) -> Dataset:
    scanner = ImageScanner(root)

    def has_images(name: str) -> bool:
        return scanner.contains_files(os.path.join(root, name))

    with warnings.catch_warnings(action="ignore"):  # the dataset repeats them when it opens
        directories, images = scanner.entries(root, include_hidden_directory=has_images)
        class_name = next(filter(has_images, directories), None)
    if options.no_labels or not class_name:
        return datasets.ImageFolder(root, labels=False)
    if images:
        conflict = (
            f"{root} holds images, such as {images[0]}, beside class directories, such as {class_name}."
        )
    elif all(map(is_split_name, directories)):
        conflict = f"The directories in {root}, such as {class_name}, are splits and not classes."
    elif os.path.exists(os.path.join(root, f"{class_name}.parquet")):
        conflict = (
            f"The directories in {root}, such as {class_name}, are img2dataset's shards and not classes."
        )
    else:
        return datasets.ImageFolder(root)
    if requires_labels:
        raise ValueError(f"{conflict} Pass a directory that holds only class directories, or --no-labels.")
    if empty_class := next((name for name in directories if not has_images(name)), None):
        raise scanner.create_empty_error(os.path.join(root, empty_class))
    warnings.warn(f"{conflict} All images are read, without labels.", stacklevel=1)
    return datasets.ImageFolder(root, labels=False)


def _open_shards(
    files: str, source_type: SourceType, options: argparse.Namespace, requires_labels: bool
) -> Dataset:
    dataset_class = datasets.Parquet if source_type == "parquet" else datasets.Shards
    if options.target or options.no_labels:
        return dataset_class(files, target=options.target)
    try:
        return dataset_class(files)
    except MissingTargetError:
        if requires_labels:
            raise
    dataset = dataset_class(files, target=None)
    warnings.warn(
        f"{redact_url(files)} has no {'label column' if source_type == 'parquet' else 'cls members'}, so its "
        "targets are not read. --target NAME chooses them.",
        stacklevel=1,
    )
    return dataset


def find_object(name: str) -> Any:
    """`module:name`, which may be in the working directory, or `file.py:name`."""
    place, _, attribute = name.rpartition(":")
    if not (place and attribute):
        raise ValueError(f"{name!r} should be module:name or file.py:name.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
    if not place.endswith(".py"):
        return pkgutil.resolve_name(name)
    if attribute not in (variables := runpy.run_path(place)):
        raise ValueError(f"{place} defines no {attribute!r}.")
    return variables[attribute]
