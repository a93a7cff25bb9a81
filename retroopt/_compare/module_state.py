"""Carry the user's modules, as they stand now, to another process.

A pickle only names an importable module, so a worker would import it afresh, and lose
``config.LR = args.lr``. Here each value that the module holds travels too, and the worker sets it.
"""

import importlib
import io
import pickle
import random
import sys
import types
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from operator import getitem
from types import FunctionType, ModuleType
from typing import Any, ForwardRef, TypeAliasType

import cloudpickle
import numpy as np
import torch

Place = tuple[str, ...]
"""A module's name, and the attributes or a function's layers that lead from it to a value."""
Pickles = dict[Place, bytes]

_WORTH_COMPARING = 1 << 20  # Bytes. Anything larger is data, and is simply replaced.
_PASSED_BY_VALUE = (str, bytes, int, float, tuple, type(None), type, FunctionType, ModuleType)
_LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)
_MADE_FOR_ANNOTATIONS = ("__annotate__", "__annotate_func__")
_GLOBAL_GENERATORS: dict[int, Place] = {
    id(random.seed.__self__): ("random", "seed", "__self__"),  # type: ignore[attr-defined]
    id(np.random.rand.__self__): ("numpy.random", "rand", "__self__"),  # type: ignore[attr-defined]
    id(torch.default_generator): ("torch", "default_generator"),
}


def pack(modules: Mapping[str, ModuleType], cargo: object) -> tuple[Pickles, bytes]:
    """An object that several places hold is sent once, and stays one object.

    The bytes hold the cargo, and by name the main script's functions and classes that it uses.
    """
    pickles: Pickles = {}
    homes = dict(_GLOBAL_GENERATORS)
    from_script: dict[str, object] = {}  # It fills as the rest is pickled, and so goes last.

    def send(place: Place, value: object, *, whole: bool = False) -> None:
        used: dict[str, object] = {}
        try:
            pickles[place] = _dumps(value, homes, used)
            from_script.update(used)
        except Exception:  # It holds a lock or an open file. The worker keeps the one it imported.
            for name, part in () if whole else getattr(value, "__dict__", {}).items():
                send((*place, name), part, whole=True)
        if not isinstance(value, _PASSED_BY_VALUE) and (place in pickles or len(place) == 2):
            homes.setdefault(id(value), place)

    for name, module in modules.items():
        if name not in ("__main__", "__mp_main__"):  # cloudpickle sends what is needed of these.
            for place, value in _members((name,), module, name):
                send(place, value)
    return pickles, _dumps((cargo, from_script), homes, from_script)


class Unpacker:
    """Sets the values in this process. A module is imported only if the cargo needs it."""

    def __init__(self, pickles: Pickles) -> None:
        self._waiting = dict(pickles)

    def waiting_modules(self) -> set[str]:
        return {place[0] for place in self._waiting}

    def load(self, pickled: bytes) -> Any:
        return _Unpickler(pickled, self).load()

    def set_imported(self) -> None:
        while places := [place for place in self._waiting if place[0] in sys.modules]:
            for place in places:
                self._set(place)

    def fetch(self, place: Place) -> Any:
        self._set(place)
        return _get(place)

    def _set(self, place: Place) -> None:
        if (pickled := self._waiting.pop(place, None)) is None:
            return
        value, owner = self.load(pickled), self.fetch(place[:-1])
        # An equal value stays, since the module's code may hold on to that very object.
        comparable = place[-1] in dir(owner) and len(pickled) < _WORTH_COMPARING
        if not (comparable and _equal(_attribute(owner, place[-1]), value)):
            setattr(owner, place[-1], value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    homes: Mapping[int, Place]
    from_script: dict[str, object]
    aliases: set[TypeAliasType]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ForwardRef:  # As in a dataclass's field. It holds the scope around it.
            return ForwardRef, (value.__forward_arg__,)
        if type(value) is _LAZY_IMPORT:
            return getitem, ([value.resolve()], 0)
        if type(value) is TypeAliasType and value.__module__ == "__main__":
            if value in self.aliases:  # It names itself, and its value cannot be set later.
                return getitem, ([Any], 0)
            self.aliases.add(value)
            alias = partial(TypeAliasType, type_params=value.__type_params__)
            return alias, (value.__name__, value.__value__)
        name = value.__qualname__ if issubclass(type(value), type | FunctionType) else ""
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.from_script[name] = value
        try:
            return super().reducer_override(value)
        except NameError:  # cloudpickle evaluates annotations, which may be for type checkers only.
            annotate, value.__annotations__ = value.__annotate__, {}
            try:
                return super().reducer_override(value)
            finally:
                value.__annotate__ = annotate

    def persistent_id(self, value: object) -> Place | None:
        # cloudpickle fails on a module of its own class, such as torch.backends.cudnn.
        if issubclass(type(value), ModuleType) and type(value) is not ModuleType:
            return next(((name,) for name, m in sys.modules.copy().items() if m is value), None)
        return self.homes.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, unpacker: Unpacker) -> None:
        super().__init__(io.BytesIO(pickled))
        self._unpacker = unpacker

    def persistent_load(self, place: Place) -> Any:
        return self._unpacker.fetch(place)


def _members(place: Place, owner: Any, module: str) -> Iterator[tuple[Place, Any]]:
    """Variables, class attributes, and functions' defaults and code: a file may be edited."""
    for name, value in list(vars(owner).items()):
        # torch.compile leaves functions in a module, under made-up names that a worker lacks.
        is_written = isinstance(value, FunctionType) and (
            name.endswith("__") or value.__name__ == name
        )
        if name in _MADE_FOR_ANNOTATIONS or (name.startswith("__") and not is_written):
            continue
        if type(value) is _LAZY_IMPORT:  # The worker's module has the same one.
            continue
        here = (*place, name)
        yield here, value
        if isinstance(value, type) and (value.__module__, value.__qualname__) == (
            module,
            ".".join(here[1:]),
        ):
            yield from _members(here, value, module)
        for number, layer in enumerate(_layers(value)):
            if isinstance(layer, FunctionType) and layer.__globals__.get("__name__") == module:
                for part in ("__code__", "__defaults__", "__kwdefaults__"):
                    yield (*here, str(number), part), getattr(layer, part)


def _layers(value: object) -> list[object]:
    """A function and its wrappers, from the inside out.

    Counted so, a layer has one number in every process, although torch wraps an optimizer's
    ``step`` only where an instance was made.
    """
    if not isinstance(value, FunctionType | staticmethod | classmethod):
        return []
    return [*_layers(getattr(value, "__wrapped__", None)), value]


def _get(place: Place) -> Any:
    return reduce(_attribute, place[1:], importlib.import_module(place[0]))


def _attribute(owner: Any, name: str) -> Any:
    """Of a class, the member as it was defined: a class method is not bound."""
    if name.isdigit():
        return _layers(owner)[int(name)]
    return vars(owner)[name] if name in getattr(owner, "__dict__", ()) else getattr(owner, name)


def _equal(first: object, second: object) -> bool:
    try:
        return first is second or _dumps(first, {}, {}) == _dumps(second, {}, {})
    except Exception:  # The first cannot be pickled, and the second has just been.
        return False


def _dumps(value: object, homes: Mapping[int, Place], from_script: dict[str, object]) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.homes, pickler.from_script, pickler.aliases = homes, from_script, set()
    pickler.dump(value)
    return file.getvalue()
