"""Run a closure on the live module with other weights, and leave no trace on the module."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from retroopt._past import attributes, randomness
from retroopt._past.audit import WeightIsWritten, audited
from retroopt._past.layout import Layout, is_compiled

ForwardClosure = Callable[[Any], Any]
Call = Callable[[ForwardClosure, nn.Module], Any]

_set_attribute = object.__setattr__  # Module.__setattr__ is slow, and not needed for __dict__.


class Sandbox:
    """The past pass.

    For the length of a call each module has a copy of its ``__dict__``, so whatever the pass
    assigns is thrown away. What it changes in place needs more. That is too costly to do for
    everything, so each closure's first pass, its *rehearsal*, finds out where it is needed.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._holder = _Holder(layout.modules)
        self._keys = _keys(layout)
        self._streams = [randomness.TORCH_CPU, *randomness.device_streams(_devices(layout))]
        self._signature = _signature(layout)
        self._rehearsed: set[object] = set()
        # What rehearsals have found.
        self._draws = False
        self._written: list[attributes.Attribute] = []
        self._written_weights: set[str] = set()
        self._weight_lists: list[attributes.Attribute] = []

    def serves(self, layout: Layout) -> bool:
        """Whether what was learnt still holds. A cast or a resize does not undo it."""
        return self._signature == _signature(layout)

    def run(
        self,
        closure: ForwardClosure,
        tensors: dict[str, Tensor],
        *,
        train: bool,
        salt: tuple[int, ...],
        call: Call | None = None,
    ) -> Any:
        """``closure(net)`` on ``tensors``, without gradient. ``call`` may do it faster."""
        kind = (getattr(closure, "__code__", type(closure)), train)
        while kind not in self._rehearsed:
            streams = list({*self._streams, randomness.PYTHON, randomness.NUMPY})
            rehearsal = partial(self._rehearse, closure, streams)
            try:
                result = self._isolated(rehearsal, tensors, train, streams, salt)
            except WeightIsWritten as interruption:
                self._written_weights.add(interruption.name)
                continue
            self._rehearsed.add(kind)
            # A rehearsal is not compiled, so it rounds differently. A resumed run must not notice.
            if not call and not any(map(is_compiled, self.layout.net.modules())):
                return result
        performance = partial(self._perform, closure, call, train)
        return self._isolated(
            performance, tensors, train, self._streams, salt if train or self._draws else None
        )

    def _isolated(
        self,
        body: Callable[[dict[str, Tensor]], Any],
        tensors: dict[str, Tensor],
        train: bool,
        streams: list[randomness.Stream],
        salt: tuple[int, ...] | None,
    ) -> Any:
        modules, live_weights = self.layout.modules, self.layout.parameters
        # In a model that is training, layers that the user keeps in eval mode stay there.
        keep_flags = train and self.layout.net.training
        hooked = bool(module_internals._global_forward_hooks)
        live = [module.__dict__ for module in modules]
        random_states, modes = randomness.save(streams), _swap_modes(_PAST_MODES)
        try:
            if salt is not None:
                randomness.reseed(streams, salt)
            for module, own in zip(modules, live, strict=True):
                stand_in = own.copy()
                stand_in["_buffers"] = own["_buffers"].copy()
                if not keep_flags:
                    stand_in["training"] = train
                if own["_forward_hooks"] or own["_forward_pre_hooks"]:
                    hooked = True
                    if isinstance(module, LazyModuleMixin):
                        stand_in["_forward_pre_hooks"] = OrderedDict({-1: _refuse_lazy})
                _set_attribute(module, "__dict__", stand_in)
            if self._written_weights:
                weights = live_weights | tensors
                tensors = tensors | {name: weights[name].clone() for name in self._written_weights}
            placed = {key: tensors[name] for key, name in self._keys if name in tensors}
            with _IgnoreGradientHooks() if hooked else nullcontext():
                arguments = (body, tensors)
                return torch.func.functional_call(
                    self._holder, placed, arguments, tie_weights=False
                )
        finally:
            for module, own in zip(modules, live, strict=True):
                _set_attribute(module, "__dict__", own)
            _swap_modes(modes)
            randomness.rewind(random_states)

    def _perform(
        self, closure: ForwardClosure, call: Call | None, train: bool, tensors: dict[str, Tensor]
    ) -> Any:
        if self._weight_lists:
            self._redirect_weight_lists(tensors)
        written = self._written
        if train:  # Any normalisation layer may have left eval mode since the rehearsal.
            training = (module for module in self.layout.modules if module.training)
            buffers = [(module, name) for module in training for name in module._buffers]
            written = list(dict.fromkeys(written + buffers))
        shield = attributes.Shield(written) if written else None
        try:
            return call(closure, self.layout.net) if call else closure(self.layout.net)
        finally:
            if shield:
                shield.lift()

    def _rehearse(
        self, closure: ForwardClosure, streams: list[randomness.Stream], tensors: dict[str, Tensor]
    ) -> Any:
        layout, everything = self.layout, attributes.all_attributes(self.layout.modules)
        replaced = {id(live): name for name, live in layout.parameters.items() if name in tensors}
        ids = set(replaced)
        self._weight_lists = [
            a for a in everything if attributes.holds_any(vars(a[0]).get(a[1]), ids)
        ]
        self._redirect_weight_lists(tensors)
        in_place = {name: tensors.get(name, live) for name, live in layout.parameters.items()}
        unshielded = {name: w for name, w in in_place.items() if name not in self._written_weights}
        positions = {stream: stream.position() for stream in streams}

        shield = attributes.Shield(everything)
        try:
            result = audited(closure, layout.net, layout.modules, replaced, unshielded)
            self._written = list(dict.fromkeys(self._written + shield.written()))
        finally:
            shield.lift()
        if drawn := [stream for stream in streams if stream.position() != positions[stream]]:
            self._streams, self._draws = list({*self._streams, *drawn}), True
        return result

    def _redirect_weight_lists(self, tensors: dict[str, Tensor]) -> None:
        """``functional_call`` misses parameters that a module also keeps in a plain list."""
        weights = self.layout.parameters
        past = {id(live): tensors[name] for name, live in weights.items() if name in tensors}
        for module, name in self._weight_lists:
            if attributes.holds_any(value := vars(module).get(name), past.keys()):
                vars(module)[name] = attributes.substituted(value, past)


