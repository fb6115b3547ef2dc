import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import warpfeed as wf
from warpfeed.datasets.file_types import describe_file_type

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def write_bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.jpg"))


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.jpg", b"")


NON_IMAGES = {
    "Git LFS pointer": LFS_POINTER,
    "git-annex pointer": b"/annex/objects/SHA256E-s1234--0123.jpg\n",
    "DVC pointer": b"outs:\n- md5: 0123\n  size: 12\n  path: a.jpg\n",
    "AppleDouble": b"\0\x05\x16\x07\0\x02\0\0Mac OS X        " + bytes(100),
    "zero-filled": bytes(10_000),
    "HTML page": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "XML document": b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    "JSON document": b'{"error": "Not found"}',
    "server's response": b"404: Not Found",
    "SVG image": b'<?xml version="1.0"?>\n<!-- a - b -->\n<svg width="1" height="1"/>',
    "HEIC image": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100),
    "JPEG XL image": b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(100),
    "PDF document": b"%PDF-1.7\n",
    "DICOM image": bytes(128) + b"DICM\x02\0\0\0UL\x04\0",
    "MP4": b"\0\0\0\x18ftypisom\0\0\0\0isomavc1",
    "tar archive": write_bytes(write_tar),
    "zip archive": write_bytes(write_zip),
    "gzip": gzip.compress(b"data", mtime=0),
    "bzip2": bz2.compress(b"data"),
    "xz": lzma.compress(b"data"),
    ".npy file": write_bytes(lambda file: np.save(file, np.zeros(3))),
    "pickle": pickle.dumps({"a": 1}),
}


@pytest.mark.parametrize("expected", NON_IMAGES)
def test_describe_file_type_names_placeholders_and_other_formats(expected):
    assert expected in describe_file_type(NON_IMAGES[expected])


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "WebP", "BMP", "TIFF"])
def test_describe_file_type_names_image_formats(image_format):
    data = write_bytes(lambda file: Image.new("RGB", (4, 4)).save(file, image_format))
    assert describe_file_type(data) == f"a {image_format} image"


@pytest.mark.parametrize("text", ["path,label", "BMI,file", "PAR1,PAR2", "not found,file", "[a],b", "<id>,b"])
def test_describe_file_type_returns_none_for_tables(text):
    assert describe_file_type(f"{text}\na.jpg,1\n".encode()) is None


@pytest.mark.parametrize("expected", NON_IMAGES)
def test_decode_error_names_the_file_type(expected):
    with pytest.raises(wf.ImageError, match=f"not an image.*{expected}"):
        wf.decode([NON_IMAGES[expected]], device="cpu")


def test_decode_error_distinguishes_text_damage_and_unsupported_variants():
    jpeg, png = (
        write_bytes(lambda file, name=name: Image.new("L", (4, 4)).save(file, name))
        for name in ("JPEG", "PNG")
    )
    for file, cause in [
        (b"../images/a.jpg", "a text file"),
        (png[:33], "a PNG image whose header is damaged"),
        (jpeg.replace(b"\xff\xc0\0\x0b\x08", b"\xff\xc1\0\x0b\x0c"), "is unsupported.*12-bit"),
    ]:
        with pytest.raises(wf.ImageError, match=cause):
            wf.decode([file], device="cpu")


def test_decode_error_names_an_absent_git_annex_file(tmp_path):
    (tmp_path / "a.jpg").symlink_to("../.git/annex/objects/ab/cd/SHA256E-s1--0123.jpg")
    with pytest.raises(wf.ImageError, match="git annex get"):
        wf.decode([tmp_path / "a.jpg"], device="cpu")
