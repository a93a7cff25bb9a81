"""Where a model keeps its tensors, worked out once and checked cheaply."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from retroopt import _torch_internals as internals
from retroopt._replay import randomness, sharding
from retroopt._signatures import signature
from retroopt._torch_internals import BUFFERS, CHILDREN, PARAMETERS

_traits = attrgetter("dtype", "device", "shape", "requires_grad")
_PLAIN = (Tensor, nn.Parameter)
PARALLEL = (nn.DataParallel, DistributedDataParallel)
_MODES = ("training", "is_training", "train", "is_train", "train_mode", "flag")
_FABRIC_CHILD = "_forward_module"


class Layout:
    """A model's modules and tensors, under names free of the prefixes that trainers add."""

    def __init__(self, model: nn.Module) -> None:
        named = list(_walk(model, "", set()))
        self.modules = [module for _, module in named]
        self.net = model if _FABRIC_CHILD in vars(model)[CHILDREN] else unwrap(model)
        """What a closure gets. Fabric's module stays, because it sets the precision."""
        self._holder = _Holder(self.modules, self.net)
        self.with_own_train = [m for m in self.modules if _overrides_train(type(m))]
        self.traced = [m for m in self.with_own_train if isinstance(m, torch.fx.GraphModule)]
        """To change mode, these may swap their graph, which rewrites their own class."""
        self.adapters: list[Any] = [m for m in self.modules if _merges(type(m))]
        """PEFT's layers, which can be merged into the weights that they adapt."""
        self.sharded = sharding.sharded_modules(self.modules)
        sharding.reshard(self.sharded)

        self._slots: list[tuple[int, str, str, str]] = []
        """Each place that holds a tensor: its module's number, table and key, and its name."""
        self.parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self.names: set[str] = set()  # With those of tensors that do not exist yet.
        names: dict[int, str] = {}  # Tied tensors share one.
        for number, (prefix, module) in enumerate(named):
            own = vars(module)
            for attribute, tensor in (*own[PARAMETERS].items(), *own[BUFFERS].items()):
                self.names.add(prefix + attribute)
                if tensor is None or is_lazy(tensor) or attribute in own[internals.NON_PERSISTENT]:
                    continue
                name = names.setdefault(id(tensor), prefix + attribute)
                table = PARAMETERS if attribute in own[PARAMETERS] else BUFFERS
                self._slots.append((number, table, attribute, name))
                if table == PARAMETERS:
                    self.parameters[name] = tensor
                else:
                    self._buffers[name] = module, attribute
        self.frozen = {name: p for name, p in self.parameters.items() if not p.requires_grad}
        self.trainable_ids = {id(p) for p in self.parameters.values() if p.requires_grad}
        devices = {torch.device("cpu"), *map(sharding.working_device, self.parameters.values())}
        self.streams = set(map(randomness.of_device, devices))
        self._signature = self._sign()
        self.plain: dict[nn.Module, list[object]] = {}
        """The values in a module's ``__dict__``, when it last held nothing that needs a guard."""
        _refuse_subclasses({n: t for n, t in self.tensors().items() if n not in self.frozen})

    def buffers(self) -> dict[str, Tensor]:
        """The persistent buffers, looked up anew because a forward pass may replace them."""
        return {name: owner.__dict__[BUFFERS][key] for name, (owner, key) in self._buffers.items()}

    @property
    def buffer_owners(self) -> dict[str, nn.Module]:
        return {name: owner for name, (owner, _) in self._buffers.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self.parameters | self.buffers()

    def place(self, tensors: Mapping[str, Tensor]) -> None:
        """Put each of these wherever the tensor of its name is held."""
        for number, table, key, name in self._slots:
            if name in tensors:
                self.modules[number].__dict__[table][key] = tensors[name]

    def call(self, closure: Callable[[Any], Any], tensors: Mapping[str, Tensor]) -> Any:
        """Run ``closure`` on the model as a function of these tensors."""
        slots = {f"{n}.{key}": tensors[name] for n, _, key, name in self._slots if name in tensors}
        return torch.func.functional_call(self._holder, slots, closure, tie_weights=False)

    def merged(self) -> set[nn.Module]:
        """The adapters, as PEFT's or loralib's, that are merged into the frozen weights."""
        modules = (*self.adapters, *self.with_own_train)
        return {module for module in modules if getattr(module, "merged", False) is True}

    def is_current(self) -> bool:
        """False once the model was moved, cast, resized, unfrozen, renamed or given other parts."""
        sharding.reshard(self.sharded)
        return self._sign() == self._signature  # A copy has none, since its ids are others.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_signature": None,
            "streams": set(),
            "trainable_ids": set(),
            "plain": {},
        }

    def _sign(self) -> list[object]:
        marks: list[object] = []
        for module in self.modules:
            own = module.__dict__
            if own[CHILDREN]:
                marks += own[CHILDREN].items()
            for name, x in own[PARAMETERS].items():
                if x is not None:
                    marks += (name, id(x), (type(x) not in _PLAIN and is_lazy(x)) or _traits(x))
            for name, x in own[BUFFERS].items():
                if x is not None:
                    marks += (name, (type(x) not in _PLAIN and is_lazy(x)) or _traits(x))
        return marks


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module, from inside DDP, DataParallel, Fabric, compiling and checkpointing."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


