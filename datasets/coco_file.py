"""Parse and validate a COCO annotation file."""

import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpfeed.datasets.coco_values import (
    MAX_PATH_LENGTH,
    JsonObject,
    is_object_annotation,
    iterate_objects,
    parse_box,
    parse_category_id,
    parse_id,
    parse_name,
    parse_side,
)
from warpfeed.datasets.file_types import HEADER_BYTES, describe_file_type

_SECTIONS = ("images", "annotations", "categories")
_ENTRY_KEYS = (
    *("id", "name", "file_name", "coco_url", "height", "width"),
    *("image_id", "category_id", "bbox", "bbox_mode", "iscrowd", "segments_info"),
)
_BOX_KEY = re.compile(r"box(es)?\Z", re.IGNORECASE)


class ImageEntry(NamedTuple):
    id: int | str
    name: str
    url_path: str
    size: tuple[int, int]  # the height and the width, or zeros


class CocoFile:
    """The images in the order of their ids, and the valid objects apart from crowds.

    Attributes:
        image_indices, labels, boxes: One row for each object. A box is left, top, right and bottom.
        errors: The cause for each image index that has an invalid size or object.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.errors: dict[int, str] = {}
        self._sections = self._read_sections()
        self._read_categories()
        self._read_images()
        self._read_annotations()

    def _read_sections(self) -> dict[str, list[JsonObject]]:
        document = _load_json(self.path)
        if not isinstance(document, dict):
            raise ValueError(
                f"{self.path} is not a COCO annotation file, which is a JSON object with 'images'. "
                f"It holds a {type(document).__name__}, as files of detection results and other exports do."
            )
        list_keys = [key for key, value in document.items() if isinstance(value, list)]
        for key, section in _find_aliases(list_keys, _SECTIONS).items():
            if document.get(section) and document[key]:
                raise ValueError(f"{self.path} has both {section!r} and {key!r}. Merge them, or remove one.")
            document[section] = document.pop(key) or document.get(section)
        if not document.get("images"):
            raise ValueError(
                f"{self.path} lists no 'images', so it is not a COCO annotation file. "
                f"Its keys are {list(document)!r:.200}."
            )
        sections = {name: self._normalize_entries(name, document.pop(name, None) or []) for name in _SECTIONS}
        unread_keys = [repr(key) for key, value in document.items() if _contains_boxes({key: value})]
        if sections["annotations"]:
            if unread_keys:
                message = f"{self.path} also has objects under {', '.join(unread_keys)}, which are not read."
                warnings.warn(message, stacklevel=4)
            return sections
        unread_keys += [
            f"images[{index}][{key!r}]"
            for index, image in enumerate(sections["images"])
            for key, value in image.items()
            if _contains_boxes({key: value})
        ]
        if unread_keys:
            raise ValueError(
                f"{self.path} has no 'annotations', but it has objects under {unread_keys[0]}. "
                "Move them to a top-level list 'annotations', each with image_id, category_id and bbox."
            )
        return sections

    def _normalize_entries(self, section: str, entries: Any) -> list[JsonObject]:
        """Check that `entries` is a list of objects, and add the standard spelling of their keys."""
        if not isinstance(entries, list):
            raise ValueError(f"{self.path} has no list under {section!r}.")
        for index, entry in enumerate(entries):
            if not isinstance(entry, dict):
                raise self._create_error(section, index, f"it is {entry!r:.80}, not an object")
        for key, standard_key in _find_aliases(sorted(set().union(*entries)), _ENTRY_KEYS).items():
            for entry in entries:
                if key in entry:
                    entry.setdefault(standard_key, entry[key])
        return entries

    def _read_categories(self) -> None:
        names: dict[int | str, str] = {}
        for index, entry in enumerate(self._sections["categories"]):
            try:
                key = parse_category_id(entry, "id")
                if type(key) is not type(next(iter(names), key)):
                    raise ValueError(f"its id is {key!r:.80}, but the ids must be all numbers or all text")
                _add_unique(names, key, str(key if entry.get("name") is None else entry["name"]).strip())
            except ValueError as error:
                raise self._create_error("categories", index, error) from None
        self._labels_by_id = {
            key: key if isinstance(key, int) else index for index, key in enumerate(sorted(names))
        }
        self.categories = {self._labels_by_id[key]: name for key, name in names.items()}

    def _read_images(self) -> None:
        images: dict[int | str, ImageEntry] = {}
        errors: dict[int | str, str] = {}
        for index, entry in enumerate(self._sections["images"]):
            try:
                key, url_path = parse_id(entry, "id"), parse_name(entry.get("coco_url"))
                if not (name := parse_name(entry.get("file_name")) or url_path):
                    raise ValueError(
                        f"it has no 'file_name' or 'coco_url' that is a path "
                        f"of up to {MAX_PATH_LENGTH:,} characters"
                    )
                try:
                    size = parse_side(entry, "height"), parse_side(entry, "width")
                except ValueError as error:
                    size, errors[key] = (0, 0), self._describe_entry("images", index, error)
                _add_unique(images, key, ImageEntry(key, name, url_path, size))
            except ValueError as error:
                raise self._create_error("images", index, error) from None
        keys = sorted(images, key=lambda key: (isinstance(key, str), key))
        self._indices_by_id = {key: index for index, key in enumerate(keys)}
        self.errors.update((self._indices_by_id[key], cause) for key, cause in errors.items())
        has_text_ids = isinstance(keys[-1], str)  # Some hexadecimal ids consist of digits.
        self.images = [images[key]._replace(id=str(key)) if has_text_ids else images[key] for key in keys]

    def _read_annotations(self) -> None:
        annotations = self._sections["annotations"]
        if annotations and not any(map(is_object_annotation, annotations)):
            cause = f"no annotation has a 'bbox' or polygons. Its keys are {list(annotations[0])!r:.200}"
            raise self._create_error("annotations", 0, f"{cause}, and Coco reads only boxes")
        image_indices, labels, boxes = [], [], []
        for index, annotation in enumerate(annotations):
            try:
                image_index = self._find_image(annotation)
            except ValueError as error:  # No sample can be reported as the bad one.
                if annotation.get("iscrowd") == 1:
                    continue
                raise self._create_error("annotations", index, error) from None
            try:
                for entry in iterate_objects(annotation):
                    label, box = self._find_label(entry), parse_box(entry)
                    image_indices.append(image_index)
                    labels.append(label)
                    boxes.append(box)
            except ValueError as error:
                self.errors.setdefault(image_index, self._describe_entry("annotations", index, error))
        self.image_indices, self.labels = np.array(image_indices, np.int64), np.array(labels, np.int64)
        self.boxes = np.array(boxes, float).reshape(-1, 4)
        if self.boxes.any() and self.boxes.max() < 2:
            raise ValueError(
                f"The boxes in {self.path} are fractions of their images' sides. COCO's are in pixels."
            )

    def _find_image(self, annotation: JsonObject) -> int:
        if (index := self._indices_by_id.get(key := parse_id(annotation, "image_id"))) is None:
            raise ValueError(
                f"no image has its image_id {key!r:.80}. Add the image, or remove the annotation"
            )
        return index

    def _find_label(self, entry: JsonObject) -> int:
        key = parse_category_id(entry, "category_id")
        if not self._labels_by_id and isinstance(key, int):
            return key
        if key not in self._labels_by_id:
            raise ValueError(f"no category has its category_id {key!r:.80}")
        return self._labels_by_id[key]

    def _describe_entry(self, section: str, index: int, cause: object) -> str:
        return f"{self.path}, {section}[{index}]: {cause}"

    def _create_error(self, section: str, index: int, cause: object) -> ValueError:
        return ValueError(f"{self._describe_entry(section, index, cause)}.")


def _load_json(path: Path) -> Any:
    with open(path, "rb") as file:
        file_type = describe_file_type(file.peek(HEADER_BYTES))
        if file_type and "JSON" not in file_type:
            raise ValueError(f"{path} is {file_type}, not a COCO annotation file, which is JSON.")
        data = file.read()
    try:
        return json.loads(data, object_pairs_hook=_create_entry)
    except (ValueError, RecursionError) as error:
        hint = ""
        if isinstance(error, json.JSONDecodeError):
            is_json_lines = error.msg == "Extra data"
            hint = f", at {error.doc[error.pos : error.pos + 30]!r}"
            hint += ". It has several values, as JSON Lines and .odgt files do" * is_json_lines
        raise ValueError(
            f"{path} cannot be read as JSON: {error}{hint}. "
            "A COCO file is one JSON object in UTF-8, without comments or trailing commas."
        ) from None


def _create_entry(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Drop the polygons, which make up most of a file, after they have supplied a missing box."""
    entry = dict(pairs)
    if len(entry) < len(pairs) and (keys := [key for key, value in pairs if entry[key] != value]):
        raise ValueError(f"an object has the key {keys[0]!r} twice, with different values")
    if (polygons := entry.pop("segmentation", None)) and not entry.get("bbox"):
        with suppress(TypeError, ValueError, LookupError, OverflowError):  # a run-length mask, or invalid
            points = np.concatenate([np.array(polygon, float).reshape(-1, 2) for polygon in polygons])
            entry["polygon_bounds"] = [*points.min(0).tolist(), *points.max(0).tolist()]
    return entry


def _find_aliases(keys: Iterable[str], standard_keys: tuple[str, ...]) -> dict[str, str]:
    """Map each key that differs from a standard one only in case, separators or a final "s" to that one."""

    def normalize_key(key: str) -> str:
        return re.sub(r"[\W_]", "", key.casefold()).replace("ies", "y").removesuffix("s")

    standard = {normalize_key(key): key for key in standard_keys}
    return {
        key: standard[name]
        for key in keys
        if key not in standard_keys and (name := normalize_key(key)) in standard
    }


def _contains_boxes(value: Any) -> bool:
    """Return whether `value` has, at any depth, a list or an object under a key such as "bbox"."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            if any(
                item and isinstance(item, list | dict) and _BOX_KEY.search(key) for key, item in value.items()
            ):
                return True
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)
    return False


def _add_unique(entries: dict[Any, Any], key: int | str, value: object) -> None:
    if entries.setdefault(key, value) != value:
        raise ValueError(f"an earlier one has its id {key!r:.80} too")
