"""The past pass: run a closure on the live module with other weights."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from retroopt import _torch_internals as internals
from retroopt._replay import cuda_graphs, randomness, sharding
from retroopt._replay.crawl import reachable
from retroopt._replay.journal import Journal
from retroopt._replay.layout import Layout

ForwardClosure = Callable[[Any], Any]

SMALL = 1 << 16  # A live tensor up to this size is copied for every pass.
# Off in the past pass: gradients; autocast's cache, whose casts would have no gradient; the fast
# attention path, which zeroes padded positions; and parametrize's cache of the live weights.
_PAST_MODES = (False, False, False, 0)
_NOTHING = nullcontext()


class Findings:
    """What rehearsals have found out about a model. It would cost too much to assume it always."""

    def __init__(self) -> None:
        self.written = WeakIdKeyDictionary()
        """The live tensors, too large to copy unasked, that a pass changes in place."""
        self.generators: set[randomness.Stream] = set()
        self.other_modules: set[weakref.ref[nn.Module]] = set()


class Replay:
    """One pass of the model on ``tensors``, without gradient and without a trace."""

    def __init__(
        self,
        layout: Layout,
        tensors: Mapping[str, Tensor],
        findings: Findings,
        salt: tuple[int, ...],
        captured: list[Any],
    ) -> None:
        self.layout, self.findings, self._tensors, self._salt = layout, findings, tensors, salt
        known = [reference() for reference in findings.other_modules]
        self._others = [x for x in captured + known if isinstance(x, nn.Module)]
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        """By id, each live tensor or array that the latest pass could reach, with its stand-in."""
        self.exposed: list[tuple[Tensor, int]] = []
        """Those whose stand-in shares their memory, with their versions."""
        self.spoiled: set[int] = set()
        """The ids of those that are to be replaced by NaN."""
        self.hooks_may_write = False
        self.operators = 0
        """How many torch calls gave a tensor in the longest audited pass."""

    def run(
        self,
        closure: ForwardClosure,
        train: bool,
        *,
        prepare: Callable[[Journal], object] | None = None,
        streams: tuple[randomness.Stream, ...] = (),
    ) -> Any:
        """``prepare`` may change the modules first. ``streams`` are more generators to protect."""
        layout, live = self.layout, self.layout.tensors()
        if layout.sharded:
            whole: Mapping[str, Tensor]
            whole = {name: t for name, t in self._tensors.items() if not sharding.is_sharded(t)}
            shards = [(live[name], t) for name, t in self._tensors.items() if name not in whole]
            around: AbstractContextManager[None] = sharding.swapped(layout.sharded, shards)
        else:
            whole, around = self._tensors, _NOTHING
        placed = dict(zip(whole, map(internals.copy_on_write, whole.values()), strict=True))
        self.stand_ins = {id(live[name]): (live[name], past) for name, past in placed.items()}
        self.exposed = []
        for name, weight in () if layout.sharded else layout.frozen.items():
            if name not in placed and type(weight) is nn.Parameter:
                placed[name] = self._stand_in(weight, copy_if_small=False)

        with around:
            journal, modes = Journal(self._stand_in), _swap_modes(*_PAST_MODES)
            try:
                self._cover(journal, train)
                if prepare:
                    prepare(journal)
                extra = {*streams, *journal.streams, *self.findings.generators}
                salt = self._salt if train or extra else None
                hooks = _IgnoreGradientHooks() if journal.hooks else _NOTHING
                with randomness.forked(layout.streams | extra, salt), hooks, cuda_graphs.refused():
                    result = _unshared(layout.call(closure, placed))
            finally:
                journal.undo()
                _swap_modes(*modes)
        for tensor, version in self.exposed:
            if internals.version(tensor) != version:
                raise RuntimeError(
                    f"The past pass has changed a live tensor of shape {tuple(tensor.shape)} in "
                    "place. Register it as a buffer, or use memory=."
                )
        return result

    def writes_frozen_weights(self) -> bool:
        return any(weight in self.findings.written for weight in self.layout.frozen.values())

    def _cover(self, journal: Journal, train: bool) -> None:
        layout = self.layout
        journal.cover_model(layout)
        journal.cover(self._others)
        if journal.hooks and not self.hooks_may_write:
            journal.cover(reachable(journal.hooks, objects=2))
        # In a model that is training, layers that the user keeps in eval mode stay there.
        if not (train and layout.net.training):
            # Their own train(False) comes later, and may act only if the mode changes.
            later = {} if train else {module: module.training for module in layout.with_own_train}
            for module in layout.modules:
                module.__dict__["training"] = train
            for module, mode in later.items():
                module.__dict__["training"] = mode

    def _stand_in(self, value: Any, *, copy_if_small: bool = True) -> Any:
        if id(value) not in self.stand_ins:
            if type(value) is np.ndarray and value.size <= SMALL:
                stand_in: Any = value.copy()
            elif type(value) not in (Tensor, nn.Parameter):
                return value
            elif id(value) in self.spoiled:
                stand_in = torch.full_like(value, torch.nan)
            elif (copy_if_small and value.numel() <= SMALL) or value in self.findings.written:
                stand_in = value.clone()
            else:
                stand_in = value.detach()
                self.exposed += [] if value.is_inference() else [(value, internals.version(value))]
            self.stand_ins[id(value)] = value, stand_in
        return self.stand_ins[id(value)][1]


def _unshared(result: Any) -> Any:
    """The closure may return a container of the model's, and the journal will empty that."""
    if type(result) in (dict, OrderedDict):
        return type(result)((key, _unshared(member)) for key, member in result.items())
    return type(result)(map(_unshared, result)) if type(result) in (list, tuple) else result


def _swap_modes(gradients: bool, casts: bool, attention: bool, cached: int) -> tuple[Any, ...]:
    """Set them, and return what they were."""
    mha = torch.backends.mha
    was = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), mha.get_fastpath_enabled()
    torch.set_grad_enabled(gradients)
    torch.set_autocast_cache_enabled(casts)
    mha.set_fastpath_enabled(attention)
    return *was, internals.swap_parametrization_cache(cached)


class _IgnoreGradientHooks(TorchFunctionMode):
    """Forward hooks often ask for a gradient, which raises on a tensor that has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.retain_grad, Tensor.register_hook) and not args[0].requires_grad:
            args = (torch.empty(0, requires_grad=True), *args[1:])
        return func(*args, **(kwargs or {}))
