"""The manifest of an output counts, however its shards are named."""

import json
import shutil

import pytest
from samples import checked_labels, members, pairs, picture, write_tar
from shard_server import serve_shards  # noqa: F401

import warpfeed as wf
from warpfeed import datasets, ops


class LabelledSamples(list):
    classes = ("owl", "wren")


def write_output(directory, samples=None, recipe=(), **options):
    samples = LabelledSamples(pairs(range(6))) if samples is None else samples
    wf.preprocess(samples, recipe, directory, shard_size=2, device="cpu", progress=False, **options)
    return directory


def edit_manifest(directory, **fields):
    path = directory / "warpfeed.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def output(server):
    return write_output(server.folder / "parent/output")


def list_ways_to_name(output, server):
    """Return values of `files` that each name at least the first two shards."""
    links = output.parent.with_name("links")
    links.mkdir()
    for n in range(2):
        (links / f"{n}.tar").symlink_to(output / f"images-00000{n}.tar")
    return [
        output,
        output.parent,
        f"{output}/*.tar",
        f"{output.parent}/**/*.tar",
        sorted(output.glob("*.tar")),
        f"{output}/images-{{000000..000001}}.tar",
        f"{server.url}/parent/output/images-{{000000..000001}}.tar?token=made-up",
        links,
    ]


def test_a_complete_output_opens_with_its_classes(output, server):
    for files in list_ways_to_name(output, server):
        dataset = datasets.Shards(files)
        assert dataset.classes == ["owl", "wren"]
        assert checked_labels(dataset) in ([0, 1, 2, 3], [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda output: edit_manifest(output, shards=None), "is not finished"),
        (
            lambda output: (output / "images-000002.tar").unlink(),
            r"is incomplete.*000002\.tar does not exist",
        ),
        (lambda output: (output / "images-000002.tar").write_bytes(b"0"), r"000002\.tar has 1 bytes"),
        (lambda output: (output / "warpfeed.json").unlink(), r"warpfeed\.json does not exist"),
        (lambda output: (output / "images-000001.index.npz").unlink(), r"000001\.index\.npz does not exist"),
    ],
)
def test_an_incomplete_output_is_refused(output, server, damage, message):
    damage(output)
    for files in list_ways_to_name(output, server):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            datasets.Shards(files)


def test_tars_without_indexes_or_manifest_are_plain_shards(output):
    for path in *output.glob("*.index.*"), output / "warpfeed.json":
        path.unlink()
    assert checked_labels(datasets.Shards(output)) == list(range(6))


def test_a_parent_is_refused_for_an_output_without_finished_shards(output):
    (other := output.with_name("other")).mkdir()
    shutil.copy(output / "warpfeed.json", other)
    edit_manifest(other, shards=None)
    with pytest.raises(ValueError, match="other is not finished"):
        datasets.Shards(output.parent)
    shutil.copy(output / "warpfeed.json", other)
    with pytest.raises(FileNotFoundError, match="other is incomplete"):
        datasets.Shards(output.parent)


@pytest.mark.parametrize("name", ["images-000000.tar", "images-000000.index.npz", "warpfeed.json"])
def test_a_placeholder_in_an_output_is_described(output, name):
    (output / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=f"{name}.*a Git LFS pointer"):
        datasets.Shards(output)


def test_a_shard_that_the_manifest_does_not_list_is_refused(output):
    shutil.copy(output / "images-000000.tar", output / "images-000003.tar")
    with pytest.raises(ValueError, match=r"000003\.tar is not listed"):
        datasets.Shards(f"{output}/*.tar")


def test_a_source_with_an_output_inside_is_refused(output):
    source = write_tar(output.parent / "source.tar", members(range(6)))
    for files in output.parent, f"{output.parent}/**/*.tar":
        with pytest.raises(ValueError, match=r"includes both .*output, which preprocess wrote.*source\.tar"):
            datasets.Shards(files)
    assert len(datasets.Shards([source, output], target=None)) == 12


def test_outputs_are_joined_only_with_equal_classes_ops_and_target_types(output):
    other = write_output(output.with_name("second"))
    assert len(datasets.Shards(output.parent)) == 12
    edit_manifest(other, classes=["owl", "yak"])
    for files in [output, other], output.parent, f"{output.parent}/*/*.tar":
        with pytest.raises(ValueError, match=r"label 1 is 'yak' in the former, but 'wren'.*classes=names"):
            datasets.Shards(files)
    resized = write_output(output.with_name("resized"), recipe=[ops.CenterCrop(8)])
    with pytest.raises(
        ValueError, match=r"output was written with ops=\[\] and .*resized with ops=.*CenterCrop"
    ):
        datasets.Shards([output, resized])
    floats = write_output(output.with_name("floats"), LabelledSamples([(picture(0), 0.5)]))
    with pytest.raises(ValueError, match=r"output has int64 and .*floats has float64"):
        datasets.Shards([output, floats])


def test_arrays_open_by_glob_and_by_parent(tmp_path):
    output = write_output(tmp_path / "output", recipe=[ops.CenterCrop(12)], format="npy")
    for files in tmp_path, f"{output}/*.npy":
        assert checked_labels(datasets.Shards(files)) == list(range(6))


@pytest.mark.parametrize(
    "stems",
    [
        ("trainset", "testset"),
        ("train", "eval"),
        ("trainval", "test"),
        ("train/train-0", "test/train-0"),
        ("catsTrain", "catsTest"),
    ],
)
def test_a_directory_with_several_splits_is_refused_with_a_working_glob(tmp_path, stems):
    for stem in stems:
        write_tar(tmp_path / f"{stem}.tar", members([0]))
    with pytest.raises(ValueError, match="several splits") as raised:
        datasets.Shards(tmp_path)
    assert all(f"{stem}.tar" in str(raised.value) for stem in stems)
    assert len(datasets.Shards(str(raised.value).split("'")[1])) == 1


def test_words_that_contain_a_split_name_are_no_split(tmp_path):
    for stem in "train", "contest", "valley", "device", "LATEST":
        write_tar(tmp_path / f"{stem}.tar", members([0]))
    assert len(datasets.Shards(tmp_path)) == 5


def test_identity_follows_order_and_labels_but_not_location(output, tmp_path):
    tars = [write_tar(tmp_path / f"tars/{n}.tar", members([n])) for n in range(2)]
    relabelled = write_tar(tmp_path / "relabelled.tar", [members([1])[0], ("00001.cls", b"2")])
    variants = [output, tars[0].parent, tars[::-1], [tars[0], relabelled]]
    identities = [datasets.Shards(files).compute_identity() for files in variants]
    assert len(set(identities)) == len(variants)
    for n, directory in enumerate(variants[:2]):
        assert (
            datasets.Shards(shutil.copytree(directory, tmp_path / f"copy{n}")).compute_identity()
            == identities[n]
        )
