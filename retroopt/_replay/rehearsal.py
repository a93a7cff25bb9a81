"""The first past pass of each closure finds out what later ones must guard against."""

import gc
import inspect
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from retroopt import _torch_internals as internals
from retroopt._replay import randomness
from retroopt._replay.audit import RunAgain, audited
from retroopt._replay.compiled import FEWEST_OPERATORS, compiled_call
from retroopt._replay.crawl import reachable
from retroopt._replay.eval_state import Blanks, EvalState, blank_out
from retroopt._replay.layout import Layout
from retroopt._replay.owners import input_device
from retroopt._replay.replay import Findings, ForwardClosure, Replay


class PastModel:
    """Runs closures on past weights: a rehearsal the first time, and then a plain replay."""

    def __init__(self) -> None:
        self._findings = Findings()
        self._operators: dict[object, int] = {}
        """For each kind of pass that has been rehearsed, how many it ran."""
        self.eval_state = EvalState()
        self._eval_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._compiled: Callable[[ForwardClosure, nn.Module], Any] | None = None
        self._moving_forward: Callable[..., Any] | None = None
        """For a model whose inputs DDP or DataParallel moves, since the pass goes around those."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PastModel, ()  # A copy rehearses anew.

    def follow(self, layout: Layout) -> None:
        if layout is vars(self).get("_layout"):
            return
        self._layout = layout
        self._operators.clear()
        self._eval_forwards.clear()
        self._moving_forward = None
        self.eval_state.follow(layout.modules)

    def run(
        self,
        closure: ForwardClosure,
        tensors: Mapping[str, Tensor],
        salt: tuple[int, ...],
        *,
        train: bool,
        is_present: bool,
        wants_logits: bool,
        hooks_may_write: bool,
        compile: bool,
    ) -> Any:
        """``is_present`` says that ``tensors`` are a copy of the live ones."""
        captured = reachable([closure], objects=2, depth=4)
        modes = tuple(module.training for module in self._layout.with_own_train)
        kind = (train, wants_logits, modes, *map(_code_of, filter(callable, captured)))
        blanks = {} if is_present or train else self.eval_state.blanks
        if is_new := kind not in self._operators:
            modules = (x for x in reachable([closure], objects=4) if isinstance(x, nn.Module))
            self._findings.other_modules.update(map(weakref.ref, modules))
        replay = Replay(self._layout, tensors, self._findings, salt, captured)
        if is_new:
            result = self._rehearse(replay, closure, train, wants_logits, blanks)
            self._operators[kind] = replay.operators
            # A rehearsal is not compiled, so it rounds differently. A resumed run must not notice.
            compiles = compile or any(map(internals.is_compiled, self._layout.modules))
            if not (compiles or blanks or hooks_may_write or self._findings.generators):
                return result
        replay.hooks_may_write = hooks_may_write
        if blanks and replay.writes_frozen_weights():
            self.eval_state.refuse_changed_weights()
        if compile and self._operators[kind] >= FEWEST_OPERATORS:
            self._compiled = self._compiled or compiled_call()
            closure = partial(self._compiled, closure)
        elif internals.replays_cuda_graphs():  # A graph would write over the live pass's output.
            closure = torch.compiler.set_stance("force_eager")(closure)
        body = partial(self._in_mode, train, closure)
        return replay.run(body, train, prepare=partial(blank_out, blanks) if blanks else None)

    def _in_mode(self, train: bool, closure: ForwardClosure, net: nn.Module) -> Any:
        if not train and self._layout.with_own_train:
            self._enter_eval_mode()
        if self._moving_forward:
            vars(net)["forward"] = self._moving_forward
        return closure(net)

    def _enter_eval_mode(self) -> None:
        """A traced module is slow to swap its graph, so it does that once."""
        traced = {module: type(module).forward for module in self._layout.traced}
        for module, forward in self._eval_forwards.items():
            vars(module).update(training=False, forward=forward)
        for module in self._layout.with_own_train:
            module.train(False)
        for module, live in traced.items():
            if type(module).forward is not live:
                vars(module)["forward"] = self._eval_forwards[module] = module.forward

    def _audited(
        self, replay: Replay, closure: Any, train: bool, net: nn.Module, logits: bool = False
    ) -> Any:
        return audited(partial(self._in_mode, train, closure), net, replay, logits)

    def _rehearse(
        self, replay: Replay, closure: ForwardClosure, train: bool, logits: bool, blanks: Blanks
    ) -> Any:
        self.eval_state.notice_blanks()
        modules, streams = self._layout.modules, (*self._layout.streams, *randomness.GLOBAL)
        was_set = self.eval_state.newly_set()
        weights = set(map(id, self._layout.tensors().values()))

        def body(net: nn.Module) -> tuple[Any, Blanks, set[int]]:
            positions, state = [stream.position() for stream in streams], _state_of(modules)
            result = self._audited(replay, closure, train, net, logits)
            moved = (s for s, was in zip(streams, positions, strict=True) if s.position() != was)
            self._findings.generators.update(moved)
            after = _state_of(modules)
            new = [tensor for key, tensor in after.items() if key not in state]

            def successors(own: Tensor) -> list[Tensor]:
                return [own] if id(own) in after else [x for x in new if x.device == own.device]

            renewed = {
                id(live)
                for live, own in replay.stand_ins.values()
                if id(own) in state and id(live) not in weights
                if not any(x.shape == live.shape and torch.equal(x, live) for x in successors(own))
            }
            return result, self.eval_state.newly_set(), renewed

        prepare = partial(blank_out, blanks)
        while True:
            try:
                result, now_set, renewed = replay.run(body, train, prepare=prepare, streams=streams)
                break
            except RunAgain:
                continue
            except RuntimeError:
                # Only on failure: a call from inside DDP's forward has its inputs left alone.
                if self._moving_forward or not (device := input_device(modules[0])):
                    raise
                forward = self._layout.net.forward
                self._moving_forward = partial(internals.call_on_device, device, forward)
        if renewed:
            self._refuse_carried_state(replay, closure, train, renewed, result)
        # A live pass in eval mode may have set things up already, and left this one nothing to do.
        live_eval = not self._layout.net.training
        candidates = {a: v for a, v in now_set.items() if live_eval or a not in was_set}
        if candidates and not train:
            self.eval_state.learn(replay, partial(self._audited, replay, closure), candidates)
        return result

    def _refuse_carried_state(
        self, replay: Replay, closure: ForwardClosure, train: bool, renewed: set[int], result: Any
    ) -> None:
        """The live pass has already replaced such state, and the value that it read is gone."""
        replay.spoiled = renewed
        spoiled = replay.run(partial(self._in_mode, train, closure), train)
        replay.spoiled = set()
        if _holds_nan(spoiled) and not _holds_nan(result):
            raise ValueError(
                "The model carries state from call to call in an attribute, such as self.hidden, "
                "so the past pass would start where the live pass ended. Pass the state as an "
                "argument, set it inside the closure, or use memory=."
            )


def _state_of(modules: list[nn.Module]) -> dict[int, Tensor]:
    """By id, the floating-point tensors in attributes and in buffers that are not saved."""
    roots = []
    for own in map(vars, modules):
        roots += [own[name] for name in own.keys() - internals.OWN_ATTRIBUTES]
        roots += [own[internals.BUFFERS].get(name) for name in own[internals.NON_PERSISTENT]]
    found = reachable((root for root in roots if not inspect.isroutine(root)), objects=1)
    return {id(x): x for x in found if _has_values(x)}


def _has_values(value: object) -> bool:
    plain = type(value) is Tensor and value.layout is torch.strided and not value.is_meta
    return plain and cast(Tensor, value).is_floating_point()


def _holds_nan(result: object) -> bool:
    return any(x.isnan().any() for x in reachable([result], objects=1) if _has_values(x))


def _code_of(function: Any) -> object:
    """What a callable does, apart from the data that it does it to."""
    kind = type(function)
    if kind.__module__ == "operator":
        return tuple(name for name in gc.get_referents(function) if isinstance(name, str))
    return getattr(function, "__code__", None) if kind in (FunctionType, MethodType) else kind
