"""Run a closure on the live module with other weights, and leave no trace on the module."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from retroopt._past import randomness
from retroopt._past.audit import audited
from retroopt._past.layout import Layout, is_compiled

ForwardClosure = Callable[[Any], Any]

_BOOKKEEPING = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set, deque)
_set_attribute = object.__setattr__  # Module.__setattr__ is slow, and not needed for __dict__.


class Sandbox:
    """The past pass.

    For the length of a call each module has a copy of its ``__dict__``, so whatever the pass
    assigns is thrown away. What it changes in place must be copied first. That is too costly to do
    for everything, so the first pass of each closure copies everything and notes what was needed.
    """

    def __init__(self, layout: Layout) -> None:
        self._net = layout.net
        self._modules = layout.modules
        self._holder = _Holder(layout.modules)
        self._keys, self._devices = _keys(layout), _devices(layout)
        self._streams = [randomness.TORCH_CPU, *randomness.device_streams(self._devices)]
        self._draws = False  # Whether any rehearsal drew a random number.
        self._rehearsed: set[object] = set()
        self._written: dict[tuple[int, str], nn.Module] = {}

    def serves(self, layout: Layout) -> bool:
        """Whether what was learnt still holds. A cast or a resize does not undo it."""
        own = self._modules, self._keys, self._devices
        return own == (layout.modules, _keys(layout), _devices(layout))

    def run(
        self,
        closure: ForwardClosure,
        tensors: dict[str, Tensor],
        *,
        train: bool,
        salt: tuple[int, ...],
        call: Callable[[ForwardClosure, nn.Module], Any] | None = None,
    ) -> Any:
        """``closure(net)`` on ``tensors``, without gradient. ``call`` may do it faster."""
        kind = (getattr(closure, "__code__", type(closure)), train)
        rehearsal = kind not in self._rehearsed
        streams = self._streams
        if rehearsal:
            streams = list({*streams, randomness.PYTHON, randomness.NUMPY})

        def body() -> Any:
            if rehearsal:
                return self._rehearse(closure, streams)
            for (_, name), module in self._written.items():
                _shield(module, name)
            if train:  # Any normalisation layer may have left eval mode since the rehearsal.
                for module in self._modules:
                    for name in module._buffers if module.training else ():
                        _shield(module, name)
            return call(closure, self._net) if call else closure(self._net)

        # In a model that is training, layers that the user keeps in eval mode stay there.
        keep_flags = train and self._net.training
        hooked = bool(module_internals._global_forward_hooks)
        live = [module.__dict__ for module in self._modules]
        random_states = randomness.save(streams)
        grad, cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        fast_attention = torch.backends.mha.get_fastpath_enabled()
        try:
            if rehearsal or train or self._draws:
                randomness.reseed(streams, salt)
            for module, attributes in zip(self._modules, live, strict=True):
                stand_in = attributes.copy()
                stand_in["_buffers"] = attributes["_buffers"].copy()
                if not keep_flags:
                    stand_in["training"] = train
                if attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
                    hooked = True
                _set_attribute(module, "__dict__", stand_in)
            torch.set_grad_enabled(False)
            torch.set_autocast_cache_enabled(False)  # A cast cached now would have no gradient.
            torch.backends.mha.set_fastpath_enabled(False)  # It zeroes padded positions.
            placed = {key: tensors[name] for key, name in self._keys if name in tensors}
            with _IgnoreGradientHooks() if hooked or rehearsal else nullcontext():
                result = torch.func.functional_call(self._holder, placed, body, tie_weights=False)
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_attention)
            torch.set_autocast_cache_enabled(cache)
            torch.set_grad_enabled(grad)
            for module, attributes in zip(self._modules, live, strict=True):
                _set_attribute(module, "__dict__", attributes)
            randomness.rewind(random_states)
        self._rehearsed.add(kind)
        # A rehearsal is never compiled, so it rounds differently. A resumed run must not notice.
        if rehearsal and (call or any(map(is_compiled, self._net.modules()))):
            return self.run(closure, tensors, train=train, salt=salt, call=call)
        return result

    def _rehearse(self, closure: ForwardClosure, streams: list[randomness.Stream]) -> Any:
        with torch.inference_mode(False), torch.no_grad():  # Inference tensors have no version.
            copies = [
                (module, name, *pair, getattr(pair[1], "_version", None))
                for module in self._modules
                for name in (*module._buffers, *(vars(module).keys() - _BOOKKEEPING))
                if (pair := _shield(module, name))
            ]
        positions = {stream: stream.position() for stream in streams}

        result = audited(closure, self._net, self._modules)

        if drawn := [stream for stream in streams if stream.position() != positions[stream]]:
            self._streams, self._draws = list({*self._streams, *drawn}), True
        for module, name, *evidence in copies:
            if _may_be_written(*evidence):
                self._written[id(module), name] = module
        return result


class _Holder(nn.Module):
    """Every module as a direct child, so that ``functional_call`` finds each slot in one hop."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self._modules.update((str(i), module) for i, module in enumerate(modules))

    def __call__(self, body: Callable[[], Any]) -> Any:
        return body()


class _IgnoreGradientHooks(TorchFunctionMode):
    """Forward hooks often ask for a gradient, which raises on a tensor that has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.retain_grad, Tensor.register_hook) and not args[0].requires_grad:
            args = (torch.empty(0, requires_grad=True), *args[1:])
        return func(*args, **(kwargs or {}))


def _keys(layout: Layout) -> list[tuple[str, str]]:
    """For each slot, its key in a ``_Holder`` and its tensor's name."""
    position = {id(module): i for i, module in enumerate(layout.modules)}
    return [(f"{position[id(slot.owner)]}.{slot.attribute}", slot.name) for slot in layout.slots]


def _devices(layout: Layout) -> set[torch.device]:
    return {parameter.device for parameter in layout.parameters.values()}


def _shield(module: nn.Module, name: str) -> tuple[Any, Any] | None:
    """Replace a mutable attribute or buffer with a copy, and return (original, copy)."""
    home: dict[str, Any] = module._buffers if name in module._buffers else vars(module)
    original = home.get(name)
    if isinstance(original, Tensor) and not is_lazy(original):
        home[name] = original.clone()
    elif isinstance(original, _CONTAINERS):
        home[name] = copy.copy(original)
    else:
        return None
    return original, home[name]


def _may_be_written(original: Any, duplicate: Any, version: int | None) -> bool:
    if not isinstance(original, Tensor):
        return True  # Containers are cheap to copy.
    if duplicate._version != version:
        return True
    # Fused kernels and writes to `.data` count no version.
    comparable = original.layout is torch.strided and not original.is_meta
    return comparable and not torch.equal(original, duplicate)
