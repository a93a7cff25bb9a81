"""Act between the end of a module's import and the first use of its names."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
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


class _Hook(MetaPathFinder):
    def __init__(self, names: Collection[str], action: Callable[[], None]) -> None:
        self.names, self.action = names, action

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self.names:
            return None
        with self.standing_aside():
            spec: Any = importlib.util.find_spec(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec, self)
        return spec  # type: ignore[no-any-return]

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        names, self.names = self.names, ()
        try:
            yield
        finally:
            self.names = names


class _Loader:
    """Takes the real loader's place until the module runs."""

    def __init__(self, spec: ModuleSpec, hook: _Hook) -> None:
        self._spec, self._hook = spec, hook
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        with self._hook.standing_aside():
            self._real.exec_module(module)
            self._hook.action()
