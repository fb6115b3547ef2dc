"""Which members of a tar become samples: names, links, file types and limits."""

import gzip
import io
import subprocess
import tarfile
import warnings
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import checked_labels, members, picture, write_tar

from warpfeed import datasets
from warpfeed.datasets.shelf import MissingTargetError

HARD, SYMBOLIC = tarfile.LNKTYPE, tarfile.SYMTYPE


def write_tar_with_links(path, entries, mode="w"):
    """Write `entries`, each (name, bytes) or (name, link type, link target)."""
    with tarfile.open(path, mode) as tar:
        for name, *fields in entries:
            info = tarfile.TarInfo(name)
            if len(fields) == 2:
                info.type, info.linkname = fields
            else:
                info.size = len(fields[0])
            tar.addfile(info, io.BytesIO(fields[0]))
    return path


def read_sample_or_error(dataset, index):
    try:
        return dataset[index]
    except OSError as error:
        return str(error)


def test_keys_with_dots_load_with_the_advised_image_argument(tmp_path):
    keys = ["31.07", "31.08", "32.01", "33"]
    files = [
        part for n, key in enumerate(keys) for part in [(f"{key}.jpg", picture(n)), (f"{key}.cls", b"%d" % n)]
    ]
    path = write_tar(tmp_path / "a.tar", files)
    with pytest.raises(ValueError, match=r"31\.07\.jpg and 31\.08\.jpg are one sample.*image='\*'\.$"):
        datasets.Shards(path)
    assert checked_labels(datasets.Shards(path, image="*")) == [0, 1, 2, 3]
    assert len(datasets.Shards(path, image="*", target=None)) == 4
    dataset = datasets.Shards(path, image="07.jpg", target=None)
    assert read_sample_or_error(dataset, 1) == "the sample has no 07.jpg, only 01.jpg, 01.cls"
    with pytest.raises(MissingTargetError, match=r"image='\*'"):
        datasets.Shards(write_tar(tmp_path / "b.tar", files[2:6]))


@pytest.mark.parametrize("target", ["cls", None])
def test_images_with_unknown_extensions_load_by_signature(tmp_path, target):
    names = ["0.jpg", "1", "2.img", "3.jpg_large", "4.apng"]
    files = [(name, picture(n)) for n, name in enumerate(names)] + [(f"{n}.cls", b"%d" % n) for n in range(5)]
    path = write_tar(
        tmp_path / "a.tar", [*files, ("README", b"text"), ("._0.jpg", b"\0\5\x16\7"), ("0.npy", b"\0")]
    )
    with warnings.catch_warnings(action="error"):
        assert list(datasets.Shards(path, target=target)) == [
            (picture(n), n if target else -1) for n in range(5)
        ]


@pytest.mark.parametrize(
    ("name", "data", "description"),
    [
        ("b.heic", b"\0\0\0\x18ftypheic", "a HEIC image"),
        ("b.raw", b"\0\1\2", "of an unknown format"),
        (".b.jpg", picture(1), "hidden"),
    ],
    ids=["heic", "raw", "hidden"],
)
def test_omitted_members_are_named_on_every_open(tmp_path, name, data, description):
    path = write_tar(tmp_path / "a.tar", [*members([0]), (name, data)])
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"'{name}', which is {description}"):
            assert len(datasets.Shards(path)) == 1


LABEL_NAMES = ["x", "y", "d/x", "d/y", "e"]
LINK_TARGETS = [*LABEL_NAMES, "d", "e/x", "../x", "e/../y", "./x", "missing"]


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(LABEL_NAMES))
        | st.tuples(st.sampled_from(LABEL_NAMES), st.just(HARD), st.sampled_from(LABEL_NAMES[:4]))
        | st.tuples(
            st.sampled_from(LABEL_NAMES), st.just(SYMBOLIC), st.sampled_from(["x", "y", "d", "missing"])
        ),
        max_size=6,
        unique_by=lambda entry: entry[0],
    ),
    st.sampled_from(LINK_TARGETS),
)
def test_a_linked_label_equals_the_file_that_gnu_tar_extracts(tmp_path_factory, entries, link_target):
    directory = tmp_path_factory.mktemp("links")
    entries = [entry if len(entry) > 1 else (entry[0], b"%d" % n) for n, entry in enumerate(entries)]
    entries += [("d/z", b"9"), ("a.jpg", picture(0)), ("a.cls", SYMBOLIC, link_target), *members([1])]
    path = write_tar_with_links(directory / "a.tar", entries)
    subprocess.run(["tar", "-xf", path], cwd=directory, capture_output=True)
    with warnings.catch_warnings(action="ignore"):
        actual = read_sample_or_error(datasets.Shards(path), 0)
    if (directory / "a.cls").is_file():
        assert actual == (picture(0), int((directory / "a.cls").read_text()))
    else:
        assert actual.startswith("its cls is a")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_hard_link_takes_the_previous_entry_and_a_symbolic_link_the_last(tmp_path, mode):
    entries = [
        *[("early.jpg", picture(0)), ("early.cls", HARD, "label"), ("label", b"1")],
        *[("hard.jpg", picture(1)), ("hard.cls", HARD, "./label")],
        *[("symbolic.jpg", SYMBOLIC, "blobs/2"), ("symbolic.cls", SYMBOLIC, "label")],
        *[("label", b"2"), ("blobs/2", picture(2))],
        *[("loop.jpg", SYMBOLIC, "loop.jpg"), ("loop.cls", b"3")],
        *[("absolute.jpg", SYMBOLIC, "/hard.jpg"), ("absolute.cls", b"4")],
    ]
    dataset = datasets.Shards(write_tar_with_links(tmp_path / "a.tar", entries, mode))
    assert [read_sample_or_error(dataset, index) for index in range(len(dataset))] == [
        "its cls is a hard link to label, which is no earlier member of the tar",
        (picture(1), 1),
        (picture(2), 2),
        "it is a symbolic link to loop.jpg, which is a loop, or passes through more than 40 links",
        "it is a symbolic link to /hard.jpg, which is not a file in the tar",
    ]


