"""Keeping a forked child away from its parent's CUDA resources.

The child shares the driver's file descriptors with its parent, but has neither its threads nor its pinned
pages. Using or finalizing such a resource there could hang, crash, or disturb the parent.
"""

import ctypes
import os
import weakref
from typing import TypeVar

Resource = TypeVar("Resource")

_resources: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_inherited_ids: set[int] = set()


def register_resource(resource: Resource) -> Resource:
    """Return `resource`, which no child that is forked from now on will finalize, not even at its exit."""
    _resources[id(resource)] = resource
    return resource


def is_inherited(resource: object) -> bool:
    """Return whether an ancestor of this process registered `resource`."""
    return id(resource) in _inherited_ids


def _leak_resources() -> None:
    for resource_id, resource in list(_resources.items()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
        _inherited_ids.add(resource_id)


os.register_at_fork(after_in_child=_leak_resources)
