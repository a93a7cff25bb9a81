"""Find what a closure, a hook or an attribute can reach."""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import islice
from operator import attrgetter
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
BREADTH = 256  # A closure may capture a whole trainer or data set.


class Variables(dict[str, Any]):
    """The cells and globals that a function names. :meth:`store` writes changes back."""

    def __init__(self, function: FunctionType) -> None:
        code, self._globals = function.__code__, function.__globals__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name in code.co_names:
            if name in self._globals:
                self[name] = self._globals[name]
        for name, cell in self._cells.items():
            try:  # noqa: SIM105 (suppress() is slow, and this runs at every step.)
                self[name] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                pass

    def store(self) -> None:
        for name, value in self.items():
            if name in self._cells:
                self._cells[name].cell_contents = value
            else:
                self._globals[name] = value


def reachable(roots: Iterable[object], *, objects: int, depth: int = 7) -> list[Any]:
    """All that lies behind at most this many ``objects``, such as instances and functions."""
    found: dict[int, Any] = {}
    level: list[tuple[Iterable[Any], int]] = [(roots, objects)]
    for _ in range(depth):
        level, parents = [], level
        for values, budget in parents:
            for value in values:
                if (kind := type(value)) in ATOMS or id(value) in found:
                    continue
                found[id(value)] = value
                parts = _parts_of(kind)  # type: ignore[arg-type]
                if parts and budget >= parts.cost:
                    level.append((parts.read(value), budget - parts.cost))
        if not level:
            break
    return list(found.values())


class _Parts(NamedTuple):
    read: Callable[[Any], Iterable[Any]]
    cost: int


@cache
def _parts_of(kind: type) -> _Parts | None:
    if issubclass(kind, dict):
        return _Parts(lambda table: list(islice(reversed(table.values()), BREADTH)), 0)
    if issubclass(kind, list | tuple | deque):
        return _Parts(lambda members: list(islice(reversed(members), BREADTH)), 0)
    if kind is MethodType:
        return _Parts(attrgetter("__self__", "__func__"), 0)
    if issubclass(kind, partial):
        return _Parts(attrgetter("func", "args", "keywords"), 0)
    if kind is FunctionType:
        return _Parts(_function_parts, 1)
    opaque = issubclass(kind, Tensor | nn.Module | Optimizer | type) or _is_foreign(kind.__module__)
    if kind is SimpleNamespace or not opaque:
        return _Parts(lambda instance: [getattr(instance, "__dict__", None)], 1)
    return None


def _function_parts(function: FunctionType) -> tuple[object, ...]:
    if _is_foreign(function.__module__):
        return ()
    return Variables(function), function.__defaults__, function.__kwdefaults__


@cache
def _is_foreign(module: str | None) -> bool:
    """torch's and Python's own objects hold locks, queues and state that is not ours to undo."""
    package = (module or "").partition(".")[0]
    return package in ("torch", "retroopt") or package in sys.stdlib_module_names
