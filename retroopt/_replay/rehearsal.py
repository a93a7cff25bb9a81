"""The first past pass of each closure finds out what later ones must guard against."""

import gc
import inspect
import weakref
from collections.abc import Callable, Mapping
from copy import copy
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
from retroopt._replay.journal import Journal
from retroopt._replay.layout import Layout
from retroopt._replay.owners import input_device
from retroopt._replay.replay import Findings, ForwardClosure, Replay

Attribute = tuple[nn.Module, str]

_ABSENT = object()
_GLOBAL_STREAMS = (randomness.PYTHON, randomness.NUMPY)


class PastModel:
    """Runs closures on past weights: a rehearsal the first time, and then a plain replay."""

    def __init__(self) -> None:
        self._findings = Findings()
        self._operators: dict[object, int] = {}
        """For each kind of pass that has been rehearsed, how many it ran."""
        self._at_first: dict[nn.Module, dict[str, Any]] = {}
        self._eval_state: dict[Attribute, Any] = {}
        """What only a pass in eval mode sets up from the weights, with its value until then."""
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
        self._moving_forward = None
        self._at_first = {m: self._at_first.get(m) or _blanks(m) for m in layout.modules}
        self._eval_state = {a: v for a, v in self._eval_state.items() if a[0] in self._at_first}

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
        kind = (train, wants_logits, *map(_code_of, filter(callable, captured)))
        blanks = {} if is_present or train else self._eval_state
        if is_new := kind not in self._operators:
            modules = (x for x in reachable([closure], objects=4) if isinstance(x, nn.Module))
            self._findings.other_modules.update(map(weakref.ref, modules))
        replay = Replay(self._layout, tensors, self._findings, salt, captured)
        if is_new:
            result = self._rehearse(replay, closure, train, wants_logits)
            self._operators[kind] = replay.operators
            # A rehearsal is not compiled, so it rounds differently. A resumed run must not notice.
            compiles = compile or any(map(internals.is_compiled, self._layout.modules))
            if not (compiles or blanks or hooks_may_write or self._findings.generators):
                return result
        replay.hooks_may_write = hooks_may_write
        if blanks and any(p in self._findings.written for p in self._layout.frozen.values()):
            self.refuse_weights_set_up_for_eval()
        if compile and self._operators[kind] >= FEWEST_OPERATORS:
            self._compiled = self._compiled or compiled_call()
            closure = partial(self._compiled, closure)
        elif internals.replays_cuda_graphs():  # A graph would write over the live pass's output.
            closure = torch.compiler.set_stance("force_eager")(closure)
        body = partial(self._in_mode, train, closure)
        return replay.run(body, train, prepare=partial(_blank, blanks) if blanks else None)

    def refuse_weights_set_up_for_eval(self) -> None:
        for (module, name), blank in self._eval_state.items():
            if vars(module).get(name, blank) is True:
                raise RuntimeError(
                    f"{type(module).__name__}.{name} shows that the model has changed its weights "
                    "for eval mode, so they cannot serve the past. Run it in training mode first."
                )

    def _in_mode(self, train: bool, closure: ForwardClosure, net: nn.Module) -> Any:
        for module in () if train else self._layout.with_own_train:
            module.train(False)
        if self._moving_forward:
            vars(net)["forward"] = self._moving_forward
        return closure(net)

    def _rehearse(self, replay: Replay, closure: ForwardClosure, train: bool, logits: bool) -> Any:
        modules, streams = self._layout.modules, (*self._layout.streams, *_GLOBAL_STREAMS)
        was_set, weights = self._newly_set(), set(map(id, self._layout.tensors().values()))

        def body(net: nn.Module) -> tuple[Any, dict[Attribute, Any], set[int]]:
            positions, state = [stream.position() for stream in streams], _state_of(modules)
            result = audited(partial(self._in_mode, train, closure), net, replay, logits)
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
            return result, self._newly_set(), renewed

        while True:
            try:
                result, now_set, renewed = replay.run(body, train, streams=streams)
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
            in_eval = self._set_by(replay, closure, False, candidates)
            in_train = self._set_by(replay, closure, True, candidates) if in_eval else set()
            self._eval_state.update((a, candidates[a]) for a in in_eval - in_train)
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

    def _set_by(
        self, replay: Replay, closure: ForwardClosure, train: bool, blanks: dict[Attribute, Any]
    ) -> set[Attribute]:
        """Which of these attributes a pass sets, if it finds them blank."""

        def body(net: nn.Module) -> set[Attribute]:
            for module in self._layout.modules:
                vars(module)["training"] = train
            audited(partial(self._in_mode, train, closure), net, replay, wants_logits=False)
            return self._newly_set().keys() & blanks

        while True:
            try:
                return set(replay.run(body, train, prepare=partial(_blank, blanks)))
            except RunAgain:
                continue
            except Exception:  # It needs one of them, or cannot run in this mode.
                return set()

    def _newly_set(self) -> dict[Attribute, Any]:
        """The attributes that were blank or absent at first and are not now, with that value."""
        return {
            (module, name): blank
            for module, at_first in self._at_first.items()
            for name in vars(module).keys() - internals.OWN_ATTRIBUTES
            if (blank := at_first.get(name, _ABSENT)) is not True
            and not _is_blank(vars(module)[name])
        }


def _blanks(module: nn.Module) -> dict[str, Any]:
    """Its attributes, with True for those that are not blank."""
    return {name: copy(v) if _is_blank(v) else True for name, v in vars(module).items()}


def _is_blank(value: object) -> bool:
    return value is None or value is False or (type(value) in (dict, list) and not value)


def _blank(blanks: Mapping[Attribute, Any], journal: Journal) -> None:
    for (module, name), blank in blanks.items():
        own = vars(module)
        if blank is _ABSENT:
            own.pop(name, None)
        elif type(blank) in (dict, list) and type(own.get(name)) is type(blank):
            journal.keep(own[name], whole=True)  # A hook may share it, so it must stay the same.
            own[name].clear()
        else:
            own[name] = copy(blank)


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
