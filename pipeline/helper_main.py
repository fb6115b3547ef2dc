"""The program of a helper process, which decodes files with Pillow. helpers.py has the other end.

It runs as a script, with the path of ops/pillow as its argument: importing warpfeed would import torch.
Its standard input is a socket. Each message is a length, that much JSON, and the bytes that it describes.
A request is a list that describes files, or a Pillow state, whose reply names a patched member or is null.
"""

import importlib.util
import io
import json
import os
import socket
import sys
import warnings
from contextlib import suppress
from typing import Any

_LENGTH_BYTES = 4


def send_header(connection: socket.socket, value: Any) -> None:
    text = json.dumps(value).encode()
    connection.sendall(len(text).to_bytes(_LENGTH_BYTES) + text)


def receive_header(connection: socket.socket) -> Any:
    length = int.from_bytes(receive(connection, bytearray(_LENGTH_BYTES)))
    return json.loads(receive(connection, bytearray(length)))


def receive(connection: socket.socket, buffer: Any) -> Any:
    """Fill `buffer`."""
    rest = memoryview(buffer)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return buffer


def _decode_files(connection: socket.socket, pillow: Any, formats: list[str], request: list[Any]) -> None:
    """Decode the files of `request` until their pixels reach its budget.

    A file that causes an error or a warning is left to the loader's process, which has the user's plugins
    and warning filters.
    """
    (mode, exif, background), budget, size, files = request
    options = pillow.DecodeOptions(mode, exif, background and tuple(background))
    data = memoryview(receive(connection, bytearray(size)))
    outcomes: list[Any] = []
    images = []
    for start, length in files:
        outcomes.append(None)
        with suppress(Exception), warnings.catch_warnings(record=True) as caught_warnings:
            decoded = pillow.decode_file(io.BytesIO(data[start : start + length]), options, formats)
            if not caught_warnings:
                pixels, shape = pillow.to_bytes(decoded.image)
                outcomes[-1] = shape, decoded.reason, decoded.orientation
                images.append(pixels)
                budget -= len(pixels)
        if budget <= 0:
            break
    send_header(connection, outcomes)
    for pixels in images:
        connection.sendall(pixels)


def _main() -> None:
    spec: Any = importlib.util.spec_from_file_location("pillow", sys.argv[1])
    pillow = sys.modules["pillow"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pillow)
    state = importlib.import_module("pillow.state")
    warnings.simplefilter("ignore")
    for category in UserWarning, RuntimeWarning:
        warnings.simplefilter("always", category)
    os.nice(5)  # the training loop goes first
    with socket.socket(fileno=sys.stdin.fileno()) as connection, suppress(EOFError, ConnectionError):
        formats: list[str] = []
        while True:
            if isinstance(request := receive_header(connection), list):
                _decode_files(connection, pillow, formats, request)
                continue
            try:
                formats = state.restore_state(request)
                send_header(connection, None)
            except state.PatchedPillowError as error:
                send_header(connection, str(error))


if __name__ == "__main__":
    _main()
