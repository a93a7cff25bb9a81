"""Users' values as JSON can hold them, and as text."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np


def shown(value: Any) -> str | float | None:
    """A number or a string as it is, a function by its name, and anything else as it prints."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(getattr(value, "__name__", value))


def all_shown(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: shown(value) for name, value in values.items()}


def label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def call_label(function: Any) -> str:
    """A function's name, with the plain values that a partial or a dataclass binds to it."""
    bound: list[tuple[object, Any]]
    if isinstance(function, partial):
        called, bound = call_label(function.func), [*enumerate(function.args)]
        bound += sorted(function.keywords.items())
    elif is_dataclass(function) and not isinstance(function, type):
        called = type(function).__name__
        bound = [(field.name, getattr(function, field.name)) for field in fields(function)]
    else:
        return str(getattr(function, "__name__", type(function).__name__))
    kept = [(name, value) for name, value in bound if is_plain(value) or callable(value)]
    values = {str(name): call_label(value) if callable(value) else value for name, value in kept}
    return f"{called}({label(values)})"


def is_plain(value: object) -> bool:
    return isinstance(value, str | int | float | np.generic | os.PathLike | None)
