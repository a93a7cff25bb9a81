"""Where a model keeps its tensors, worked out once and checked cheaply."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from retroopt._past import sharding

_traits = attrgetter("dtype", "device", "shape", "requires_grad")


class Slot(NamedTuple):
    """One place that holds a parameter or a persistent buffer. Tied slots share a name."""

    name: str
    owner: nn.Module
    attribute: str


class Layout:
    """A model's modules and tensors, under names free of DDP's and torch.compile's prefixes."""

    def __init__(self, model: nn.Module) -> None:
        named = list(_walk(model, "", set()))
        self.modules = [module for _, module in named]
        self.net = unwrap(model)
        _refuse_torchscript(named)
        self.sharded = sharding.sharded_modules(self.modules)
        sharding.reshard(self.sharded)

        self.slots: list[Slot] = []
        self.parameters: dict[str, Tensor] = {}
        self._buffer_slots: list[Slot] = []
        self.names: set[str] = set()  # With those of tensors that do not exist yet.
        self._lazy = False
        names: dict[int, str] = {}
        for prefix, module in named:
            for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
                self.names.add(prefix + attribute)
                if tensor is None or attribute in module._non_persistent_buffers_set:
                    continue
                if is_lazy(tensor):
                    self._lazy = True
                    continue
                slot = Slot(names.setdefault(id(tensor), prefix + attribute), module, attribute)
                self.slots.append(slot)
                if attribute in module._parameters:
                    self.parameters[slot.name] = tensor
                else:
                    self._buffer_slots.append(slot)
        self.frozen = [p for p in self.parameters.values() if not p.requires_grad]
        self.trainable_ids = [id(p) for p in self.parameters.values() if p.requires_grad]
        self._signature = None if self._lazy else self._sign()

    def buffers(self) -> dict[str, Tensor]:
        """The persistent buffers, looked up anew because a forward pass may replace them."""
        return {
            name: owner._buffers[attribute]  # type: ignore[misc]
            for name, owner, attribute in self._buffer_slots
        }

    def is_current(self) -> bool:
        """False once the model was moved, cast, resized, unfrozen or given other parts."""
        sharding.reshard(self.sharded)
        return not self._lazy and self._sign() == self._signature

    def _sign(self) -> list[object]:
        signature: list[object] = []
        for module in self.modules:
            signature += module._modules.values()
            for tensor in module._parameters.values():
                if tensor is not None:
                    signature += (id(tensor), is_lazy(tensor) or _traits(tensor))
            for buffer in module._buffers.values():
                if buffer is not None:
                    signature.append(is_lazy(buffer) or _traits(buffer))
        return signature


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module, from inside DDP, DataParallel, torch.compile and checkpointing."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module._modules["module"]
    if isinstance(module, torch.jit.ScriptModule):
        return None
    children = module._modules
    return children.get("_orig_mod", children.get("_checkpoint_wrapped_module"))


def _walk(module: nn.Module, prefix: str, visited: set[int]) -> Iterator[tuple[str, nn.Module]]:
    # Each module once: functional_call cannot put back a slot that it was given twice.
    if id(module) in visited:
        return
    visited.add(id(module))
    yield prefix, module
    inner = _wrapped(module)
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, prefix if child is inner else f"{prefix}{name}.", visited)


def _refuse_torchscript(named: list[tuple[str, nn.Module]]) -> None:
    for prefix, module in named:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"model.{prefix}".rstrip(".")
                + " is a TorchScript module, whose weights and mode cannot "
                "be swapped. Pass the original module (torch.compile works), or use memory=."
            )
