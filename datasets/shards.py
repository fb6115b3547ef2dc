"""WebDataset tars: the members that share a name up to its first dot are one sample."""

import json
import lzma
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from warpfeed.datasets.archive import Archive, Options
from warpfeed.datasets.file_types import HEADER_BYTES, describe_file, describe_file_type
from warpfeed.datasets.files import is_image
from warpfeed.datasets.image_scanner import DECODABLE_TYPE, NON_TEXT
from warpfeed.datasets.index import Entry, Index
from warpfeed.datasets.shelf import Format
from warpfeed.datasets.source import EXTENT, NO_LABEL, StrPath
from warpfeed.datasets.tar_members import BoundedTarInfo, Member, iterate_blocks, measure_tar, read_members

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_TARGET_BYTES = 16 << 20
MAX_JSON_DEPTH = 100

EVERY_IMAGE = "*"  # the value of `image` for names that contain dots

# What `describe_file_type` calls a file that may be a tar with a corrupt or truncated end.
_TAR_DESCRIPTIONS = ("a tar ", "a gzip-", "a bzip2-", "an xz-")

_Sample = dict[str, Member]  # by extension


class Shards(Archive):
    """WebDataset tars, local or remote, plain or compressed. `Archive` describes the other arguments.

    `image` and `target` are extensions, such as "left.png". A target's must end in `cls`, `txt` or `json`,
    which give an int, a str and the parsed value; None gives -1. `image=None` takes the only one.
    `image="*"` makes each image a sample, whose key ends at the last dot of its name.

    A folder that `preprocess` wrote, in any format, opens by its indexes, with its targets and `classes`.
    """

    def __init__(
        self,
        files: StrPath | Iterable[StrPath],
        *,
        target: str | None = "cls",
        image: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(files, _Tar(image, target), **options)


class _Tar(Format):
    extensions = TAR_EXTENSIONS
    reads_outputs = True

    def __init__(self, image: str | None, target: str | None) -> None:
        super().__init__(image, target)
        self.image, self.target = (name and name.lower().lstrip(".") for name in (image, target))
        self._target_type = (self.target or "").rpartition(".")[2]
        if target is not None and self._target_type not in _PARSERS:
            raise ValueError(f"target must be None or end in cls, txt or json, not {target!r}.")

    def scan(self, path: StrPath) -> Index:
        try:
            with open(path, "rb") as file, tarfile.open(fileobj=file, tarinfo=BoundedTarInfo) as tar:
                members = read_members(tar, self._get_prefix_length, self._inspect_member)
                size, unpacks = measure_tar(tar), tar.fileobj is not file
        except RecursionError:
            raise ValueError("it has hundreds of consecutive pax or GNU long-name headers") from None
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if (description := describe_file(path)) and not description.startswith(_TAR_DESCRIPTIONS):
                raise ValueError(f"it is {description}, not a tar file") from error
            cause = str(error).splitlines()[0].rstrip(":")
            raise ValueError(
                f"it is not a whole tar file ({description or 'unknown format'}; {cause})"
            ) from error
        if not tar.offset and size > tarfile.RECORDSIZE:  # only zeros, and more than an empty tar has
            raise ValueError(f"it is {describe_file(path)}, not a tar file")

        entries, extents, omitted = self._build_entries(members)
        has_targets = any(self._split_name(member.name)[1] == self.target for member in members)
        target_type = self._target_type if has_targets else ""
        return Index.of(entries, np.array(extents, EXTENT), size, unpacks, (), target_type, omitted)

    def unpack(self, path: StrPath, copy: Path) -> None:
        with tarfile.open(path, tarinfo=BoundedTarInfo) as tar, copy.open("wb") as file:
            file.writelines(iterate_blocks(tar, 0))

    def _split_name(self, name: str) -> tuple[str, str]:
        """Return a member's key and its lowercase extension."""
        directory, _, base = name.rpartition("/")
        if self.image != EVERY_IMAGE or "." not in base:
            stem = base.partition(".")[0]
        elif self.target and base.lower().endswith(f".{self.target}"):
            stem = base[: -len(self.target) - 1]
        else:
            stem = base.rpartition(".")[0]
        return f"{directory}/{stem}", base[len(stem) + 1 :].lower()

    def _get_prefix_length(self, member: Member) -> int:
        """Read a target whole, and the header of a member whose extension does not state its type."""
        extension = self._split_name(member.name)[1]
        if extension == self.target:
            return member.length if member.length <= MAX_TARGET_BYTES else 0
        return 0 if is_image(member.name) or extension in _PARSERS else HEADER_BYTES

    def _inspect_member(self, member: Member, prefix: bytes) -> Any:
        """Return a target's bytes, or the description of any other member that is not text."""
        if self._split_name(member.name)[1] == self.target:
            return prefix
        description = describe_file_type(prefix)
        if description and "image" in description:
            return description
        return (description or "of an unknown format") if NON_TEXT.search(prefix) else None

    def _build_entries(self, members: list[Member]) -> tuple[list[Entry], list[tuple[int, ...]], str]:
        """Return the samples' entries and extents, and a warning about the members that belong to none."""
        omitted = {
            member.name: "hidden, since its name starts with a dot"
            for member in members
            if _is_hidden(member) and is_image(member.name) and "/._" not in f"/{member.name}"
        }
        # A file without an image extension that a link points to is the link's storage, and not a sample.
        linked_starts = {member.start for member in members if member.is_link}
        samples = self._group_members(
            member
            for member in members
            if not _is_hidden(member)
            and (member.is_link or member.start not in linked_starts or not isinstance(member.contents, str))
        )
        images = [self._find_images(sample) for _, sample in samples]
        self._check_one_image(images)
        ambiguous_keys = self._find_ambiguous_keys(samples, images)
        entries: list[Entry] = []
        extents: list[tuple[int, ...]] = []
        for (key, sample), sample_images in zip(samples, images, strict=True):
            if sample_images or self.target in sample or any(map(_is_image_member, sample.values())):
                for image in sample_images.values() if sample_images else [None]:
                    entries.append(self._create_entry(sample, image, key in ambiguous_keys))
                    extents.append((image.start, image.length, 0, 0, 0) if image else (0,) * 5)
            else:  # a README is omitted without a warning
                omitted |= {m.name: m.error or m.contents for m in sample.values() if m.error or m.contents}
        if not omitted:
            return entries, extents, ""
        name, description = next(iter(omitted.items()))
        warning = (
            f"{len(omitted):,} members belong to no sample and are not loaded, such as {name!r}, which is "
            f"{description}. Extract nested archives, and choose images of other formats with image=."
        )
        return entries, extents, warning

    def _group_members(self, members: Iterable[Member]) -> list[tuple[str, _Sample]]:
        """Group `members` by key, adjacent or not. A name that occurs again begins another sample."""
        samples: list[tuple[str, _Sample]] = []
        latest: dict[str, _Sample] = {}
        for member in members:
            key, extension = self._split_name(member.name)
            if key not in latest or extension in latest[key]:
                latest[key] = {}
                samples.append((key, latest[key]))
            latest[key][extension] = member
        return samples

    def _find_ambiguous_keys(self, samples: list[tuple[str, _Sample]], images: list[_Sample]) -> set[str]:
        """Find the repeated keys whose images and targets do not alternate, and so cannot be paired."""
        layouts: defaultdict[str, set[tuple[bool, bool]]] = defaultdict(set)
        for (key, sample), sample_images in zip(samples, images, strict=True):
            layouts[key].add((bool(sample_images), self.target in sample))
        return {key for key, found in layouts.items() if len(found - {(False, False)}) > 1}

    def _find_images(self, sample: _Sample) -> _Sample:
        """Return the members that `image` selects. Signatures count only if no extension is an image's."""
        if self.image and self.image != EVERY_IMAGE:
            return {self.image: sample[self.image]} if self.image in sample else {}
        named = {extension: member for extension, member in sample.items() if is_image(member.name)}
        if named and self.image != EVERY_IMAGE:
            return named
        return {extension: member for extension, member in sample.items() if _is_image_member(member)}

    def _check_one_image(self, images: list[_Sample]) -> None:
        crowded = next((sample for sample in images if len(sample) > 1), None)
        if not crowded or self.image == EVERY_IMAGE:
            return
        first, second, *_ = sorted(member.name for member in crowded.values())
        advice = f"To load each image as a sample of its own, pass image={EVERY_IMAGE!r}."
        if common := set(crowded).intersection(*filter(None, images)):
            advice += f" To load one image of each sample and omit the others, pass image={min(common)!r}."
        raise ValueError(
            f"{first} and {second} are one sample, since their names agree up to the first dot. {advice}"
        )

    def _create_entry(self, sample: _Sample, image: Member | None, is_ambiguous: bool) -> Entry:
        name, parts = (image or next(iter(sample.values()))).name, ", ".join(sample)
        if not image:
            return Entry(name, None, f"the sample has no {self.image or 'image'}, only {parts}")
        if image.error:
            return Entry(name, None, f"it is {image.error}")
        if self.target is None:
            return Entry(name, NO_LABEL)
        if not (target := sample.get(self.target)):
            advice = "choose another with target=, or pass target=None"
            if any(extension.endswith(f".{self.target}") for extension in sample):
                advice += f"; if the keys contain dots, pass image={EVERY_IMAGE!r}"
            return Entry(name, None, f"the sample has no {self.target}, only {parts}; {advice}")
        if is_ambiguous:
            return Entry(
                name, None, f"its key occurs again with other members, so its {self.target} is ambiguous"
            )
        if target.error:
            return Entry(name, None, f"its {self.target} is {target.error}")
        if target.length > MAX_TARGET_BYTES:
            limit = f"the limit is {MAX_TARGET_BYTES:,}"
            return Entry(name, None, f"its {self.target} has {target.length:,} bytes, and {limit}")
        try:
            return Entry(name, _PARSERS[self._target_type]((target.contents or b"").decode("utf-8-sig")))
        except ValueError as error:
            return Entry(name, None, f"its {self.target} cannot be read: {error}")


def _is_hidden(member: Member) -> bool:
    return member.name.rpartition("/")[2].startswith(".")


def _is_image_member(member: Member) -> bool:
    description = member.contents if isinstance(member.contents, str) else ""
    return is_image(member.name) or bool(DECODABLE_TYPE.fullmatch(description))


def _parse_json(text: str) -> Any:
    with suppress(RecursionError):
        level = [value := json.loads(text)]
        for _ in range(MAX_JSON_DEPTH + 1):
            if not (containers := [item for item in level if isinstance(item, dict | list)]):
                return value
            level = [
                child for item in containers for child in (item.values() if isinstance(item, dict) else item)
            ]
    raise ValueError(f"its nesting depth exceeds the limit of {MAX_JSON_DEPTH}")


_PARSERS: dict[str, Callable[[str], Any]] = {"cls": int, "txt": str, "json": _parse_json}