# Off in the past pass: gradients; autocast's cache, whose casts would have no gradient; the fast
# attention path, which zeroes padded positions; and parametrize's cache of the live weights.
_PAST_MODES = (False, False, False, 0)


def _swap_modes(modes: tuple[bool, bool, bool, int]) -> tuple[bool, bool, bool, int]:
    attention = torch.backends.mha
    before = (
        torch.is_grad_enabled(),
        torch.is_autocast_cache_enabled(),
        attention.get_fastpath_enabled(),
        parametrize._cache_enabled,
    )
    torch.set_grad_enabled(modes[0])
    torch.set_autocast_cache_enabled(modes[1])
    attention.set_fastpath_enabled(modes[2])
    parametrize._cache_enabled = modes[3]
    return before


class _Holder(nn.Module):
    """Every module as a direct child, so that ``functional_call`` finds each slot in one hop."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self._modules.update((str(i), module) for i, module in enumerate(modules))

    def __call__(self, body: Callable[..., Any], *arguments: Any) -> Any:
        return body(*arguments)


class _IgnoreGradientHooks(TorchFunctionMode):
    """Forward hooks often ask for a gradient, which raises on a tensor that has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.retain_grad, Tensor.register_hook) and not args[0].requires_grad:
            args = (torch.empty(0, requires_grad=True), *args[1:])
        return func(*args, **(kwargs or {}))


def _refuse_lazy(module: nn.Module, *_: object) -> None:
    raise RuntimeError(f"{type(module).__name__} has no weights yet. Run the live model first.")


def _keys(layout: Layout) -> list[tuple[str, str]]:
    """For each slot, its key in a ``_Holder`` and its tensor's name."""
    position = {id(module): i for i, module in enumerate(layout.modules)}
    return [(f"{position[id(slot.owner)]}.{slot.attribute}", slot.name) for slot in layout.slots]


def _devices(layout: Layout) -> set[torch.device]:
    return {parameter.device for parameter in layout.parameters.values()}


def _signature(layout: Layout) -> tuple[object, ...]:
    return layout.modules, _keys(layout), _devices(layout), layout.trainable_ids
