"""Keep a pass from changing what a module's attributes hold in place."""

from collections import deque
from collections.abc import Iterator, Set
from itertools import islice
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from retroopt._past.audit import OPAQUE

Attribute = tuple[nn.Module, str]

_CONTAINERS = (list, dict, set, deque)
_DEPTH, _BREADTH = 3, 256


def all_attributes(modules: list[nn.Module]) -> list[Attribute]:
    """With the hooks, which some models add at their first call."""
    return [
        (module, name)
        for module in modules
        for name in (*module._buffers, *vars(module))
        if name not in ("_parameters", "_buffers", "_modules")
    ]


class Shield:
    """Protects some attributes for one pass. The modules must have their stand-in ``__dict__``.

    A tensor is replaced by a copy. A container may be shared with a hook or another module, so it
    stays in place and gets its contents back afterwards.
    """

    def __init__(self, attributes: list[Attribute]) -> None:
        self._tensors: list[tuple[Attribute, Tensor, Tensor, int]] = []
        self._containers: list[tuple[Attribute, Any, Any]] = []
        copies: dict[int, Tensor] = {}
        for attribute in attributes:
            module, name = attribute
            home: dict[str, Any] = module._buffers if name in module._buffers else vars(module)
            value = home.get(name)
            if not isinstance(value, Tensor):
                self._containers += [(attribute, c, _contents(c)) for c in _containers_in(value)]
            elif not is_lazy(value):
                if id(value) not in copies:
                    with torch.inference_mode(False):  # Inference tensors count no versions.
                        copies[id(value)] = value.detach().clone()
                home[name] = duplicate = copies[id(value)]
                self._tensors.append((attribute, value, duplicate, duplicate._version))

    def written(self) -> list[Attribute]:
        """The attributes that needed it. Call this before :meth:`lift`."""
        tensors = (a for a, old, new, version in self._tensors if _changed(old, new, version))
        return [*tensors, *(a for a, now, kept in self._containers if _differ(now, kept))]

    def lift(self) -> None:
        for _, container, kept in self._containers:
            if _differ(container, kept):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(
                    kept
                )


def holds_any(value: object, ids: Set[int]) -> bool:
    """Whether it is a plain list, tuple or dict of these very objects."""
    members: Any = value.values() if type(value) is dict else value
    return type(value) in (list, tuple, dict) and not ids.isdisjoint(map(id, members))


def substituted(value: Any, replacements: dict[int, Tensor]) -> Any:
    if type(value) is dict:
        return {key: replacements.get(id(member), member) for key, member in value.items()}
    return type(value)(replacements.get(id(member), member) for member in value)


def _containers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if not isinstance(value, (*_CONTAINERS, tuple)):
        # Only the module's own objects: further on may lie a trainer's, with threads at work.
        if depth or isinstance(value, OPAQUE) or not hasattr(value, "__dict__"):
            return
        value = vars(value)
    if not isinstance(value, tuple):
        yield value
    if value and depth < _DEPTH:
        for member in islice(value.values() if isinstance(value, dict) else value, _BREADTH):
            yield from _containers_in(member, depth + 1)


def _contents(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container.items())
    return set(container) if isinstance(container, set) else list(container)


def _differ(now: Any, kept: Any) -> bool:
    if len(now) != len(kept) or isinstance(now, set):
        return len(now) != len(kept) or bool(now != kept)
    same_values = not isinstance(now, dict) or all(map(is_, now.values(), kept.values()))
    return not (same_values and all(map(is_, now, kept)))


def _changed(original: Tensor, duplicate: Tensor, version: int) -> bool:
    if duplicate._version != version:
        return True
    # Fused kernels and writes to `.data` count no version.
    comparable = original.layout is torch.strided and not original.is_meta
    return comparable and not torch.equal(original, duplicate)