def test_a_repeated_key_never_takes_another_samples_label(tmp_path):
    files = [("a.jpg", picture(1)), ("a.jpg", picture(2)), ("a.cls", b"1"), ("a.cls", b"2")]
    dataset = datasets.Shards(write_tar(tmp_path / "a.tar", [*files, *members([3, 3])]))
    assert "ambiguous" in read_sample_or_error(dataset, 1)
    assert checked_labels(dataset, on_error="skip") == [3, 3]


@pytest.mark.parametrize("depth", [101, 985, 100_000])
def test_json_above_the_depth_limit_is_a_bad_sample(tmp_path, depth):
    files = [(f"{n}.json", b"[" * n + b"]" * n) for n in (100, depth)]
    path = write_tar(tmp_path / "a.tar", [*files, ("100.jpg", picture(0)), (f"{depth}.jpg", picture(1))])
    dataset = datasets.Shards(path, target="json")
    assert str(dataset[0][1]) == "[" * 100 + "]" * 100
    assert read_sample_or_error(dataset, 1).endswith("exceeds the limit of 100")


@pytest.mark.parametrize("header_type", [b"x", b"g", b"L", b"K"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_oversized_extended_header_is_refused(tmp_path, header_type, compress):
    info = tarfile.TarInfo("header")
    info.type, info.size = header_type, 8 * 10**9
    (tmp_path / "a.tar").write_bytes(compress(info.tobuf(tarfile.USTAR_FORMAT) + bytes(10240)))
    with pytest.raises(ValueError, match="claims 8,000,000,000 bytes, and the limit is 1,048,576"):
        datasets.Shards(tmp_path / "a.tar")


def test_a_long_chain_of_extended_headers_is_refused(tmp_path):
    info = tarfile.TarInfo("header")
    info.type = tarfile.XHDTYPE
    (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.USTAR_FORMAT) * 2000 + bytes(10240))
    with pytest.raises(ValueError, match="consecutive pax"):
        datasets.Shards(tmp_path / "a.tar")


@pytest.mark.parametrize("dataset_type", [datasets.Shards, datasets.Parquet])
def test_the_error_for_another_file_type_describes_it(tmp_path, dataset_type):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("owl/1.jpg", picture(0))
    for description, data in {
        "a zip archive": buffer.getvalue(),
        "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "an HTML page": b"<!DOCTYPE html>",
        "an empty file": b"",
        "a zero-filled file": bytes(50_000),
    }.items():
        (tmp_path / "shard").write_bytes(data)
        with pytest.raises(ValueError, match=f"shard: it is {description}"):
            dataset_type(tmp_path / "shard")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="loop is a symbolic link in a loop"):
        dataset_type(tmp_path / "loop")
    for parameter in "image", "target":
        with pytest.raises(TypeError, match=f"{parameter} must be one name"):
            dataset_type(tmp_path / "shard", **{parameter: ["a", "b"]})


def test_the_error_for_a_tar_of_tars_names_a_member(tmp_path):
    inner = write_tar(tmp_path / "inner.tar", members([0])).read_bytes()
    with pytest.raises(FileNotFoundError, match=r"'n01\.tar', which is a tar archive\. Extract"):
        datasets.Shards(write_tar(tmp_path / "a.tar", [("n01.tar", inner)]))


def test_numeric_targets_keep_their_values_across_shards(tmp_path):
    def open_shards(target, *shards):
        return datasets.Shards(
            [
                write_tar(
                    tmp_path / f"{target}{shard_index}.tar",
                    [
                        (f"{v}.{e}", d)
                        for v in values
                        for e, d in [("jpg", picture(0)), (target, str(v).encode())]
                    ],
                )
                for shard_index, values in enumerate(shards)
            ],
            target=target,
            image="*",
        )

    assert open_shards("cls", [2**63 + 1, 1], [2]).targets.tolist() == [2**63 + 1, 1, 2]
    assert open_shards("cls", [2**63], [-1]).targets == [2**63, -1]
    assert open_shards("json", [2**53 + 1], [0.5]).targets == [2**53 + 1, 0.5]
    assert repr(open_shards("json", [1, 2], [3, 0.5]).targets) == "array([1. , 2. , 3. , 0.5])"


def test_a_broken_link_to_a_shard_is_named(tmp_path):
    (tmp_path / "a.tar").symlink_to(".git/annex/objects/key.tar")
    with pytest.raises(FileNotFoundError, match=r"a\.tar is a broken link to \.git/annex.*git annex get"):
        datasets.Shards(tmp_path)
