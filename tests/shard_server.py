"""An HTTP server on loopback that serves tars without a version, and fails on request."""

import http.server
import threading
from collections import Counter

import pytest
from samples import members, write_tar

from warpfeed.datasets import store

SHARDS, SAMPLES = 12, 10
ALL = list(range(SHARDS * SAMPLES))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.answer()

    def answer(self):
        server, name = self.server, self.path[1:].partition("?")[0]
        faults = server.faults[self.command]
        fault = faults.pop(0) if faults else None
        server.requests["RANGE" if self.headers["Range"] else self.command, name] += 1
        if isinstance(fault, int) or not (server.folder / name).is_file():
            return self.send_error(fault or 404)
        data = (server.folder / name).read_bytes()
        byte_range = server.accepts_ranges and self.headers["Range"]
        self.send_response(206 if byte_range else 200)
        if server.accepts_ranges:
            self.send_header("Accept-Ranges", "bytes")
        if byte_range:
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}")
            data = data[first : last + 1]
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault else data)
        if fault == "stall":
            server.closing.wait(60)

    def log_message(self, *arguments):
        pass


@pytest.fixture(name="server")
def serve_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FIRST_PAUSE_SECONDS", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.closing = tmp_path / "served", threading.Event()
        server.faults, server.requests = {"GET": [], "HEAD": []}, Counter()
        server.accepts_ranges = False
        tars = [
            write_tar(server.folder / f"{n:02}.tar", members(ALL[n * SAMPLES :][:SAMPLES]))
            for n in range(SHARDS)
        ]
        server.shard_size = max(tar.stat().st_size for tar in tars)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.all = f"{server.url}/{{00..{SHARDS - 1}}}.tar"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
