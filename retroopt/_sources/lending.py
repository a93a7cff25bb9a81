"""Put past weights in the live model, in place, so that whatever wraps or compiles it sees them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retroopt import _torch_internals as internals
from retroopt._replay import sharding
from retroopt._replay.layout import Layout

STEP_INSIDE = "step() inside past_weights() would be undone on the way out. Only evaluate there."


@contextmanager
def lent(layout: Layout, past: Mapping[str, Tensor]) -> Iterator[None]:
    """On the way out, the model gets back its weights, buffers and modes."""
    modes = {module: module.training for module in layout.modules}
    weights = tuple(p for name, p in layout.parameters.items() if name in past)
    # A graph made outside the block stays valid. One that crosses its edge is refused by autograd.
    with internals.preserved_versions(tuple(layout.tensors()[name] for name in past)):
        with _changing_weights(layout, modes) as live:
            kept = {name: live[name].clone() for name in past}
            _copy(live, past)
        flags = {module: _flags(module) for module in layout.modules}
        versions = list(map(internals.version, weights))
        try:
            with register_optimizer_step_pre_hook(partial(_refuse_step, layout)):
                yield
        finally:
            # A model that rescales its weights for eval mode notes that in a flag.
            rescaled = versions != list(map(internals.version, weights))
            with _changing_weights(layout, modes) as live:
                _copy(live, kept)
                for module in layout.modules if rescaled else ():
                    vars(module).update(flags[module])


def install(layout: Layout, past: Mapping[str, Tensor]) -> None:
    with _changing_weights(layout, {module: module.training for module in layout.modules}) as live:
        _copy(live, {name: tensor for name, tensor in past.items() if name in live})


@contextmanager
def _changing_weights(layout: Layout, modes: dict[nn.Module, bool]) -> Iterator[dict[str, Tensor]]:
    """Drop what was derived from the old weights, and leave each module in its mode."""
    sharding.reshard(layout.sharded)
    # An override of train() may merge adapters into the weights, or hold a cache.
    for module in layout.with_own_train:
        module.train(True)
    try:
        with torch.no_grad():
            yield layout.tensors()
    finally:
        for module in layout.with_own_train:
            module.train(modes[module])
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()


def _copy(live: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        live[name].copy_(value)


def _flags(module: nn.Module) -> dict[str, bool]:
    own = vars(module)
    return {k: own[k] for k in own.keys() - internals.OWN_ATTRIBUTES if type(own[k]) is bool}


def _refuse_step(layout: Layout, optimizer: Optimizer, *_: object) -> None:
    """For the model's other optimizers."""
    stepped = (id(p) for group in optimizer.param_groups for p in group["params"])
    if not layout.trainable_ids.isdisjoint(stepped):
        raise RuntimeError(STEP_INSIDE)
