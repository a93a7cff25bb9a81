"""Act between the end of a module's import and the first use of its names."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def after_import(names: Collection[str], action: Callable[[], None]) -> Iterator[None]:
    """Call ``action`` whenever one of these modules has been imported, and none is half done."""
    sys.meta_path.insert(0, hook := _Hook(names, action))
    try:
        yield
    finally:
        sys.meta_path.remove(hook)


class _Hook(MetaPathFinder, Loader):
    def __init__(self, names: Collection[str], action: Callable[[], None]) -> None:
        self._names, self._action = names, action
        self._loaders: dict[str, Any] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._names:
            return None
        with self._standing_aside():
            spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            self._loaders[name], spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loaders[spec.name].create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        loader = module.__loader__ = module.__spec__.loader = self._loaders[module.__spec__.name]
        with self._standing_aside():
            loader.exec_module(module)
            self._action()

    @contextmanager
    def _standing_aside(self) -> Iterator[None]:
        names, self._names = self._names, ()
        try:
            yield
        finally:
            self._names = names
