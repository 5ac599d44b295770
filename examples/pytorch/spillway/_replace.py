"""Replacing a function in every module that has imported it by name."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any


def replace(replacements: dict[Any, Any]) -> None:
    wanted = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays lazy.
            for name, value in list(names.items()):
                if id(value) in wanted:
                    names[name] = wanted[id(value)]


@contextlib.contextmanager
def replaced(replacements: dict[Any, Any]) -> Iterator[None]:
    try:
        replace(replacements)
        yield
    finally:
        replace({new: old for old, new in replacements.items()})
