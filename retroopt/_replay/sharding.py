"""Snapshots of sharded models.

FSDP gathers weights from its own shards, and so ignores what ``functional_call`` puts in their
place. For FSDP2 the past values go into the shards themselves. Other schemes are refused.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt import _torch_internals as internals


def is_sharded(tensor: Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of the tensor, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def working_device(weight: Any) -> torch.device:
    """Where it is used. An offloaded shard is kept elsewhere."""
    offloaded = weight.is_cpu and is_sharded(weight)
    return torch.device(weight.device_mesh.device_type if offloaded else weight.device)


def has_gradient(optimizer: Optimizer) -> bool:
    """Whether any of this rank's gradients is not zero. It waits for the device."""
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return any(gradient is not None and local(gradient).any() for gradient in gradients)


def sharded_modules(modules: Sequence[nn.Module]) -> list[Any]:
    """The modules under ``fully_shard``. Raises for sharding that a snapshot cannot follow."""
    sharded = [m for m in modules if _is_instance(m, "torch.distributed.fsdp", "FSDPModule")]
    managed = {id(child) for module in sharded for child in module.modules()}
    for module in modules:
        for parameter in module.parameters(recurse=False):
            if internals.is_fsdp1(parameter):
                raise _refusal("FSDP1 (FullyShardedDataParallel)", "Use FSDP2 (fully_shard)")
            if hasattr(parameter, "ds_id"):
                raise _refusal("DeepSpeed ZeRO-3", "Use FSDP2 (fully_shard)")
            if is_sharded(parameter) and id(module) not in managed:
                raise _refusal(
                    "DTensors that no fully_shard module inside it manages",
                    "Pass the outermost module that was given to fully_shard",
                )
    return sharded


def reshard(modules: Iterable[Any]) -> None:
    """Drop gathered weights, so that the next pass gathers from the shards as they then are."""
    for module in modules:
        module.reshard()


def finish_uploads(weights: Iterable[Tensor]) -> None:
    """Before a write: the device may still be reading shards that are offloaded to the host."""
    if any(x.is_cpu and is_sharded(x) and local(x).is_pinned() for x in weights):
        torch.accelerator.synchronize()


@contextmanager
def swapped(modules: Sequence[Any], pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Hold the past values in the live shards. ``pairs`` are (live, past)."""

    def swap() -> None:
        reshard(modules)
        finish_uploads(live for live, _ in pairs)
        for live, past in pairs:
            live, past = local(live).data, local(past)
            kept = live.clone()
            live.copy_(past)
            past.copy_(kept)

    swap()
    try:
        yield
    finally:
        swap()


def _is_instance(value: object, module: str, name: str) -> bool:
    # These modules are slow to import, and there can be no instance before they are.
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _refusal(scheme: str, remedy: str) -> TypeError:
    return TypeError(
        f"model is sharded with {scheme}, where a snapshot would silently run the current "
        f"weights. {remedy}, or use memory=."
    )
