"""Watch a closure's first past pass for mistakes that would otherwise train silently wrong."""

import re
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from retroopt import _torch_internals as internals
from retroopt._replay import randomness
from retroopt._replay.crawl import Variables, reachable
from retroopt._replay.replay import ForwardClosure, Replay

_IN_PLACE = re.compile(r"(?!requires_grad)[a-z].*_|__(setitem|i(add|sub|mul|truediv|div))__")
_SQUASH = {F.softmax, torch.softmax, Tensor.softmax, torch.sigmoid, Tensor.sigmoid}


class RunAgain(BaseException):
    """The pass was about to touch something unprotected. The model's own code must not catch it."""


def audited(closure: ForwardClosure, net: nn.Module, replay: Replay, wants_logits: bool) -> Any:
    """``closure(net)``. Raises if it does not use the past model, or changes what it captured."""
    captured = reachable([closure], objects=3)
    versions = [(tensor, internals.version(tensor)) for tensor in _possible_inputs(captured)]
    inputs = (x for x in captured if not isinstance(x, Tensor | nn.Module | Variables))
    contents = {id(x): _tensors_in(x) for x in inputs}
    with ExitStack() as stack:
        watcher = _Watcher(replay, stack)
        for module in replay.layout.modules:
            stack.enter_context(module.register_forward_pre_hook(watcher.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(watcher.leave))
        with torch.compiler.set_stance("force_eager"), watcher:
            result = closure(net)

    replay.operators = max(replay.operators, watcher.operators)
    if not watcher.model_was_used:
        raise ValueError(
            "closure never used the model, so the past output would equal the present one. It "
            "must run the module that it is given, as in `lambda net: net(x)`."
        )
    for tensor, version in versions:
        if internals.version(tensor) != version:
            raise ValueError(
                f"closure changed a tensor of shape {tuple(tensor.shape)} in place, so the past "
                "and the live model see different inputs. Give each pass a copy: net(x.clone())."
            )
    for argument in (x for x in captured if id(x) in watcher.arguments and id(x) in contents):
        if list(map(id, contents[id(argument)])) != list(map(id, _tensors_in(argument))):
            raise ValueError(
                f"closure gave the model a {type(argument).__name__} that the model changes, so "
                "the past and the live pass would mix. Make a new one inside the closure, or turn "
                "the cache off."
            )
    if wants_logits and _is_drawn_from(result, watcher.squashed):
        raise ValueError(
            "The past model returns probabilities, and the term needs logits. If the model applies "
            "a softmax or sigmoid only in eval mode, build the wrapper with past_mode='train'."
        )
    return result


class _Watcher(TorchFunctionMode):
    def __init__(self, replay: Replay, on_exit: ExitStack) -> None:
        super().__init__()
        self._on_exit, self.model_was_used, self.operators = on_exit, False, 0
        self.arguments: set[int] = set()
        self.squashed: Tensor | None = None  # The latest result of a softmax or sigmoid.
        layout, self._findings, self._depth = replay.layout, replay.findings, 0
        self._weights = {id(p) for module in layout.modules for p in module.parameters(False)}
        trained = (item for item in layout.parameters.items() if item[1].requires_grad)
        replaced = {name: p for name, p in trained if id(p) in replay.stand_ins}
        self._replaced = {id(p): name for name, p in replaced.items()}
        self._views = _stored_views(replay, replaced)
        self._exposed = {_address(tensor): tensor for tensor, _ in replay.exposed}
        self._exposed.pop(0, None)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model_was_used, self._depth = True, self._depth + 1
        self.arguments.update(map(id, (*args, *kwargs.values())))

    def leave(self, *_: object) -> None:
        self._depth -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, _tensors_in([args, kwargs])
        # A method of the model may use its weights without calling any module.
        self.model_was_used |= any(id(x) in self._weights for x in operands)
        written = args[0] if args and _IN_PLACE.fullmatch(func.__name__) else kwargs.get("out")
        written = args[1] if func is F.embedding and kwargs.get("max_norm") else written
        for tensor in _tensors_in(written):
            if (live := self._exposed.get(_address(tensor))) is not None:
                self._findings.written[live] = True
                raise RunAgain
        stream = randomness.of_generator(kwargs.get("generator"))
        if stream and stream not in self._findings.generators:
            self._findings.generators.add(stream)
            self._on_exit.callback(stream.set_state, stream.get_state())
        result = func(*args, **kwargs)
        self.operators += isinstance(result, Tensor)
        self.squashed = result if func in _SQUASH else self.squashed
        for operand in map(id, operands) if isinstance(result, Tensor) else ():
            if name := self._views.get(operand) or (self._depth and self._replaced.get(operand)):
                raise ValueError(
                    f"The model reaches its parameter {name!r} through a reference or a view of "
                    "its own, so the past pass would use the present value. Read it from its "
                    "module in forward(), or use memory=."
                )
        return result


def _stored_views(replay: Replay, weights: dict[str, Tensor]) -> dict[int, str]:
    """By id, the stand-ins of attributes that share memory with a weight, each with its name."""
    saved = set(map(id, replay.layout.tensors().values()))
    addresses = set(map(_address, weights.values())) - {0}
    return {
        id(stand_in): name
        for live, stand_in in replay.stand_ins.values()
        if isinstance(live, Tensor) and _address(live) in addresses
        if saved.isdisjoint((id(live), id(stand_in)))
        for name, weight in weights.items()
        if _overlap(live, weight)
    }


def _overlap(first: Tensor, second: Tensor) -> bool:
    def span(x: Tensor) -> tuple[int, int]:
        length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        return int(x.storage_offset()) * x.itemsize, int(x.storage_offset() + length) * x.itemsize

    if _address(first) != _address(second):
        return False
    starts, ends = zip(span(first), span(second), strict=True)
    return max(starts) < min(ends)


def _is_drawn_from(result: object, values: Tensor | None) -> bool:
    if values is None or not isinstance(result, Tensor) or result.is_meta:
        return False
    in_range = bool(((result >= 0) & (result <= 1)).all() and result.frac().any())
    return in_range and bool(torch.isin(result.flatten()[:64].float(), values.float()).all())


def _address(tensor: Tensor) -> int:
    """Of its storage, which views share. 0 if it has none of its own."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return id(tensor.untyped_storage()) if plain and not wrapped else 0


def _possible_inputs(captured: list[object]) -> list[Tensor]:
    """Not counters, nor the statistics of another module that the closure runs."""
    modules = (x for x in captured if isinstance(x, nn.Module))
    statistics = {_address(buffer) for module in modules for buffer in module.buffers()} - {0}
    tensors = (x for x in captured if isinstance(x, Tensor) and not x.is_inference())
    return [x for x in tensors if x.ndim and _address(x) not in statistics]


def _tensors_in(container: object) -> list[Tensor]:
    return [x for x in reachable([container], objects=2) if isinstance(x, Tensor)]
