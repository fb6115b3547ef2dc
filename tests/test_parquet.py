"""Parquet files in Hugging Face's layout, against what Arrow reads."""

import json
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from samples import checked_labels, picture, write_parquet

import warpfeed as wf
from warpfeed import datasets
from warpfeed.datasets import native

IN_PLACE = [
    {},
    {"compression": "none"},
    {"use_dictionary": False, "row_group_size": 7},
    {"dictionary_pagesize_limit": 3000, "data_page_size": 5000, "write_batch_size": 4},
    {"data_page_version": "2.0", "use_dictionary": False, "write_page_checksum": True},
    {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
]
UNPACKED = [
    {"compression": "zstd", "row_group_size": 7},
    {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}},
]


@pytest.mark.parametrize("options", IN_PLACE + UNPACKED, ids=str)
def test_every_encoding(device, tmp_path, cache_folder, options):
    labels = [*range(30), 3, 3, 29, 0]
    write_parquet(tmp_path / "data/0.parquet", map(picture, labels), labels, **options)
    write_parquet(tmp_path / "data/1.parquet", [picture(40)], [40])
    assert sorted(checked_labels(datasets.Parquet(tmp_path / "data"), device, shuffle=True)) == sorted(
        [*labels, 40]
    )
    assert len(list(cache_folder.glob("*.shard"))) == (options in UNPACKED)


def mixtures(random, count):
    """Noise, runs, and repeats of earlier bytes, which Snappy turns into literals and all kinds of copy."""
    data = random.bytes(9)
    for _ in range(count):
        start = len(data)
        for _ in range(random.integers(1, 6)):
            size, back = int(2 ** random.uniform(0, 17)), int(len(data) ** random.uniform())
            data += [random.bytes(size), random.bytes(3) * (size // 9 + 1), data[-back:][:size]][
                random.integers(3)
            ]
        yield data[start:]


@given(seed=st.integers(0, 2**32), options=st.sampled_from(IN_PLACE))
def test_any_bytes_come_back(tmp_path, seed, options):
    files = list(mixtures(np.random.default_rng(seed), 12))
    dataset = datasets.Parquet(write_parquet(tmp_path / f"{seed}.parquet", files, range(12), **options))
    assert list(dataset) == [(file, label) for label, file in enumerate(files)]


@given(seed=st.integers(0, 2**32))
def test_a_file_that_rots_after_indexing_is_read_within_bounds(tmp_path, seed):
    random = np.random.default_rng(seed)
    path = write_parquet(tmp_path / f"{seed}.parquet", map(picture, range(8)), range(8))
    dataset, data = datasets.Parquet(path), np.fromfile(path, np.uint8)
    data[random.integers(len(data), size=30)] = random.integers(256, size=30)
    data.tofile(path)
    fetched, buffer = dataset.fetch(np.arange(8), 1), np.full((8, 2000), 7, np.uint8)
    native.read(fetched.spans, buffer.ravel(), 2000 * np.arange(8) + 100, 1)
    for number, row in enumerate(buffer):
        assert set(row[:100]) == set(row[100 + len(picture(number)) :]) == {7}


def test_columns_and_class_names(tmp_path):
    features = {"info": {"features": {"fine": {"names": ["owl", "yak"], "_type": "ClassLabel"}}}}
    columns = {"img": [picture(0), picture(1)], "fine": [1, 0], "text": ["an owl", "猫"], "score": [0.5, 2]}
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table(columns, metadata={"huggingface": json.dumps(features)}), path)
    for target in "fine", "text", "score":
        assert list(datasets.Parquet(path, target=target)) == list(
            zip(columns["img"], columns[target], strict=True)
        )
    assert datasets.Parquet(path, target="fine").classes == ["owl", "yak"]
    with pytest.raises(ValueError, match=r"a\.parquet: it has no column 'label'.*img, fine, text, score"):
        datasets.Parquet(path)
    with pytest.raises(ValueError, match=r"no column of images called 'text'\. Choose with image= among img"):
        datasets.Parquet(path, image="text", target=None)
    other = write_parquet(tmp_path / "b.parquet", [picture(2)], [0])
    parquet.write_table(parquet.read_table(other).rename_columns(["img", "fine"]), other)
    with pytest.raises(ValueError, match=r"b\.parquet names its classes differently"):
        datasets.Parquet([path, other], target="fine")


