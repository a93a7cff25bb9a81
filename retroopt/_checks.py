"""Argument checks. Each message names the argument, what came and what would do."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from retroopt._signatures import signature


def non_negative(name: str, value: Any) -> float:
    number = _real(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number of 0 or more, got {value!r}.")
    return number


def positive(name: str, value: Any) -> float:
    number = _real(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")
    return number


def positive_or_none(name: str, value: Any) -> float | None:
    return None if value is None else positive(name, value)


def fraction(name: str, value: Any) -> float:
    number = _real(name, value)
    if not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}.")
    return number


def fraction_or_none(name: str, value: Any) -> float | None:
    return None if value is None else fraction(name, value)


def count(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer of {minimum} or more, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be an integer of {minimum} or more, got {value!r}.")
    return int(value)


def count_or_none(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value, minimum=1)


def one_of[T](name: str, value: T, choices: Collection[object]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def float_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {type(value).__name__}. "
            "If the model returns several things, pick one, as in net(x).logits or net(x)[0]."
        )
    if not value.is_floating_point():
        raise TypeError(
            f"{name} must be a floating-point tensor, got {value.dtype}. "
            "Pass the model's raw output, not predicted classes."
        )
    return value


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Half precision is too coarse for differences of probabilities, and for moving averages."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def holds_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def class_labels(labels: object, samples: int) -> Tensor:
    if not isinstance(labels, Tensor) or not holds_integers(labels):
        kind = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
        raise TypeError(
            f"labels must be a tensor of integers, got {kind}. Use torch.as_tensor(labels).long(), "
            "or argmax(1) for one-hot labels."
        )
    if labels.shape != (samples,):
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but there are {samples} samples. Pass one "
            "label for each."
        )
    return labels.long()


def value_range(tensor: Tensor, *, may_sync: bool) -> tuple[float, float] | None:
    """The least and greatest value, or None if reading them would stall a device or a compiler."""
    if torch.compiler.is_compiling() or tensor.is_meta or not (may_sync or tensor.is_cpu):
        return None
    tensor = torch.func.debug_unwrap(tensor)  # Under vmap, look at the whole batch.
    if tensor.numel() == 0:
        return None
    if tensor.ndim == 1 and tensor.numel() <= 128 and not tensor.is_floating_point():
        # One call into torch instead of three.
        values = tensor.tolist()
        return min(values), max(values)
    least, greatest = tensor.detach().aminmax()
    return least.item(), greatest.item()


def forward_closure(closure: object) -> None:
    usage = "It takes the model and returns its output, as in `lambda net: net(x)`"
    if not callable(closure):
        raise TypeError(
            f"closure is needed to run the past model, got {type(closure).__name__}. {usage}. "
            "To do without, build the wrapper with memory=."
        )
    if not accepts(closure, None):
        raise TypeError(f"closure cannot be called with one argument. {usage}.")


def accepts(function: Callable[..., object], *arguments: object) -> bool:
    try:
        signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # Some callables written in C have no signature.
        pass
    return True


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number, got {value!r}.")
    return float(value)
