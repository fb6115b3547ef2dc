"""CSV files as people and spreadsheets save them."""

import csv
import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import checked_labels, picture

from warpfeed import datasets
from warpfeed.datasets import csv_reader

CLEAN = "path,label\nin/a.jpg,owl\nin/b c.jpg,yak\nin/é.png,café\n"
EXPECTED = [("in/a.jpg", 1), ("in/b c.jpg", 2), ("in/é.png", 0)]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "in").mkdir()
    for number, name in enumerate(["a.jpg", "b c.jpg", "é.png"]):
        (tmp_path / "in" / name).write_bytes(picture(number))

    def table(text, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return datasets.Table(tmp_path / "t.csv", **options)

    return table


def listed(dataset):
    return [(path.removeprefix(dataset.root + "/"), label) for path, label in dataset]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("path,label", "Export of labels.xlsx"),
        CLEAN.replace("label", "label,note").replace("yak", "yak,,"),
        "No.,File,Species\n1,in/a.jpg,owl\n2,in/b c.jpg,yak\n3,in/é.png,café",
        "sep=;\n" + CLEAN.replace(",", ";") + ";\n;\n",
        CLEAN.replace(",", "\t").replace("path", "File Name ").replace("label", "Species"),
        CLEAN.replace(",", " , ").replace("\n", ",\n\n"),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.partition("\n")[2],
        "Birds, 2026\nExported by,someone\n\n" + CLEAN + "# the end\npath,label\n",
        ',LABEL,notes,image\n0,owl,"a, b\nc",in/a.jpg\n1,"yak",,in/b c.jpg\n2,café,,in/é.png',
        ",,\n," + CLEAN.partition("\n")[2].replace("\n", "\n,"),
        "0,in/a.jpg,owl\n1,in/b c.jpg,yak\n2,in/é.png,café",
        CLEAN.replace("path,label", "0,1"),
        CLEAN.replace("path,label", "Column1,Column2"),
        CLEAN.replace("path,label", "Exported by,someone\nrelative_path,species"),
        CLEAN.replace("path,label", "Exportiert von,mir\n\nBild,Art"),
        CLEAN.replace("path,label", "image.path,species,Remarks"),
        CLEAN.replace("\n", ",\n").replace("yak,", "yak,check this"),
        "# " + CLEAN + "# in/a.jpg,gnu\n# first, second\n",
        "\ufeff" + CLEAN.replace("yak\n", "yak\n\ufeffpath,label\n"),
        CLEAN.replace("in/a.jpg,owl", '"in/a.jpg" , "owl" '),
        CLEAN.replace(",", " "),
        "# " + CLEAN.replace(",", "   ").replace("   yak", "\tyak"),
        "List of all my birds\nowl in/a.jpg\nyak in/b c.jpg\ncafé in/é.png",
        'in/a.jpg owl\n"in/b c.jpg" yak\nin/é.png café',
        CLEAN.replace(",", "\t").replace("\towl", "\t\towl"),
        "```\n|path|label|\n|---|:---|\n| in/a.jpg | owl |\n| in/b c.jpg | yak |\n| in/é.png | café |\n```",
        'text\tpath\tlabel\n"Sunset\tin/a.jpg\towl\n"Hi" she said\tin/b c.jpg\tyak\n"5\tin/é.png\tcafé',
        'note,path,label\n"one\ntwo",in/a.jpg,owl\n,in/b c.jpg,yak\n,in/é.png,café',
        "url,path,label\nhttp://x/1.jpg,in/a.jpg,owl\nhttp://x/2.jpg,in/b c.jpg,yak\n,in/é.png,café",
    ],
)
def test_ways_to_save_one_table(table, text):
    dataset = table(text)
    assert (listed(dataset), dataset.classes) == (EXPECTED, ["café", "owl", "yak"])


def test_loading(device, table):
    assert checked_labels(table("in/é.png,2\nin/a.jpg,0.0\nin/b c.jpg,1e0"), device) == [2, 0, 1]