def test_nulls_are_bad_samples(device, tmp_path):
    files = [picture(0), None, picture(2), picture(3)]
    dataset = datasets.Parquet(write_parquet(tmp_path / "a.parquet", files, [0, 1, None, 3]))
    with pytest.raises(wf.ImageError, match=r"a\.parquet#row 1: the row holds no image"):
        checked_labels(dataset, device, batch_size=2)
    assert checked_labels(dataset, device, on_error="skip") == [0, 3]


def test_files_that_are_not_parquet(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [picture(0)], [0])
    for data in path.read_bytes()[:-20], b"", b"version https://git-lfs":
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"Cannot index .*a\.parquet"):
            datasets.Parquet(path)


def write_columns(path, labels, images=None, metadata=None, **options):
    images = [picture(0)] * len(labels) if images is None else images
    parquet.write_table(pyarrow.table({"image": images, "label": labels}, metadata=metadata), path, **options)
    return path


@pytest.mark.parametrize(
    "labels",
    [
        pyarrow.array([2**64 - 1, 2**63 + 1, 1], pyarrow.uint64()),
        pyarrow.array([True, False]),
        pyarrow.array(["owl", "yak\0"]).dictionary_encode(),
        pyarrow.array([[1.0, float("inf")], [], [None]]),
        pyarrow.array([{"ids": [2**62 + 1], "name": "owl"}]),
    ],
    ids=lambda labels: str(labels.type),
)
def test_targets_keep_their_types_and_values(tmp_path, labels):
    path = write_columns(tmp_path / "a.parquet", labels)
    for _ in range(2):  # the second time from the cached index
        assert repr([target for _, target in datasets.Parquet(path)]) == repr(labels.to_pylist())


@pytest.mark.parametrize(
    "labels",
    [
        pyarrow.array([Decimal("1.10")]),
        pyarrow.array([date(2020, 1, 1)]),
        pyarrow.array([1], pyarrow.timestamp("ns")),
        pyarrow.array([{"bytes": b"mask", "path": "a.png"}]),
        pyarrow.array([[Decimal(1)]]),
        pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64())),
    ],
    ids=lambda labels: str(labels.type),
)
def test_targets_that_an_index_cannot_preserve_are_refused(tmp_path, labels):
    with pytest.raises(ValueError, match=r"column 'label' has the type .*Cast the column"):
        datasets.Parquet(write_columns(tmp_path / "a.parquet", labels), image="image")


def test_files_must_agree_on_the_target_type(tmp_path):
    columns = [[True], [None], [1], pyarrow.array([2], pyarrow.int8()), [0.5]]
    paths = [write_columns(tmp_path / f"{n}.parquet", labels) for n, labels in enumerate(columns)]
    assert datasets.Parquet(paths[:2]).targets.dtype == bool
    assert datasets.Parquet(paths[2:4]).targets.tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"type int in .*3\.parquet, but float in .*4\.parquet"):
        datasets.Parquet(paths[2:])


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
@pytest.mark.parametrize("wrap", [bytes, lambda image: {"bytes": image, "path": "a.jpg"}])
def test_lists_of_one_image_load_and_other_lengths_are_bad_samples(tmp_path, compression, wrap):
    images = [[wrap(picture(n)) for n in row] for row in ([0], [1, 3], [], [3], [4])]
    path = write_columns(tmp_path / "a.parquet", range(5), images, compression=compression, row_group_size=2)
    dataset = datasets.Parquet(path)
    assert checked_labels(dataset, on_error="skip") == [0, 3, 4]
    with pytest.raises(OSError, match="a list of 2 images"):
        dataset[1]


@pytest.mark.parametrize("wrap", [dict, lambda feature: {"feature": feature}, lambda feature: [feature]])
def test_files_share_one_class_list_or_the_error_names_the_difference(tmp_path, wrap):
    paths = [
        write_columns(
            tmp_path / f"{n}.parquet",
            [0],
            metadata={"huggingface": json.dumps({"info": {"features": {"label": wrap({"names": names})}}})},
        )
        for n, names in enumerate([["owl", "yak"], ["owl", "yak"], ["owl"]])
    ]
    dataset = datasets.Parquet(paths[:2])
    assert all(index.classes is dataset.classes for index in dataset._indexes)
    with pytest.raises(ValueError, match=r"label 1 is no class in the former, but 'yak'.*ClassLabel"):
        datasets.Parquet(paths)
