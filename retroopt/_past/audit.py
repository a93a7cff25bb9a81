"""Watch a closure's first past pass for mistakes that would otherwise train silently wrong."""

import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

OPAQUE = (nn.Module, torch.optim.Optimizer, types.ModuleType, types.FunctionType, type)

_DEPTH, _BREADTH = 5, 256  # A closure may capture a whole trainer or data set.
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z].*_|__(setitem|i(add|sub|mul|truediv|div))__")


class WeightIsWritten(BaseException):
    """The pass was about to change a parameter in place. The model's own code must not catch it."""

    def __init__(self, name: str) -> None:
        self.name = name


def audited(
    closure: Callable[[Any], Any],
    net: nn.Module,
    modules: Sequence[nn.Module],
    replaced: Mapping[int, str],
    read_only: Mapping[str, Tensor],
) -> Any:
    """``closure(net)``. Raises if it does not use the past model, or changes what it captured.

    Args:
        replaced: By id, the names of the live parameters that the pass should never reach.
        read_only: By name, the parameters in place that it must not change.
    """
    captured = list(_reachable(_captured_by(closure)))
    versions = [(tensor, tensor._version) for tensor in _possible_inputs(captured)]
    contents = {id(x): _tensors_in(x) for x in captured if not isinstance(x, Tensor | nn.Module)}
    watcher = _Watcher(modules, replaced, read_only)
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(watcher.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(watcher.leave))
        with torch.compiler.set_stance("force_eager"), watcher:
            result = closure(net)

    if not watcher.model_was_used:
        raise ValueError(
            "closure never used the model, so the past output would equal the present one. It "
            "must run the module that it is given, as in `lambda net: net(x)`."
        )
    for tensor, version in versions:
        if tensor._version != version:
            raise ValueError(
                f"closure changed a tensor of shape {tuple(tensor.shape)} in place, so the past "
                "and the live model see different inputs. Give each pass a copy: net(x.clone())."
            )
    for argument in captured:
        if id(argument) in watcher.arguments and id(argument) in contents:
            before, after = contents[id(argument)], _tensors_in(argument)
            if list(map(id, before)) != list(map(id, after)):
                raise ValueError(
                    f"closure gave the model a {type(argument).__name__} that the model changes, "
                    "so the past and the live pass would mix. Make a new one inside the closure, "
                    "or turn the cache off."
                )
    return result


class _Watcher(TorchFunctionMode):
    def __init__(
        self,
        modules: Sequence[nn.Module],
        replaced: Mapping[int, str],
        read_only: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self.model_was_used = False
        self.arguments: set[int] = set()
        self._weights = {id(p) for module in modules for p in module.parameters(recurse=False)}
        self._replaced, self._depth = replaced, 0
        self._read_only = {_address(tensor): name for name, tensor in read_only.items()}
        self._read_only.pop(0, None)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model_was_used, self._depth = True, self._depth + 1
        self.arguments.update(map(id, (*args, *kwargs.values())))

    def leave(self, *_: object) -> None:
        self._depth -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _tensors_in([args, kwargs])
        # A method of the model may use its weights without calling any module.
        self.model_was_used |= any(id(x) in self._weights for x in operands)
        writes = args and isinstance(args[0], Tensor) and _IN_PLACE.fullmatch(func.__name__)
        if writes and (name := self._read_only.get(_address(args[0]))):
            raise WeightIsWritten(name)
        result = func(*args, **(kwargs or {}))
        for operand in operands if self._depth and isinstance(result, Tensor) else ():
            if name := self._replaced.get(id(operand)):
                raise ValueError(
                    f"The model reaches its parameter {name!r} through a reference of its own, so "
                    "the past pass would use the present value. Read it from its module in "
                    "forward(), or use memory=."
                )
        return result


def _address(tensor: Tensor) -> int:
    """Of its memory, which views share. 0 if it has none of its own."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return tensor.untyped_storage().data_ptr() if plain and not wrapped else 0


def _possible_inputs(captured: list[object]) -> list[Tensor]:
    """Not counters, nor the statistics of another module that the closure runs."""
    modules = (x for x in captured if isinstance(x, nn.Module))
    statistics = {_address(buffer) for module in modules for buffer in module.buffers()} - {0}
    return [
        x
        for x in captured
        if isinstance(x, Tensor)
        and not x.is_inference()
        and x.ndim
        and _address(x) not in statistics
    ]


def _captured_by(closure: Callable[..., Any]) -> list[object]:
    if isinstance(closure, partial):
        return [*closure.args, *closure.keywords.values(), *_captured_by(closure.func)]
    if not inspect.isfunction(closure):
        return [getattr(closure, "__self__", closure)]
    values = [closure.__globals__.get(name) for name in closure.__code__.co_names]
    for cell in closure.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return [*values, *(closure.__defaults__ or ()), *(closure.__kwdefaults__ or {}).values()]


def _reachable(roots: list[object]) -> Iterator[object]:
    """The tensors, modules and containers within a few steps of ``roots``."""
    visited = set()
    for _ in range(_DEPTH):
        found: list[object] = []
        for value in roots:
            if id(value) in visited:
                continue
            visited.add(id(value))
            if isinstance(value, Tensor | nn.Module):
                yield value
            elif isinstance(value, list | tuple):
                found += value[-_BREADTH:]
                yield value
            elif isinstance(value, dict) or (
                hasattr(value, "__dict__") and not isinstance(value, OPAQUE)
            ):
                members: Mapping[Any, Any] = value if isinstance(value, dict) else vars(value)
                found += islice(members.values(), _BREADTH)
                yield value
        roots = found


def _tensors_in(container: object) -> list[Tensor]:
    return [x for x in _reachable([container]) if isinstance(x, Tensor)]