def test_options(table, tmp_path):
    assert listed(table("in/a.jpg 7\nin/é.png 3")) == [("in/a.jpg", 7), ("in/é.png", 3)]
    assert listed(
        table("id,x,y\na,1,\N{MINUS SIGN}2.5", path="ID", label="y", suffix=".jpg", root=tmp_path / "in")
    ) == [("a.jpg", -2.5)]
    assert (
        listed(table("file\nin/b c.jpg", labels=False))
        == listed(table("in/b c.jpg", labels=False))
        == [("in/b c.jpg", -1)]
    )
    assert table(CLEAN, classes=["yak", "gnu", "owl", "café"]).targets.tolist() == [2, 0, 3]
    assert table("in/a.jpg,747\nin/a.jpg,A320", label_type=str).classes == ["747", "A320"]
    assert listed(table(CLEAN.encode("cp1252"), encoding="cp1252")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CLEAN.encode("cp1252"), "not utf-8 text.*encoding="),
        (CLEAN + "in/a.jpg,", "line 5: the label '' is empty"),
        (CLEAN + "in/a.jpg,Owl", "line 5: the label 'Owl' is nearly 'owl'"),
        (CLEAN + "in/a.jpg,#N/A", "line 5: .* marks a missing value"),
        (CLEAN + "in/a.jpg,owl, barn", "line 5: there are 3 cells"),
        (CLEAN + 'in/a.jpg,"owl\nin/a.jpg,yak', "line 5: its quotes do not pair"),
        (CLEAN + "Total,3", "line 5: 'Total' has no image extension"),
        (CLEAN + ",owl", "line 5: the row has no path"),
        (CLEAN.replace("a.jpg", "a"), "line 2: 'in/a' has no image extension"),
        ("in/a,owl\nin/a.jpg,owl", "line 1: "),
        ("in/a.jpg,1\nin/a.jpg,n/a", "line 2: .* not a plain number"),
        ("in/a.jpg;1,5\nin/a.jpg;2,5", "line 1: .* not a plain number"),
        ("in/a.jpg;12\nin/a.jpg;1.200", "line 2: .* may be thousands"),
        ("path,x,y\nin/a.jpg,1,2", "several columns for the labels.*'x', 'y'"),
        ("id,path\n1,in/a.jpg", "no column for the labels"),
        ("image,mask\nin/a.jpg,in/é.png", "several columns could be"),
        ("in/a.jgp,gnu\nin/a.jpg,owl", "line 1: 'in/a.jgp' has no image extension"),
        ("image_a,0\nin/a.jpg,1", "line 1: 'image_a' has no image extension"),
        ("IMG_0042,gnu\nin/a.jpg,owl", "line 1: 'IMG_0042' has no image extension"),
        (",owl\nin/a.jpg,owl", "line 1: the row has no path"),
        ("a.jpg;owl\nin/a.jpg,yak\nin/é.png,gnu", "line 1: "),
        ("one,ant\ntwo,bee\nin/a.jpg,owl", "line 2: it is unclear whether this is the header"),
        (CLEAN + "#N/A,owl", "line 5: '#N/A' has no image extension"),
        ("in/a.jpg 0\nin/é.png\nin/a.jpg 1", "line 2: there are 1 cells"),
        ("path,text,label,note\nin/a.jpg,x,owl,\nin/a.jpg,x, y,owl,", "line 3: there are 5 cells"),
        ('path,label,text\nin/a.jpg,0,"Sunset\nin/é.png,1,pipe 12"', "line 2: .* continues to line 3"),
        ('path\tlabel\t"text\nin/a.jpg\t0\t12"\nin/é.png\t1\tx', "line 1: .* continues to line 2"),
        ('in/a.jpg\towl\nin/a.jpg\t"yak', "line 2: .* unclosed quote"),
        ("in/a.jpg,1,5\nin/é.png,2,6", "line 1: .*several columns.*index"),
        ("Name,John,\nin/a.jpg,5,owl", "line 1: there are several columns"),
        ("in/a.jpg,1e999", "line 1: .* too large"),
        ("https://user:secret@host/a.jpg,1", "line 1: the path 'https://host/a.jpg' is not"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "is a Git LFS pointer"),
        ("<!DOCTYPE html>\n<p>in/a.jpg</p>", "is an HTML page"),
        (b"PK\x03\x04\x14\x00", "is a zip archive.*xlsx"),
        (gzip.compress(CLEAN.encode(), mtime=0), "is a gzip"),
        ("a.jpg,1", "do not exist. Pass their folder as root="),
    ],
)
def test_doubts_name_the_file_and_the_cause(table, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message) as raised:
        table(text)
    assert "t.csv" in str(raised.value)


