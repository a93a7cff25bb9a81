"""Watch a closure's first past pass for mistakes that would otherwise train silently wrong."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DEPTH, _BREADTH = 5, 256  # A closure may capture a whole trainer or data set.
_OPAQUE = (nn.Module, torch.optim.Optimizer, types.ModuleType, types.FunctionType, type)


def audited(closure: Callable[[Any], Any], net: nn.Module, modules: Sequence[nn.Module]) -> Any:
    """``closure(net)``. Raises if it does not use the model, or changes what it captured."""
    captured = list(_reachable(_captured_by(closure)))
    versions = [(x, x._version) for x in captured if isinstance(x, Tensor) and not x.is_inference()]
    contents = {id(x): _tensors_in(x) for x in captured if not isinstance(x, Tensor)}
    watcher = _Watcher(modules)
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(watcher.enter, with_kwargs=True))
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
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.weights = {id(p) for module in modules for p in module.parameters(recurse=False)}
        self.model_was_used = False
        self.arguments: set[int] = set()

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model_was_used = True
        self.arguments.update(map(id, (*args, *kwargs.values())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A method of the model may use its weights without calling any module.
        if not self.model_was_used:
            self.model_was_used = any(id(x) in self.weights for x in _reachable([args, kwargs]))
        return func(*args, **(kwargs or {}))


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
    """The tensors, and the containers that might hold some, within a few steps of ``roots``."""
    visited = set()
    for _ in range(_DEPTH):
        found: list[object] = []
        for value in roots:
            if id(value) in visited or isinstance(value, _OPAQUE):
                continue
            visited.add(id(value))
            if isinstance(value, Tensor):
                yield value
            elif isinstance(value, list | tuple):
                found += value[-_BREADTH:]
                yield value
            elif isinstance(value, dict) or hasattr(value, "__dict__"):
                members: Mapping[Any, Any] = value if isinstance(value, dict) else vars(value)
                found += islice(members.values(), _BREADTH)
                yield value
        roots = found


def _tensors_in(container: object) -> list[Tensor]:
    return [x for x in _reachable([container]) if isinstance(x, Tensor)]
