"""Seed every random generator that a run may draw from, and put each back afterwards."""

import gc
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from retroopt._compare.own_code import is_own

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_LEAVES = (str, bytes, int, float, torch.Tensor, np.ndarray, FrameType, random.SystemRandom)


@contextmanager
def global_generators_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = torch.accelerator.current_accelerator()
    devices = range(torch.accelerator.device_count())
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if devices else "cuda"):  # type: ignore[union-attr]
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def seeded(seed: int, train: object, *inputs: object) -> Iterator[None]:
    """The global generators, and those that ``train`` and its inputs hold, as a loader may."""
    with ExitStack() as stack:
        stack.enter_context(global_generators_restored())
        for generator in _held_generators(train, inputs):
            _reseed(generator, seed, stack)
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield


def _reseed(generator: Any, seed: int, stack: ExitStack) -> None:
    """From the seed and from a draw of its own, so that two generators stay apart."""
    if isinstance(generator, torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
        draw = torch.randint(1 << 31, (), generator=generator, device=generator.device)
        generator.manual_seed(int(draw) ^ seed)
    elif isinstance(generator, random.Random):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(generator.getrandbits(31) ^ seed)
    elif isinstance(generator, np.random.RandomState):
        stack.callback(generator.set_state, generator.get_state())
        generator.seed(int(generator.randint(1 << 31)) ^ seed)
    else:
        bits = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(int(generator.integers(1 << 31)) ^ seed).state


def _held_generators(train: object, inputs: Iterable[object]) -> list[Any]:
    """A generator that this misses shows in the check of the first batches."""
    waiting: list[Any] = [train, *inputs]
    found, seen = [], {}
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if issubclass(kind, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value  # Held, so that no other object gets its id.
        if issubclass(kind, _GENERATORS):
            found.append(value)
        elif kind is FunctionType:
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if is_own(value.__module__, train):
                waiting += map(value.__globals__.get, _names(value.__code__))
        elif issubclass(kind, ModuleType | type):
            if is_own(vars(value).get("__module__", vars(value).get("__name__")), train):
                waiting += [v for name, v in vars(value).items() if name != "__builtins__"]
        else:
            waiting += gc.get_referents(value)
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
