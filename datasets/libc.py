"""C functions for compiled code, with addresses as integers.

They are declared by name, since Numba cannot cache a function that calls through ctypes.
"""

import errno
from typing import Any

from numba import types

from warpfeed.ops.jit import jit_helper

int64, intc = types.int64, types.intc


def _declare(name: str, result: Any, *parameters: Any) -> Any:
    return types.ExternalFunction(name, result(*parameters))


open = _declare("open", intc, int64, intc)
close = _declare("close", intc, intc)
lseek = _declare("lseek", int64, intc, int64, intc)
pread = _declare("pread", int64, intc, int64, int64, int64)
statx = _declare("statx", intc, intc, int64, intc, intc, int64)
bcopy = _declare("bcopy", types.void, int64, int64, int64)  # the name memcpy is LLVM's own, for pointers
strlen = _declare("strlen", int64, int64)
nice = _declare("nice", intc, intc)
pthread_attr_init = _declare("pthread_attr_init", intc, int64)
pthread_attr_setstacksize = _declare("pthread_attr_setstacksize", intc, int64, int64)
pthread_create = _declare("pthread_create", intc, int64, int64, int64, int64)
pthread_join = _declare("pthread_join", intc, int64, int64)
_errno_location = _declare("__errno_location", types.CPointer(intc))


@jit_helper
def was_interrupted() -> Any:
    """Return whether this thread's last failed call was interrupted by a signal, and should be repeated."""
    return _errno_location()[0] == errno.EINTR
