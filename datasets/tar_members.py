"""Listing a tar's files, with each link resolved as extracting the tar would resolve it."""

import posixpath
import tarfile
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from warpfeed.datasets.threads import check_stop

MAX_EXTENDED_HEADER_BYTES = 1 << 20
MAX_LINK_COUNT = 40  # the symbolic links that one name may pass through, as on Linux

_EXTENDED_HEADER_TYPES = (
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
)
_BLOCK_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    start: int = 0
    length: int = 0
    contents: Any = None  # the result of `inspect`, if any bytes were read
    error: str = ""  # why a link has no contents
    is_link: bool = False


class _SymbolicLink(NamedTuple):
    target: str


_Entry = Member | _SymbolicLink | None  # None is a directory or a special file
_Directory = dict[str, "_Directory | _Entry"]


class BoundedTarInfo(tarfile.TarInfo):
    """Validates each header's size before `tarfile` allocates it, or seeks by it."""

    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        if self.type in _EXTENDED_HEADER_TYPES and not 0 <= self.size <= MAX_EXTENDED_HEADER_BYTES:
            raise ValueError(
                f"its pax or GNU long-name header at byte {self.offset:,} claims {self.size:,} bytes, "
                f"and the limit is {MAX_EXTENDED_HEADER_BYTES:,}"
            )
        info = super()._proc_member(tar)  # type: ignore[misc]
        if not 0 <= info.size < 2**62:
            raise tarfile.ReadError(f"the header at byte {info.offset:,} claims {info.size:,} bytes")
        return info


def read_members(
    tar: tarfile.TarFile, get_prefix_length: Callable[[Member], int], inspect: Callable[[Member, bytes], Any]
) -> list[Member]:
    """Return the files and the links of `tar`, in order.

    A member's `contents` is the result of `inspect` for its first `get_prefix_length(member)` bytes.
    """
    entries: dict[str, _Entry] = {}  # the last one of each path
    listed: list[tuple[str, _Entry]] = []
    for info in tar:
        check_stop()
        name = posixpath.normpath(info.name)
        entry: _Entry = None
        if info.issparse():
            raise ValueError(f"{name} is stored as a sparse file. Pack it again without --sparse")
        if info.isfile():
            entry = Member(name, info.offset_data, info.size)
            if prefix := _read_prefix(tar, entry, get_prefix_length(entry)):
                entry = entry._replace(contents=inspect(entry, prefix))
        elif info.issym():
            entry = _SymbolicLink(info.linkname)
        elif info.islnk():  # refers to the last earlier entry
            missing = Member(
                name, error=f"a hard link to {info.linkname}, which is no earlier member of the tar"
            )
            entry = entries.get(posixpath.normpath(info.linkname).lstrip("/"), missing)
            entry = entry._replace(name=name, is_link=True) if isinstance(entry, Member) else entry
        entries[name.lstrip("/")] = entry
        listed.append((name, entry))

    root = _build_directory_tree(entries) if any(info.issym() for info in tar) else {}
    members = [
        _resolve_symbolic_link(name, entry, root) if isinstance(entry, _SymbolicLink) else entry
        for name, entry in listed
        if entry
    ]
    # A link's name may require other bytes than its file's did. Seek only forwards, for a compressed tar.
    rows = sorted((member.start, row) for row, member in enumerate(members) if member.is_link)
    for _, group in groupby(rows, key=itemgetter(0)):
        links = {row: members[row] for _, row in group}
        longest = max(links.values(), key=get_prefix_length)
        prefix = _read_prefix(tar, longest, get_prefix_length(longest))
        for row, link in links.items():
            data = prefix[: get_prefix_length(link)]
            members[row] = link._replace(contents=inspect(link, data) if data else None)
    return members


def measure_tar(tar: tarfile.TarFile) -> int:
    """Return the uncompressed size of `tar`, whose members have been read.

    tarfile takes a truncated or corrupt header for the end, which would lose samples. That is an error here.
    """
    size = tar.offset
    for block in iterate_blocks(tar, tar.offset):
        if block.strip(b"\0"):
            raise ValueError(f"it is damaged after byte {tar.offset:,}, or is several tars joined together")
        size += len(block)
    if size < tar.offset + tarfile.BLOCKSIZE:
        raise ValueError(f"it is cut short after byte {tar.offset:,}")
    return size


def iterate_blocks(tar: tarfile.TarFile, start: int) -> Iterator[bytes]:
    """Yield the uncompressed bytes of `tar` from the offset `start`."""
    stream: Any = tar.fileobj
    stream.seek(start)
    while block := stream.read(_BLOCK_BYTES):
        check_stop()
        yield block


def _read_prefix(tar: tarfile.TarFile, member: Member, max_length: int) -> bytes:
    if not (length := min(max_length, member.length)):
        return b""
    stream: Any = tar.fileobj
    stream.seek(member.start)
    return bytes(stream.read(length))


def _build_directory_tree(entries: dict[str, _Entry]) -> _Directory:
    root: _Directory = {}
    for path, entry in entries.items():
        *parents, name = path.split("/")
        directory = root
        for parent in parents:
            if not isinstance(child := directory.get(parent), dict):
                child = directory[parent] = {}
            directory = child
        directory.setdefault(name, entry or {})
    return root


def _resolve_symbolic_link(name: str, link: _SymbolicLink, root: _Directory) -> Member:
    """Follow `link` through the extracted tree, one path component at a time."""
    directories, link_count, cause = [root], 0, "is not a file in the tar"
    remaining = f"{posixpath.dirname(name)}/{link.target}".split("/")[::-1]
    while remaining and directories and not link.target.startswith("/"):
        if (component := remaining.pop()) == "..":
            directories.pop()
        elif component not in ("", "."):
            entry = directories[-1].get(component)
            if isinstance(entry, dict):
                directories.append(entry)
            elif isinstance(entry, Member) and not remaining:
                return entry._replace(name=name, is_link=True)
            elif not isinstance(entry, _SymbolicLink) or entry.target.startswith("/"):
                break
            elif (link_count := link_count + 1) < MAX_LINK_COUNT:
                remaining += reversed(entry.target.split("/"))
            else:
                cause = f"is a loop, or passes through more than {MAX_LINK_COUNT} links"
                break
    return Member(name, error=f"a symbolic link to {link.target}, which {cause}")
