"""Undo and refuse a change to the live model's layers, such as fusing, pruning or quantising."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from retroopt._replay import sharding
from retroopt._replay.layout import Layout
from retroopt._torch_internals import OWN_ATTRIBUTES, PARAMETERS


@contextmanager
def refused(layout: Layout) -> Iterator[None]:
    """A parameter that has left its place could not give the model its own weights back."""
    layers = list(map(_Layer, layout.modules))
    try:
        yield
    finally:
        sharding.reshard(layout.sharded)
        present = set(layout.modules[0].modules())
        changed = any(layer.has_lost_a_parameter(present) for layer in layers)
        for layer in layers if changed else ():
            layer.restore()
    if changed:
        raise RuntimeError(
            "The model's layers were changed inside past_weights(), which has undone that. To "
            "merge, fuse, prune or quantise the past, load past_state_dict() into a new model."
        )


class _Layer:
    """A module as it is built now."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._kind, self._attributes = module, type(module), dict(vars(module))
        own = ((name, vars(module).get(name)) for name in OWN_ATTRIBUTES)
        self._tables: dict[str, Any] = {n: x.copy() for n, x in own if isinstance(x, dict)}
        # A parametrised weight is a property of a class that torch makes for the module.
        in_class = vars(self._kind).items() if is_parametrized(module) else ()
        self._properties = {name: x for name, x in in_class if isinstance(x, property)}

    def has_lost_a_parameter(self, present: set[nn.Module]) -> bool:
        now = vars(self._module)[PARAMETERS] if self._module in present else {}
        # An offloaded weight is made anew in every pass.
        real = ((n, p) for n, p in self._tables[PARAMETERS].items() if not _is_absent(p))
        return any(now.get(name) is not parameter for name, parameter in real)

    def restore(self) -> None:
        """Attributes that still exist keep their values, which may say what has been merged."""
        own = vars(self._module)
        attributes = {name: own.get(name, value) for name, value in self._attributes.items()}
        own.clear()
        own.update(attributes)
        for name, entries in self._tables.items():
            own[name].clear()
            own[name].update(entries)
        self._module.__class__ = self._kind
        for name, getter in self._properties.items():
            setattr(self._kind, name, getter)


def _is_absent(parameter: nn.Parameter | None) -> bool:
    return parameter is None or parameter.is_meta
