"""Reading `.npz` files from several threads."""

import io
import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy parses each array's header with `ast`. In some releases of Python 3.11 and 3.12, such as 3.11.7, that
# raises SystemError if a garbage collection lets another thread parse meanwhile.
_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def parse_npz(data: bytes) -> dict[str, NDArray[Any]]:
    """Return the arrays in `data` by name."""
    with _lock, np.load(io.BytesIO(data)) as arrays:
        return dict(arrays)
