"""Find what a closure, a hook or an attribute can reach."""

import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
BREADTH = 256  # A closure may capture a whole trainer or data set.


class Variables(dict[str, Any]):
    """The cells and globals that a function names. :meth:`store` writes changes back."""

    def __init__(self, function: FunctionType) -> None:
        code, self._globals = function.__code__, function.__globals__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.update((name, self._globals[name]) for name in code.co_names if name in self._globals)
        for name, cell in self._cells.items():
            with suppress(ValueError):  # The variable has no value yet.
                self[name] = cell.cell_contents

    def store(self) -> None:
        for name, value in self.items():
            if name in self._cells:
                self._cells[name].cell_contents = value
            else:
                self._globals[name] = value


def reachable(roots: Iterable[object], *, objects: int, depth: int = 7) -> list[Any]:
    """All that lies behind at most this many ``objects``, such as instances and functions."""
    found: dict[int, Any] = {}
    level = [(root, objects) for root in roots]
    for _ in range(depth):
        level, parents = [], level
        for value, budget in parents:
            if type(value) in ATOMS or id(value) in found:
                continue
            found[id(value)] = value
            if isinstance(value, dict | list | tuple | deque):
                latest = reversed(value.values() if isinstance(value, dict) else value)
                level += [(member, budget) for member in islice(latest, BREADTH)]
            elif isinstance(value, MethodType):
                level += [(value.__self__, budget), (value.__func__, budget)]
            elif isinstance(value, partial):
                level += [(part, budget) for part in (value.func, value.args, value.keywords)]
            elif budget and isinstance(value, FunctionType) and not _is_foreign(value.__module__):
                parts = Variables(value), value.__defaults__, value.__kwdefaults__
                level += [(part, budget - 1) for part in parts]
            elif budget and _is_open(type(value)) and hasattr(value, "__dict__"):  # type: ignore[arg-type]
                level.append((vars(value), budget - 1))
    return list(found.values())


@cache
def _is_foreign(module: str | None) -> bool:
    """torch's and Python's own objects hold locks, queues and state that is not ours to undo."""
    package = (module or "").partition(".")[0]
    return package in ("torch", "retroopt") or package in sys.stdlib_module_names


@cache
def _is_open(kind: type) -> bool:
    opaque = issubclass(kind, Tensor | nn.Module | Optimizer | type) or _is_foreign(kind.__module__)
    return kind is SimpleNamespace or not opaque
