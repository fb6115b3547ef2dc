"""Compiling host loops with Numba. Every compiled function goes through here, and so through `CodeCache`."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

from warpfeed.ops.jit_cache import CodeCache

Function = TypeVar("Function", bound=Callable[..., object])

# No C code calls these functions, and they compile sooner without an entry for it.
_OPTIONS: Any = {"boundscheck": True, "no_cfunc_wrapper": True}

# A child that is forked while another thread compiles would inherit this lock held, and LLVM mid-update.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def jit(function: Function) -> Function:
    """For a few microseconds of work. It keeps the GIL, since winning it back can take longer than that."""
    return _create_dispatcher(function, _OPTIONS)


def jit_without_gil(function: Function) -> Function:
    return _create_dispatcher(function, _OPTIONS | {"nogil": True})


def jit_helper(function: Function) -> Function:
    """For a function that only compiled code calls, which compiles faster without a Python entry point."""
    return numba.extending.register_jitable(**_OPTIONS)(function)


def compile_callback(function: Callable[..., object], signature: Any) -> Any:
    """Compile `function` for C callers. The result's `address` is valid while the result is referenced."""
    callback: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    callback._cache = CodeCache(function, _OPTIONS)
    callback.compile()
    return callback


def _create_dispatcher(function: Function, options: Any) -> Function:
    dispatcher: Any = numba.njit(**options)(function)
    dispatcher._cache = CodeCache(function, options)
    return cast(Function, dispatcher)
