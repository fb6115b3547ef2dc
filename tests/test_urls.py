"""Credentials in URLs are never shown or stored. Every token is made up, and every server is on loopback."""

import logging
import traceback
import warnings
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import checked_labels, members, write_tar
from shard_server import serve_shards  # noqa: F401

import warpfeed as wf
from warpfeed import datasets
from warpfeed.datasets import store
from warpfeed.datasets.urls import redact_url, redact_urls_in_text

TEMPLATES = [
    "http://SECRET@{host}/{name}",
    "http://user@corp:SECRET@{host}/{name}",
    "http://user:SECRET@SECRET@{host}/{name}",
    "http://user:SECRET%2FSECRET@{host}/{name}",
    "http://{host}/{name}?SECRET",
    "http://{host}/{name}?id=SECRET@example&signature=SECRET/SECRET",
    "http://{host}/{name}#SECRET",
    "simplecache::http://user:SECRET@{host}/{name}?SECRET",
]


def format_error_chain(error):
    """Include the contexts that `raise ... from None` hides from a traceback."""
    text = "".join(traceback.format_exception_only(error)) + repr(error)
    return text + "".join(
        format_error_chain(other) for other in {error.__cause__, error.__context__} - {None}
    )


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        *((url.format(host="host:80", name="a.tar"), "http://host:80/a.tar") for url in TEMPLATES[:5]),
        ("zip://a.tar::https://SECRET@host/b.zip?SECRET", "zip://a.tar::https://host/b.zip"),
        ("http://SECRET@[::1]:80/a.tar", "http://[::1]:80/a.tar"),
        ("s3://KEY:SECRET/SECRET@bucket/a.tar", "s3://***@bucket/a.tar"),
        ("https://SECRET/SECRET@host/a.tar", "https://***@host/a.tar"),
        ("hf://datasets/owner/name@v1/a.parquet", "hf://datasets/owner/name@v1/a.parquet"),
        ("memory:///user:SECRET@host/a.tar", "memory:///host/a.tar"),
        ("/data/a@b#c?.tar", "/data/a@b#c?.tar"),
    ],
)
def test_redact_url_keeps_only_scheme_host_and_path(url, expected):
    assert redact_url(url) == expected


DELIMITERS = st.lists(st.text("@/:?#[]%& 1\N{ACCOUNT OF}", max_size=3), min_size=1, max_size=4)


@given(st.sampled_from(["http", "s3", "simplecache::https"]), DELIMITERS, DELIMITERS)
def test_redact_url_hides_credentials_with_any_delimiters(scheme, password, query):
    url = f"{scheme}://user:{'SECRET'.join(password)}SECRET@host/a.tar?{'SECRET'.join(query)}SECRET"
    assert "SECRET" not in redact_url(url)


def test_redact_urls_in_text_keeps_the_other_words():
    assert redact_urls_in_text("302 to https://u:SECRET@host/a?SECRET now") == "302 to https://host/a now"


@pytest.mark.parametrize("template", TEMPLATES)
def test_names_cache_files_and_outputs_contain_no_credentials(server, tmp_path, cache_folder, template):
    host = server.url.removeprefix("http://")
    dataset = datasets.Shards([template.format(host=host, name=f"0{n}.tar") for n in range(2)])
    assert dataset.name(0) == f"{server.url}/00.tar#00000.jpg"
    wf.preprocess(dataset, [], tmp_path / "output", device="cpu", progress=False)
    assert "SECRET" not in f"{dataset!r} {vars(dataset)}"
    for path in *cache_folder.rglob("*"), *(tmp_path / "output").iterdir():
        assert b"SECRET" not in path.name.encode() + (path.read_bytes() if path.is_file() else b"")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("name", "status"), [("99.tar", None), ("00.tar", 403), ("00.tar", 400), ("bad.tar", None)]
)
def test_errors_and_logs_contain_no_credentials(server, caplog, template, name, status):
    (server.folder / "bad.tar").write_bytes(b"<html>")
    server.faults = {"GET": [status] * 50, "HEAD": [status] * 50}
    url = template.format(host=server.url.removeprefix("http://"), name=name)
    caplog.set_level(logging.DEBUG)
    with warnings.catch_warnings(record=True) as caught, pytest.raises((OSError, ValueError)) as raised:
        datasets.Shards(url, retries=0)
    assert "SECRET" not in format_error_chain(raised.value) + caplog.text + str([w.message for w in caught])


@pytest.mark.parametrize(
    "url",
    [
        *(f"http://user:SECRET{delimiter}SECRET@host/a.tar" for delimiter in "/?#["),
        "http://user:123/SECRET@host/a.tar",
        "zip://a.tar::http://SECRET@host/b.zip",
        Path("http://SECRET@host/a.tar"),
    ],
)
def test_urls_that_fail_to_open_are_reported_without_credentials(monkeypatch, url):
    def raise_error(text, **options):
        raise OSError(f"Cannot connect to {text.replace('://', ' ')}")

    monkeypatch.setattr(store.fsspec, "url_to_fs", raise_error)
    with pytest.raises((wf.StoreError, ValueError), match=r"://(\*|host/)") as raised:
        datasets.Shards(url)
    assert "SECRET" not in format_error_chain(raised.value)


def test_an_at_sign_in_a_path_is_shown_after_a_successful_request(server, tmp_path):
    path = write_tar(server.folder / "set@v1/a.tar", members([3]))
    fsspec.filesystem("memory").put_file(str(path), f"/{tmp_path.name}/set@v1/a.tar")
    for root in server.url, f"memory:///{tmp_path.name}":
        dataset = datasets.Shards(f"{root}/set@v1/a.tar")
        assert (dataset.name(0), checked_labels(dataset)) == (f"{root}/set@v1/a.tar#00003.jpg", [3])
