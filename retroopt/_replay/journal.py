"""Let a pass write wherever it likes, and undo it all afterwards."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from retroopt import _torch_internals as internals
from retroopt._replay import randomness
from retroopt._replay.crawl import ATOMS, BREADTH, Variables, reachable
from retroopt._replay.layout import Layout
from retroopt._torch_internals import BUFFERS, CHILDREN, PARAMETERS, POST_HOOKS, PRE_HOOKS

_CONTAINERS = frozenset({list, dict, set, deque, OrderedDict, defaultdict, Variables})
_TABLES = (BUFFERS, PRE_HOOKS, POST_HOOKS)
_CALLABLES = (FunctionType, MethodType, partial)
_LONG = 4096  # A longer container is a log or a vocabulary, and only has its length put back.
_set_attribute = object.__setattr__  # Module.__setattr__ is slow, and not needed for __dict__.


class Journal:
    """Each module gets a copy of its ``__dict__``, so what the pass assigns is thrown away.

    A container may be shared with a hook or another module, so it stays in place and gets its
    contents back. Every tensor or array on the way is replaced by ``stand_in(it)``.
    """

    def __init__(self, stand_in: Callable[[Any], Any]) -> None:
        self.streams: list[randomness.Stream] = []
        self.hooks: list[object] = [h for table in internals.GLOBAL_HOOKS for h in table.values()]
        self._stand_in = stand_in
        self._live: dict[nn.Module, dict[str, Any]] = {}
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._forwards: dict[Any, Any] = {}

    def cover_model(self, layout: Layout) -> None:
        """Only its modules get new parameter tables. Another's may be FSDP's to change."""
        self._cover_modules(layout.modules, (*_TABLES, PARAMETERS, CHILDREN), layout.plain)
        self._forwards = {type(module): type(module).forward for module in layout.traced}

    def _cover_modules(
        self, modules: Iterable[nn.Module], tables: tuple[str, ...], plain: dict[nn.Module, Any]
    ) -> None:
        attributes: list[object] = []
        for module in modules:
            live = self._live[module] = module.__dict__
            copy = live.copy()
            for table in tables:
                copy[table] = live[table].copy()
            known = plain.get(module, ())
            if len(known) != len(live) or not all(map(is_, known, live.values())):
                names = live.keys() - internals.OWN_ATTRIBUTES
                others = {name: live[name] for name in names if not _is_plain(live[name])}
                plain[module] = () if others else list(live.values())
                for name, value in others.items():
                    if not isinstance(value, _CALLABLES):
                        copy[name] = self._replaced(value)
                        attributes.append(value)
                    elif internals.is_graphed(value):  # It would read the live weights.
                        copy[name] = internals.ungraphed(value)
            for name, buffer in live[BUFFERS].items():
                copy[BUFFERS][name] = self._stand_in(buffer)
            if live[PRE_HOOKS] or live[POST_HOOKS]:
                self.hooks += [*live[PRE_HOOKS].values(), *live[POST_HOOKS].values()]
                if isinstance(module, LazyModuleMixin):
                    copy[PRE_HOOKS] = OrderedDict({-1: _refuse_lazy})
            if isinstance(module, DistributedDataParallel):  # It would broadcast the buffers.
                copy["forward"] = module.module.__call__
            _set_attribute(module, "__dict__", copy)
        if attributes:
            # Only the module's own objects: further on may lie a trainer's, with threads at work.
            self.cover(reachable(attributes, objects=1))

    def cover(self, found: Iterable[Any]) -> None:
        for value in found:
            if isinstance(value, nn.Module):
                if value not in self._live:
                    new = (m for m in value.modules() if not isinstance(m, torch.jit.ScriptModule))
                    self._cover_modules((m for m in new if m not in self._live), _TABLES, {})
            elif type(value) in _CONTAINERS:
                self.keep(value, whole=len(value) <= _LONG)
            elif stream := randomness.of_generator(value):
                self.streams.append(stream)

    def keep(self, container: Any, *, whole: bool) -> None:
        if not isinstance(self._kept.get(id(container), (None, 0))[1], int):
            return
        self._kept[id(container)] = container, container.copy() if whole else len(container)
        if not isinstance(container, set):
            keys = container if isinstance(container, dict) else range(len(container))
            for key in list(islice(reversed(keys), BREADTH)):
                if (value := self._replaced(container[key])) is not container[key]:
                    container[key] = value
        if isinstance(container, Variables):
            container.store()

    def _replaced(self, value: Any) -> Any:
        if type(value) is tuple and not _is_plain(value):
            members = tuple(map(self._replaced, value))
            return value if all(map(is_, members, value)) else members
        return value if type(value) in ATOMS else self._stand_in(value)

    def undo(self) -> None:
        for module, live in self._live.items():
            _set_attribute(module, "__dict__", live)
        for kind, forward in self._forwards.items():
            kind.forward = forward
        for container, kept in reversed(self._kept.values()):
            if isinstance(kept, int):
                while len(container) > kept and not isinstance(container, set):
                    container.popitem() if isinstance(container, dict) else container.pop()
            elif _differ(container, kept):
                container.clear()
                container.update(kept) if isinstance(kept, dict | set) else container.extend(kept)
            if isinstance(container, Variables):
                container.store()


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def _differ(now: Any, kept: Any) -> bool:
    same_values = not isinstance(now, dict) or all(map(is_, now.values(), kept.values()))
    return not (len(now) == len(kept) and same_values and all(map(is_, now, kept)))


def _refuse_lazy(module: nn.Module, *_: object) -> None:
    raise RuntimeError(f"{type(module).__name__} has no weights yet. Run the live model first.")
