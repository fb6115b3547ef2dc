"""Reproduce one process's Pillow in another, or detect that this is impossible.

Settings are the scalar constants of Pillow's modules, and can be copied. Code, lookup tables and the plugin
registry cannot, so their descriptions are compared.
"""

import inspect
import json
import sys
from collections.abc import Iterator
from itertools import takewhile
from types import FunctionType, ModuleType
from typing import Any

import PIL
from PIL import Image, ImageChops, ImageFile, ImageOps, ImagePalette

from .plugins import iterate_formats

_SCALAR_TYPES = bool, int, float, str, type(None)
# Members of `Image` that `iterate_formats` covers, or that decoding does not use.
_IGNORED_MEMBERS = {"ID", "OPEN", "MIME", "SAVE", "SAVE_ALL", "EXTENSION", "ENCODERS", "open"}


class PatchedPillowError(Exception):
    """The capturing process has replaced a member of Pillow. The argument is its qualified name."""


def capture_state() -> str:
    """Return this process's Pillow state, as the argument for `restore_state`."""
    formats = [(name, _describe_value(Image.OPEN[name])) for name in iterate_formats()]
    settings = {
        module.__name__: {
            name: value for name, value in vars(module).copy().items() if _is_setting(name, value)
        }
        for module in _list_modules()
    }
    members = {name: _describe_members(namespace) for name, namespace in _iterate_namespaces()}
    return json.dumps([members, settings, formats])


def restore_state(state: str) -> list[str]:
    """Apply the settings in `state`, and return the formats before the first that a foreign plugin handles.

    Raise PatchedPillowError if `state` replaces or overrides a member. Added members are ignored.
    """
    members, settings, formats = json.loads(state)
    for namespace_name, namespace in _iterate_namespaces():
        for name, description in members.get(namespace_name, {}).items():
            value = inspect.getattr_static(namespace, name, NotImplemented)
            if value is not NotImplemented and _describe_value(value) != description:
                raise PatchedPillowError(f"{namespace_name}.{name}")
    for module_name, values in settings.items():
        vars(sys.modules[module_name]).update(values)
    common_formats = takewhile(lambda entry: _describe_value(Image.OPEN.get(entry[0])) == entry[1], formats)
    return [name for name, _ in common_formats]


def _list_modules() -> list[ModuleType]:
    Image.init()
    plugins = (sys.modules.get(f"PIL.{name}") for name in PIL._plugins)
    return [Image, ImageChops, ImageFile, ImageOps, ImagePalette, *filter(None, plugins)]


def _iterate_namespaces() -> Iterator[tuple[str, ModuleType | type]]:
    """Yield Pillow's modules and their classes, each with its qualified name."""
    for module in _list_modules():
        yield module.__name__, module
        for name, value in vars(module).copy().items():
            if isinstance(value, type) and value.__module__ == module.__name__:
                yield f"{module.__name__}.{name}", value


def _is_setting(name: str, value: Any) -> bool:
    return name.isupper() and isinstance(value, _SCALAR_TYPES)


def _describe_members(namespace: ModuleType | type) -> dict[str, str]:
    """Describe the code and the constants that are not settings. Other variables change as Pillow runs."""
    return {
        name: _describe_value(value)
        for name, value in vars(namespace).copy().items()
        if callable(value) or isinstance(value, property | classmethod) or name.isupper()
        if not (isinstance(namespace, ModuleType) and _is_setting(name, value))
        if not (namespace is Image and name in _IGNORED_MEMBERS)
    }


def _describe_value(value: Any) -> str:
    """Return text that is equal in all processes for equal data, and for code from the same source lines."""
    if isinstance(value, (*_SCALAR_TYPES, bytes)):
        return repr(value)
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_describe_value, value))}]"
    if isinstance(value, dict):
        return ",".join(sorted(map(_describe_value, value.items())))
    if isinstance(value, property | classmethod | staticmethod):
        return _describe_value(value.fget if isinstance(value, property) else value.__func__)
    value_type = value if isinstance(value, type) else type(value)
    return f"{value_type.__module__}.{value_type.__qualname__}"
