"""How the commands choose their source, and what they print about unusual input."""

import json
import resource
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from samples import members, picture, write_folder, write_parquet, write_tar

import warpfeed as wf
from warpfeed import datasets
from warpfeed.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a command's exit status, stdout and stderr. The directory `in` has four images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    write_folder(tmp_path / "in", range(4))

    def run_command(*arguments):
        status, message = 0, ""
        try:
            main(arguments)
        except SystemExit as exit:
            status, message = (1, f"{exit.code}\n") if isinstance(exit.code, str) else (exit.code, "")
        stdout, stderr = capsys.readouterr()
        return status, stdout, stderr + message

    return run_command


def parse_strict_json(text):
    value = json.loads(text, parse_constant=pytest.fail)
    json.dumps(value, ensure_ascii=False).encode()  # raises for a lone surrogate
    return value


def write_metadata(path):
    parquet.write_table(pyarrow.table({"caption": ["owl"]}), path)


@pytest.mark.parametrize("command", ["check", "stats"])
def test_command_fails_where_a_loader_cannot_open_the_labels(run_command, command):
    write_tar(Path("a.tar"), [("0.jpg", picture(0)), ("0.cls", b"owl")])
    write_parquet(Path("a.parquet"), [picture(0)], [None])
    Path("in/empty").mkdir()
    for source, cause in (
        ("a.tar", "cls cannot be read"),
        ("a.parquet", "null"),
        ("in", "empty holds no images"),
    ):
        status, _, stderr = run_command(command, source)
        assert (status, cause in stderr) == (1, True)
        assert run_command(command, source, "--no-labels")[::2] == (0, "")
    Path("in/stray.jpg").write_bytes(picture(0))
    assert "empty holds no images" in run_command(command, "in")[2]


def test_img2dataset_output_is_read_by_its_tars(run_command):
    for name in "00000", "00001":
        write_tar(Path(f"web/{name}.tar"), [("0.jpg", picture(0)), ("0.txt", b"owl")])
        write_metadata(f"web/{name}.parquet")
    status, stdout, stderr = run_command("check", "web")
    assert (status, "Checked 2 images" in stdout, "has no cls members" in stderr) == (0, True, True)


@pytest.mark.parametrize("other_type", ["images", "parquet"])
def test_directory_with_two_types_of_source_needs_a_choice(run_command, other_type):
    write_tar(Path("mixed/a.tar"), members(range(3)))
    if other_type == "images":
        Path("mixed/teaser.jpg").write_bytes(picture(0))
    else:
        write_parquet(Path("mixed/b.parquet"), [picture(0)], [0])
    assert "several types of source: tar (a.tar) and" in run_command("check", "mixed")[2]
    assert "Checked 3 images" in run_command("check", "mixed", "--source-type", "tar")[1]
    assert "Checked 1 images" in run_command("check", "mixed", "--source-type", other_type)[1]


@pytest.mark.parametrize("names", [("train", "val2017"), ("00000", "00001")], ids=["splits", "img2dataset"])
def test_directories_that_are_no_classes_give_no_labels(run_command, names):
    for name in names:
        write_folder(Path("data", name), range(2))
    write_metadata("data/00000.parquet" if names[0] == "00000" else "data/metadata.parquet")
    assert "not classes. Pass a directory" in run_command("preprocess", "data", "out")[2]
    assert "not classes. All images are read" in run_command("check", "data")[2]


def test_class_directories_are_read_beside_their_metadata_and_archive(run_command):
    write_metadata("in/metadata.parquet")
    assert run_command("check", "in")[::2] == (0, "")
    write_tar(Path("in/backup.tar"), members([0]))
    _, stdout, stderr = run_command("check", "in")
    assert ("Checked 4 images" in stdout, "backup.tar" in stderr) == (True, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check pointer.zip", "pointer.zip is a Git LFS pointer"),
        ("check loop", "loop is a symbolic link to loop, which leads back to itself"),
        ("preprocess in loop/out", "loop is a symbolic link to loop"),
        ("preprocess in pointer.zip/out", "pointer.zip is a file"),
        ("preprocess wds wds/small", "inside the source"),
        ("preprocess wds/**/*.tar alias/small", "inside the source"),
        ("preprocess in out --target txt", "--target does not apply"),
        ("check in --ignore-index 9", "requires --masks"),
    ],
)
def test_error_names_its_cause(run_command, line, message):
    Path("pointer.zip").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("loop").symlink_to("loop")
    Path("alias").symlink_to(write_tar(Path("wds/a.tar"), members([0])).parent)
    status, _, stderr = run_command(*line.split())
    assert (status, message in stderr) == (1, True)
    assert not Path("wds/small").exists()