@given(
    names=st.lists(st.text("ab é猫,;\"'|#", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(table, tmp_path, names, separator, quoting):
    with open(tmp_path / "w.csv", "w", newline="", encoding="utf-8") as file:
        rows = [["label", "path"], *([name, "in/b c.jpg"] for name in names)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    dataset = datasets.Table(tmp_path / "w.csv", label_type=str)
    assert [dataset.classes[label] for label in dataset.targets] == names


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,1,7\nb c,2,8", {"label": 2}, [("a.jpg", 7), ("b c.jpg", 8)]),
        ("a,1,7\nb c,2,8", {"path": 0, "label": "1"}, [("a.jpg", 1), ("b c.jpg", 2)]),
        ("missing1,4\na,5", {}, [("missing1.jpg", 4), ("a.jpg", 5)]),
        ("id\na\n#d\n# the end", {"path": "id", "labels": False}, [("a.jpg", -1), ("#d.jpg", -1)]),
        ("a,1\nid,x\nb c,2", {"path": "id"}, [("a.jpg", 1), ("b c.jpg", 2)]),
        ("id,x,y,z\na,1,2,3.5", {"label": ["z", 1]}, [("a.jpg", [3.5, 1.0])]),
        ("id;x\na;1,125\nb c;-2", {"decimal": ","}, [("a.jpg", 1.125), ("b c.jpg", -2.0)]),
    ],
)
def test_column_options_with_suffix(table, tmp_path, text, options, expected):
    assert listed(table(text, root=tmp_path / "in", suffix=".jpg", **options)) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("missing,gnu\na,owl", {}, "line 1: it is unclear whether this is the header"),
        ("id,x\na,1\nTotal,1", {}, "line 3: 'Total' starts a row of totals"),
        ("id,id,x\na,a,1", {"path": "id"}, "line 1: several columns are called 'id'"),
        ("id,x,y\na,1,owl", {"label": ["x", "y"]}, "line 2: .* takes numeric columns"),
        ("id,x\na,1", {"label": ["x", "y"]}, "no column for label='y'"),
        ("id,x\na,1", {"label": []}, "must list numeric columns"),
        ("id,x\na,1", {"path": ["id"]}, "path must be the name of a column"),
        ("id;x\na;1.200", {"decimal": ","}, "line 2: .* not a plain number"),
    ],
)
def test_invalid_column_options(table, tmp_path, text, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        table(text, root=tmp_path / "in", suffix=".jpg", **options)


@pytest.mark.parametrize("delimiter", [",", " "])
def test_files_with_any_extension_are_samples(table, tmp_path, delimiter):
    names = ["in/scan", "in/photo.heic", "in/a.jpg", "#tag"]
    for name in names:
        (tmp_path / name).touch()
    text = "".join(f"{name}{delimiter}{label}\n" for label, name in enumerate(names))
    assert listed(table(text)) == [(name, label) for label, name in enumerate(names)]


def test_first_row_without_its_extension_is_not_a_header(table, tmp_path):
    with pytest.raises(ValueError, match="line 1: 'a' has no image extension"):
        table("a,gnu\nb c.jpg,owl", root=tmp_path / "in")


def test_single_column_may_contain_delimiters(table, tmp_path):
    (tmp_path / "Smith,  John.jpg").touch()
    dataset = table("in/a.jpg\nSmith,  John.jpg", labels=False)
    assert listed(dataset) == [("in/a.jpg", -1), ("Smith,  John.jpg", -1)]


def test_large_cells_load_without_changing_the_global_limit(table):
    limit = csv.field_size_limit()
    assert listed(table(f'polygon,path,label\n"{"1, " * limit}",in/a.jpg,7')) == [("in/a.jpg", 7)]
    assert csv.field_size_limit() == limit
    with pytest.raises(ValueError, match=r"line 2: the label '1+ is not a plain number"):
        table(f"in/a.jpg,1\nin/a.jpg,{'1' * limit}x")
    with pytest.raises(ValueError, match="line 2: it exceeds the limit of 16,777,216 characters"):
        table(f"path,label,polygon\nin/a.jpg,7,{'1' * csv_reader.MAX_LINE_LENGTH}")


@given(
    captions=st.lists(st.text('a 5",#', max_size=5), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    has_header=st.booleans(),
)
def test_unquoted_captions_never_drop_or_mislabel_a_row(table, captions, delimiter, has_header):
    rows = [["in/a.jpg", str(index), caption] for index, caption in enumerate(captions)]
    text = "\n".join(map(delimiter.join, [["path", "label", "caption"]] * has_header + rows))
    try:
        outcome = table(text, label=1).targets.tolist()
    except ValueError as error:
        outcome = str(error)
    assert outcome == list(range(len(rows))) or ", line " in outcome
