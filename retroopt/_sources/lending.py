"""Put past weights in the live model, in place, so that whatever wraps or compiles it sees them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retroopt import _torch_internals as internals
from retroopt._replay import sharding
from retroopt._replay.eval_state import EvalState
from retroopt._replay.layout import Layout
from retroopt._sources import surgery
from retroopt._sources.casts import Placement

STEP_INSIDE = "step() inside past_weights() would be undone on the way out. Only evaluate there."


@contextmanager
def lent(layout: Layout, past: Mapping[str, Tensor], eval_state: EvalState) -> Iterator[None]:
    """On the way out, the model gets back its weights, buffers, precision and modes."""
    weights = {name: p for name, p in layout.parameters.items() if name in past}
    # The block gets new buffers, but a CUDA graph goes on reading these.
    weights |= {n: b for n, b in layout.buffers().items() if n in past and _can_hold(b, past[n])}
    frozen = layout.frozen if eval_state.weight_flags else {}
    at_risk = {n: p for n, p in frozen.items() if n not in past and type(p) is nn.Parameter}
    guarded = [*weights.values(), *at_risk.values()]
    no_step = partial(_refuse_step, layout)
    with ExitStack() as on_exit:  # What it is given runs in reverse.
        # A graph made outside stays valid. One that crosses the edge is refused by autograd.
        on_exit.enter_context(internals.preserved_versions(tuple(guarded)))
        depth = internals.swap_parametrization_cache(0)
        on_exit.callback(internals.swap_parametrization_cache, depth)
        set_up = on_exit.enter_context(_taken_down(layout))
        on_exit.enter_context(eval_state.caches_set_aside())
        on_exit.callback(_copy, weights, {name: p.detach().clone() for name, p in weights.items()})
        on_exit.callback(_values_as_now(at_risk))
        placement = Placement(layout)
        on_exit.callback(placement.restore)
        _copy(weights, past)
        _put_buffers(layout, past)
        set_up()
        on_exit.callback(_flags_as_now(layout, guarded))
        on_exit.callback(_take_down, layout)
        on_exit.callback(placement.undo_last_cast)
        with surgery.refused(layout), register_optimizer_step_pre_hook(no_step):
            yield


def install(layout: Layout, past: Mapping[str, Tensor]) -> None:
    with _taken_down(layout):
        _copy({name: p for name, p in layout.parameters.items() if name in past}, past)
        _put_buffers(layout, past)


@contextmanager
def _taken_down(layout: Layout) -> Iterator[Callable[[], None]]:
    """Inside, the model holds its bare weights. It yields the function that sets it up again."""
    set_up = _set_up_as_now(layout)
    try:
        _take_down(layout)
        yield set_up
    finally:
        set_up()


def _can_hold(live: Tensor, past: Tensor) -> bool:
    plain = live.is_cuda and live.layout is torch.strided and not live.is_inference()
    return plain and live.shape == past.shape and (live.is_contiguous() or 0 not in live.stride())


def _take_down(layout: Layout) -> None:
    """Drop what is derived from the weights: gathered shards, merged adapters, eval caches."""
    sharding.reshard(layout.sharded)
    for module in layout.with_own_train:
        module.train(True)
    for adapter in layout.adapters:
        if adapter.merged:
            adapter.unmerge()


def _set_up_as_now(layout: Layout) -> Callable[[], None]:
    modes = {module: module.training for module in layout.modules}
    merges = [_merge_as_now(adapter) for adapter in layout.adapters if adapter.merged]

    def set_up() -> None:
        for merge in merges:
            merge()
        for module in layout.with_own_train:
            module.train(modes[module])
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()

    return set_up


def _merge_as_now(adapter: Any) -> Callable[[], object]:
    """Unless it is given names, PEFT merges the active adapters."""
    names = list(getattr(adapter, "merged_adapters", ()))
    return partial(adapter.merge, adapter_names=names) if names else partial(adapter.merge)


def _values_as_now(weights: Mapping[str, Tensor]) -> Callable[[], None]:
    """Only those that are written take up more memory."""
    versions = {name: internals.version(p) for name, p in weights.items()}
    values = {name: internals.copy_on_write(p.detach()) for name, p in weights.items()}
    return lambda: _copy(
        {name: p for name, p in weights.items() if internals.version(p) != versions[name]}, values
    )


def _flags_as_now(layout: Layout, weights: list[Tensor]) -> Callable[[], None]:
    """A model that rescales its weights for eval mode notes it in a flag, which goes with them."""
    versions = list(map(internals.version, weights))
    flags = [(own, k, own[k]) for own in map(vars, layout.modules) for k in own if own[k] is False]

    def put_back() -> None:
        for own, name, value in flags if versions != list(map(internals.version, weights)) else ():
            own[name] = value

    return put_back


@torch.no_grad()
def _copy(live: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    sharding.finish_uploads(live.values())
    for name, tensor in live.items():
        tensor.copy_(values[name])


def _put_buffers(layout: Layout, past: Mapping[str, Tensor]) -> None:
    """As new tensors, since a live one may be an expanded view, or be resized in the block."""
    with torch.inference_mode(False):
        new = {
            name: past[name].to(live, copy=True) if name in past else internals.copy_on_write(live)
            for name, live in layout.buffers().items()
        }
    layout.place(new)


def _refuse_step(layout: Layout, optimizer: Optimizer, *_: object) -> None:
    """For the model's other optimizers."""
    stepped = (id(p) for group in optimizer.param_groups for p in group["params"])
    if not layout.trainable_ids.isdisjoint(stepped):
        raise RuntimeError(STEP_INSIDE)