def test_names_cannot_inject_lines_or_terminal_commands(run_command):
    name = "a.\nINJECTED\nINJECTED\r\x1b[2J\x85\u2028\u202e\udcff"
    Path("in/odd").rename(f"in/{name}")
    Path(f"in/even/{name}.jpg").touch()
    Path(f"in/{name}.jpg").write_bytes(picture(0))
    write_folder(Path("valid"), range(2))
    for arguments in [
        ("check", "in"),
        ("stats", "in"),
        ("stats", "in", "--skip-bad"),
        ("preprocess", "in", "out"),
        ("preprocess", "valid", name),
        ("preview", "valid", "--out", f"{name}.png"),
        ("check", f"missing{name}"),
        ("check", "in", name),
    ]:
        lines = "".join(run_command(*arguments)[1:]).split("\n")
        assert any("INJECTED" in line for line in lines), arguments
        assert all(line.isprintable() and not line.startswith("INJECTED") for line in lines), arguments
    assert r"a.\nINJECTED" in run_command("stats", "in")[2]


def test_json_is_strict_and_alone_on_stdout(run_command):
    Path("in/odd").rename("in/\udcff")
    Path("recipe.py").write_text(
        "from warpfeed import ops\nprint('loading')\nrecipe = [ops.Lambda(lambda x: x / 0)]"
    )
    result = parse_strict_json(run_command("stats", "in", "--ops", "recipe.py:recipe", "--json")[1])
    assert (result["mean"], result["classes"]) == ([None] * 3, {"even": 2, "\\udcff": 2})
    for arguments in ["\udcff"], ["in", "--unknown"]:
        assert "error" in parse_strict_json(run_command("check", *arguments, "--json")[1])


@pytest.mark.parametrize(
    "url",
    ["memory://user@corp:SECRET@host/a.tar", "memory://host/a.tar?SECRET", "memory://u:a#SECRET@host/a"],
)
def test_credentials_in_arguments_are_never_printed(run_command, url):
    for arguments in [
        ("check", url, "--json"),
        ("check", url, "--source-type", "table"),
        ("check", "in", url),
        ("check", "in", f"--masks={url}"),
        ("stats", "in", "--ops", f"{url}:recipe"),
        ("preprocess", "in", url),
        ("demo", url),
    ]:
        status, *outputs = run_command(*arguments)
        assert (status > 0, "SECRET" in "".join(outputs)) == (True, False), arguments


def test_credentials_in_a_datasets_names_and_errors_are_never_stored(tmp_path):
    class RemoteDataset(list):
        def name(self, index):
            return f"https://SECRET@host{index}/{index}.jpg?token=SECRET"

        def __getitem__(self, index):
            if index:
                raise OSError(f"404 for {self.name(index)}")
            return picture(0), 0

    output = wf.preprocess(RemoteDataset(range(2)), [], tmp_path, on_error="skip", device="cpu")
    assert output.skipped == [(1, "https://host1/1.jpg", "404 for https://host1/1.jpg")]
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.iterdir())


def test_check_of_many_compressed_shards_needs_few_descriptors(tmp_path, kernels):
    for index in range(400):
        write_tar(tmp_path / f"{index}.tar.gz", members([0]), "w:gz")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 240, limits[1]))
    try:
        assert wf.check(datasets.Shards(tmp_path), device=kernels) == (400, [], [])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


BLACK, RED, BLUE = [0, 0, 0], [255, 0, 0], [0, 0, 255]


@pytest.mark.parametrize(
    ("values", "palette", "message"),
    [
        ([0, 1, 1], BLACK + BLUE, "index 1 has the colour (0, 0, 255), in others (255, 0, 0)"),
        ([0, 3, 3], BLACK * 3 + BLUE, "the colour (0, 0, 255) has index 3, in others 2"),
        ([0, 76, 29], None, "has no palette, and has the value 29"),
        ([0, 3, 3], BLACK * 3 + [7, 7, 7], "index 3 has the grey value 7"),
    ],
)
def test_check_reports_masks_whose_palettes_disagree(run_command, values, palette, message):
    masks = [([0, 1, 2], BLACK + RED + BLUE)] * 2 + [
        ([0, 1, 1], BLACK + RED),
        ([0, 1, 2], None),
        (values, palette),
    ]
    for directory in "images", "masks":
        Path(directory).mkdir()
    for index, (mask_values, mask_palette) in enumerate(masks):
        Image.new("RGB", (3, 1)).save(f"images/{index}.png")
        mask = Image.fromarray(np.uint8([mask_values]))
        if mask_palette:
            mask.putpalette(mask_palette)
        mask.save(f"masks/{index}.png")
    status, stdout, _ = run_command("check", "images", "--masks", "masks", "--json")
    [finding] = json.loads(stdout)["uncertain"]
    assert (status, finding["index"], message in finding["cause"]) == (0, 4, True)
    assert "Uncertain: 1\n" in run_command("check", "images", "--masks", "masks")[1]


def test_preview_shows_indices_for_names_that_the_font_lacks(run_command):
    def draw_preview(class_name, file_name):
        (directory := Path(f"{class_name}-{file_name}", class_name)).mkdir(parents=True)
        Image.new("RGBA", (8, 8)).save(directory / file_name, "PNG")
        run_command("preview", str(directory.parent), "--background", "0,0,255")
        return Image.open("warpfeed-preview.png").copy()

    image = draw_preview("猫", "写真.png")
    assert image == draw_preview("0", "sample 0")
    assert image != draw_preview("cat", "photo.png")
    assert image.getpixel((99, 99)) == image.getpixel((333, 99)) == (0, 0, 255)