class _Holder(nn.Module):
    """Every module as a direct child, so that ``functional_call`` finds each slot in one hop."""

    def __init__(self, modules: list[nn.Module], net: nn.Module) -> None:
        super().__init__()
        vars(self)[CHILDREN].update((str(i), module) for i, module in enumerate(modules))
        vars(self)["net"] = net

    def __call__(self, closure: Callable[..., Any]) -> Any:
        return closure(self.net)


def _overrides_train(kind: type[nn.Module]) -> bool:
    """Some models give that name to their training loop."""
    if kind.train is nn.Module.train:
        return False
    methods = (vars(base)["train"] for base in kind.__mro__ if "train" in vars(base))
    return "mode" in signature(kind.train).parameters or all(map(_passes_mode_on, methods))


def _passes_mode_on(train: Any) -> bool:
    if not inspect.isfunction(train):
        return False
    parameters = signature(train).parameters
    after_self = list(parameters.values())[1:2]
    if any(p.kind is p.VAR_POSITIONAL for p in after_self):
        return "train" in inspect.unwrap(train).__code__.co_names
    return "mode" in parameters or any(p.name in _MODES and p.default is True for p in after_self)


def _merges(kind: type[nn.Module]) -> bool:
    return all(hasattr(kind, name) for name in ("merge", "unmerge", "merged"))


def _wrapped(module: nn.Module) -> nn.Module | None:
    parallel = isinstance(module, PARALLEL)
    names = (internals.COMPILED_CHILD, internals.CHECKPOINTED_CHILD, _FABRIC_CHILD)
    children = vars(module)[CHILDREN]
    return next((children[n] for n in (("module",) if parallel else names) if n in children), None)


def _walk(module: nn.Module, prefix: str, visited: set[int]) -> Iterator[tuple[str, nn.Module]]:
    # Each module once: functional_call cannot put back a slot that it was given twice.
    if id(module) in visited:
        return
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"model.{prefix}".rstrip(".") + " is a TorchScript module, whose weights and mode "
            "cannot be swapped. Pass the original module (torch.compile works), or use memory=."
        )
    visited.add(id(module))
    yield prefix, module
    inner = _wrapped(module)
    for name, child in vars(module)[CHILDREN].items():
        if child is not None:
            yield from _walk(child, prefix if child is inner else f"{prefix}{name}.", visited)


def _refuse_subclasses(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        kind = type(tensor)
        own_storage = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if own_storage and kind.__name__ not in ("DTensor", "FakeTensor"):
            raise TypeError(
                f"model.{name} is a {kind.__name__}, which a snapshot cannot copy or average. "
                "Freeze it, or use memory=."
            )
