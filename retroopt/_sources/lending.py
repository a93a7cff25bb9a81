"""Put past weights in the live model, in place, so that whatever wraps or compiles it sees them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retroopt import _torch_internals as internals
from retroopt._replay import sharding
from retroopt._replay.layout import Layout

STEP_INSIDE = "step() inside past_weights() would be undone on the way out. Only evaluate there."


@contextmanager
def lent(
    layout: Layout, past: Mapping[str, Tensor], without_caches: AbstractContextManager[None]
) -> Iterator[None]:
    """On the way out, the model gets back its weights, buffers, precision and modes."""
    weights = {name: p for name, p in layout.parameters.items() if name in past}
    # The block gets new buffers, but a CUDA graph goes on reading these.
    weights |= {n: b for n, b in layout.buffers().items() if n in past and _can_hold(b, past[n])}
    with ExitStack() as on_exit:  # What it is given runs in reverse.
        # A graph made outside stays valid. One that crosses the edge is refused by autograd.
        on_exit.enter_context(internals.preserved_versions(tuple(weights.values())))
        set_up = _set_up_as_now(layout)
        on_exit.callback(set_up)
        _take_down(layout)
        on_exit.enter_context(without_caches)
        on_exit.callback(_copy, weights, {name: p.detach().clone() for name, p in weights.items()})
        on_exit.callback(_placed_as_now(layout))
        _copy(weights, past)
        _put_buffers(layout, past)
        set_up()
        on_exit.callback(_flags_as_now(layout, list(weights.values())))
        on_exit.callback(_take_down, layout)
        with register_optimizer_step_pre_hook(partial(_refuse_step, layout)):
            yield


def install(layout: Layout, past: Mapping[str, Tensor]) -> None:
    set_up = _set_up_as_now(layout)
    _take_down(layout)
    _copy({name: p for name, p in layout.parameters.items() if name in past}, past)
    _put_buffers(layout, past)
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
    merged = [adapter for adapter in layout.adapters if adapter.merged]

    def set_up() -> None:
        for adapter in merged:
            adapter.merge()
        for module in layout.with_own_train:
            module.train(modes[module])
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()

    return set_up


def _placed_as_now(layout: Layout) -> Callable[[], None]:
    """It puts the live buffers back, and undoes a cast or a move, as for an export."""
    own = () if layout.sharded else layout.parameters.values()
    storages = [(x, x.data) for p in own for x in (p, p.grad) if x is not None]
    tables = [(vars(module), vars(module)[internals.BUFFERS].copy()) for module in layout.modules]

    def put_back() -> None:
        for tensor, data in storages:
            if _was_cast(data, tensor):
                tensor.data = data
        for attributes, buffers in tables:
            for name, buffer in buffers.items():
                now = attributes[internals.BUFFERS].get(name)
                # One that is not saved is a cache, and may have grown along with an attribute.
                if name not in attributes[internals.NON_PERSISTENT] or _was_cast(buffer, now):
                    attributes[internals.BUFFERS][name] = buffer

    return put_back


def _flags_as_now(layout: Layout, weights: list[Tensor]) -> Callable[[], None]:
    """A model that rescales its weights for eval mode notes it in a flag, which goes with them."""
    versions = list(map(internals.version, weights))
    flags = [(own, k, own[k]) for own in map(vars, layout.modules) for k in own if own[k] is False]

    def put_back() -> None:
        for own, name, value in flags if versions != list(map(internals.version, weights)) else ():
            own[name] = value

    return put_back


def _was_cast(before: Tensor | None, now: Tensor | None) -> bool:
    both = before is not None and now is not None
    return both and (before.dtype, before.device) != (now.dtype, now.device)  # type: ignore[union-attr]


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
