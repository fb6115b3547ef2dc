"""A job's output directory, in which each file appears whole or not at all, even if the power fails."""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from warpfeed.datasets.checksums import compute_sampled_checksum
from warpfeed.datasets.prepared import (
    MANIFEST,
    REPORT,
    SHARD_FILE,
    Manifest,
    ShardIndex,
    index_name,
    shard_name,
)
from warpfeed.offline.locking import LEASES_DIRECTORY, open_descriptor

_SYSTEM_FILE = re.compile(rf"{re.escape(LEASES_DIRECTORY)}|\.DS_Store|lost\+found|\.nfs[0-9a-fA-F.]+")


class Destination(NamedTuple):
    folder: Path
    lease: Path  # from `lock_directory`
    manifest: Manifest  # without its shards

    def read_earlier_manifest(self) -> Manifest | None:
        """Return the manifest of an earlier job, unless that finished no shard. Refuse any other files."""
        names = sorted(name for name in os.listdir(self.folder) if not _SYSTEM_FILE.fullmatch(name))
        others = [name for name in names if not (name in (MANIFEST, REPORT) or SHARD_FILE.fullmatch(name))]
        if others := others or (names if MANIFEST not in names else []):
            raise FileExistsError(
                f"{self.folder} holds other files, such as {others[0]}. Choose a new directory."
            )
        stored = self._stored() if names else None
        return None if stored and names == [MANIFEST] and stored.shards is None else stored

    def check_same_job(self, earlier: Manifest) -> None:
        if difference := _difference(earlier, self.manifest):
            raise FileExistsError(
                f"{self.folder} was made {difference}. Choose a new directory, or delete it."
            )

    def start_job(self, outdated_shards: Iterable[int] = ()) -> None:
        """Delete the shards with these indices, and then write the manifest of the unfinished job."""
        for shard_index in outdated_shards:
            for name in self._shard_name(shard_index), index_name(shard_index):
                (self.folder / name).unlink(missing_ok=True)
                _sync_file(self.folder)
        self._put(MANIFEST, self.manifest.to_bytes())

    def check_claim(self) -> None:
        """Another host may not see the directory, and another job may have replaced it or taken it over."""
        if not self.lease.exists():
            raise FileNotFoundError(
                f"{os.uname().nodename} does not see this job in {self.folder}. The output must be writable, "
                "stay in place, and on a cluster be on a file system that all nodes share."
            )

    def has(self, number: int) -> bool:
        return (self.folder / self._shard_name(number)).exists()

    def read_index(self, number: int) -> ShardIndex:
        """Of a shard that it has."""
        shard, path = self.folder / self._shard_name(number), self.folder / index_name(number)
        try:
            index = ShardIndex.parse(path.read_bytes(), path)
            index.check_size(shard.stat().st_size, shard)
        except (FileNotFoundError, ValueError) as error:
            raise ValueError(f"{error}. Delete {shard.name}, and the same command makes it again.") from error
        return index

    def new_draft(self) -> Path:
        """Each has a name of its own, since a worker that was given up may still be writing."""
        self.check_claim()
        (draft := self.lease / uuid.uuid4().hex).touch()
        return draft

    def keep_shard(self, number: int, draft: Path, index: ShardIndex) -> None:
        """The index goes first, so a shard is never without one."""
        self.check_claim()
        self._put(index_name(number), index._replace(checksum=compute_sampled_checksum(draft)).to_bytes())
        self._keep(draft, self._shard_name(number))

    def finish(self, shards: int) -> tuple[list[dict[str, Any]], list[tuple[int, str, str]]]:
        """Once it has so many. Returns the manifest's list of them, and the skipped samples."""
        listed, skipped = [], []
        for number in range(shards):
            index = self.read_index(number)
            listed.append(
                {"name": self._shard_name(number), "samples": len(index.starts), "bytes": index.size}
            )
            skipped += index.skipped
        manifest = self.manifest._replace(shards=listed)
        was_finished = self._stored() == manifest
        if skipped and not (was_finished and (self.folder / REPORT).exists()):
            rows = (json.dumps(dict(zip(("index", "origin", "cause"), row, strict=True))) for row in skipped)
            self._put(REPORT, "".join(f"{row}\n" for row in rows).encode())
        if not was_finished:
            self._put(MANIFEST, manifest.to_bytes())
        return listed, skipped

    def _stored(self) -> Manifest:
        return Manifest.parse((self.folder / MANIFEST).read_bytes(), self.folder / MANIFEST)

    def _shard_name(self, number: int) -> str:
        return shard_name(number, self.manifest.settings["format"])

    def _put(self, name: str, data: bytes) -> None:
        (draft := self.new_draft()).write_bytes(data)
        self._keep(draft, name)

    def _keep(self, draft: Path, name: str) -> None:
        _sync_file(draft)
        draft.replace(self.folder / name)
        _sync_file(self.folder)


def _difference(old: Manifest, new: Manifest) -> str:
    if old.source["samples"] != new.source["samples"]:
        return f"from {old.source['samples']:,} samples, but the source now has {new.source['samples']:,}"
    for name, value in new.settings.items():
        if (earlier := old.settings.get(name)) != value:
            return f"with other settings: {name} was {earlier}, and is now {value}"
    if (old.source, old.classes) != (new.source, new.classes):
        return "from another source, or a file's name, size, time or target has changed since"
    return ""


def _sync_file(path: Path) -> None:
    with open_descriptor(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot sync a directory.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
