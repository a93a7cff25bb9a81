"""Short records of a run's weights and batches, by which runs are paired."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

# Training functions whose model runs only inside compiled code. A hook sees nothing there, and each
# new one would have that code compiled again.
_COMPILED: dict[str, bool] = {}


def weights_digest(model: nn.Module) -> str:
    """Of a few values from each parameter: enough to tell two initialisations apart."""
    samples = [p.detach().flatten()[:8].tolist() for p in model.parameters() if not is_lazy(p)]
    return hashlib.sha256(repr(samples).encode()).hexdigest()[:12]


@contextmanager
def batches_recorded(
    optimizer: Optimizer, model: nn.Module, digests: dict[str, str], train_name: str
) -> Iterator[None]:
    """Note the first input that the model trains on at steps 1, 2, 4, 8 and so on.

    The hooks are global, since one on the model would be copied, saved and scripted with it. The
    one for modules removes itself when it has its input, so most steps run without it.
    """
    modules, step, listening = set(map(id, model.modules())), 1, ExitStack()

    def listen() -> None:
        listening.close()
        if step.bit_count() == 1 and train_name not in _COMPILED:
            listening.enter_context(register_module_forward_pre_hook(note))

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            _COMPILED[train_name] = True
            return
        trains = torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if trains and not modules.isdisjoint(map(id, module.modules())):
            with suppress(RuntimeError):  # Under torch.func, a tensor has no values to read.
                if tensors := list(_data(inputs)):
                    digests[str(step)] = _digest(tensors)
                    listening.close()

    def count(stepped: Optimizer, *_: object) -> None:
        nonlocal step
        if stepped is optimizer:
            step += 1
            listen()

    with listening, register_optimizer_step_post_hook(count):
        listen()
        yield


def _data(value: object) -> Iterator[Tensor]:
    """The dense tensors in an input, without those that were computed from weights."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _data(part)
    elif type(value) is Tensor and value.grad_fn is None:
        is_dense = value.layout is torch.strided and not (value.is_meta or value.is_nested)
        yield from [value] if is_dense else []


def _digest(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]
