"""Identify a file from its first bytes, so that an error can state what the file is."""

import os
import re

HEADER_BYTES = 4096  # the number of bytes that `describe_file_type` examines

_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_MARKUP_START = _TEXT_START + rb"(?:<\?xml[^>]*>\s*)?(?:<!--(?:[^-]|-(?!->))*-->\s*)*"
_ISO_MEDIA_BRAND = rb".{4}ftyp"
_DOWNLOAD_HINT = " (possibly a server's error response; download the file again)"

# The first matching pattern wins. No pattern may match the first row of an ordinary table.
_SIGNATURES = {
    # Placeholders
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/": "a Git LFS pointer (run git lfs pull)",
    rb"# xet version ": "a Git Xet pointer (download the file that it points to)",
    rb"(?:(?:\.\./)*\.git)?/annex/objects/": "a git-annex pointer (run git annex get)",
    rb"(?:(?:md5|frozen|deps|wdir):.*\n)?outs:\s+- ": "a DVC pointer (run dvc pull)",
    rb"\0\x05\x16\x07": "an AppleDouble file of macOS metadata (delete it, for example with dot_clean)",
    rb"\0\0\0\x01Bud1": "a .DS_Store file of macOS metadata",
    rb"book\0\0\0\0mark": "a macOS alias (use the file that it points to)",
    rb"bplist00": "a macOS property list, such as an iCloud placeholder (download the original file)",
    rb"L\0\0\0\x01\x14\x02\0": "a Windows shortcut (use the file that it points to)",
    rb"\0{512}|\0+\Z": "a zero-filled file (possibly an interrupted download or copy; fetch the file again)",
    # Archives and compressed files
    rb".{257}ustar(?:\0|  \0)": "a tar archive",
    rb"PK(?:\x03\x04|\x05\x06|\x07\x08)": "a zip archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
    rb"\x1f\x8b\x08": "a gzip-compressed file",
    rb"BZh[1-9]1AY&SY": "a bzip2-compressed file",
    rb"\xfd7zXZ\0": "an xz-compressed file",
    rb"\x28\xb5\x2f\xfd": "a Zstandard-compressed file",
    rb"\x04\x22\x4d\x18": "an LZ4-compressed file",
    # Data files
    rb"PAR1[\0-\x08\x0e-\x1f]": "a Parquet file",
    rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0": "an Arrow file",
    rb"\x93NUMPY": "a NumPy .npy file",
    rb"\x89HDF\r\n\x1a\n": "an HDF5 file",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x80[\x02\x03][\]}(c]|\x80[\x04\x05]\x95": "a Python pickle",
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": "a Microsoft compound file, such as an .xls workbook or Thumbs.db",
    # Images
    rb".{128}DICM[\0-\x08]\0": "a DICOM image",  # Its preamble may be a TIFF header.
    rb".{344}n[+i]1\0|.{4}n[+i]2\0\r\n": "a NIfTI volume",
    rb"\xff\xd8\xff\xf7": "a JPEG-LS image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x89PNG\r\n\x1a\n": "a PNG image",
    rb"GIF8[79]a": "a GIF image",
    rb"RIFF.{4}WEBP": "a WebP image",
    rb"BM.{4}\0\0\0\0": "a BMP image",
    rb"II\*\0.{4}CR\x02|IIRO\x08\0|IIU\0|FUJIFILMCCD-RAW|.{4}ftypcrx ": "a camera raw image",
    rb"II[*+]\0|MM\0[*+]": "a TIFF image",
    rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51": "a JPEG 2000 image",
    rb"\0\0\0\x0cJXL \r\n|\xff\x0a": "a JPEG XL image",
    rb"II\xbc\x01": "a JPEG XR image",
    rb"v/1\x01": "an OpenEXR image",
    rb"#\?(?:RADIANCE|RGBE)\n": "a Radiance HDR image",
    rb"gimp xcf ": "a GIMP image",
    _ISO_MEDIA_BRAND + rb"(?:avi[fs]|m[is]f1(?:.{4}){1,6}avi[fs])": "an AVIF image",
    _ISO_MEDIA_BRAND + rb"(?:he[iv][cxms]|m[is]f1)": "a HEIC image",
    # Videos and documents
    rb"\0\0..ftyp": "an MP4 or QuickTime video",
    rb"\x1a\x45\xdf\xa3": "a Matroska or WebM video",
    rb"RIFF.{4}AVI ": "an AVI video",
    rb"%PDF-": "a PDF document",
    rb"%!PS|\xc5\xd0\xd3\xc6": "a PostScript or EPS document",
    # Text
    _MARKUP_START + rb"(?i:<!doctype svg|<svg[\s>])": "an SVG image",
    _MARKUP_START + rb"(?i:<!doctype html|<(?:html|head|body|title|script|meta|h1)[\s>])": (
        "an HTML page" + _DOWNLOAD_HINT
    ),
    _TEXT_START + rb"(?:<\?xml|<Error>)": "an XML document" + _DOWNLOAD_HINT,
    _TEXT_START + rb'(?:\[\s*)?\{\s*(?:"[^"]*"\s*:|\})': "a JSON document" + _DOWNLOAD_HINT,
    _TEXT_START
    + rb"(?i:HTTP/[\d.]+ \d{3}|(?:[45]\d\d:? )?(?:(?:entry |file |page |repository )?not found|forbidden"
    + rb"|access denied|unauthorized|too many requests|invalid username or password)\.?\s*\Z)": (
        "a server's response text (download the file again)"
    ),
    _TEXT_START
    + rb"data:image/[\w.+-]+;base64,|/9j/4|iVBORw0KGgo": "a base64-encoded image (decode it first)",
}


def describe_file_type(header: bytes) -> str | None:
    """Return a noun phrase for the file that starts with `header`, or None for plain text and unknown data.

    Pass the first `HEADER_BYTES` bytes, or the whole file if it is shorter. Every known type is named,
    including the one that the caller expects, so call this for a file that lacks the expected signature.
    """
    if not header:
        return "an empty file"
    header = header[:HEADER_BYTES]
    return next((name for pattern, name in _SIGNATURES.items() if re.match(pattern, header, re.DOTALL)), None)


def describe_file(path: str | os.PathLike[str]) -> str | None:
    """Return `describe_file_type` of the local file `path`."""
    with open(path, "rb") as file:
        return describe_file_type(file.read(HEADER_BYTES))
