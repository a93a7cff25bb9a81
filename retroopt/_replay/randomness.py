"""Give the past pass random numbers of its own, and leave the live streams where they were."""

import pickle
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch


class Stream(NamedTuple):
    """A random number generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]

    def position(self) -> bytes:
        """Changes whenever a number is drawn."""
        state = self.get_state()
        return state.numpy().tobytes() if torch.is_tensor(state) else pickle.dumps(state)


_cpu = torch.default_generator
TORCH_CPU = Stream(_cpu.get_state, _cpu.set_state, _cpu.manual_seed)
PYTHON = Stream(random.getstate, random.setstate, random.seed)
NUMPY = Stream(np.random.get_state, np.random.set_state, np.random.seed)
GLOBAL = (PYTHON, NUMPY)


def of_generator(value: Any) -> Stream | None:
    if type(value) is torch.Generator:
        return Stream(value.get_state, value.set_state, value.manual_seed)
    if type(value) is random.Random:
        return Stream(value.getstate, value.setstate, value.seed)
    if type(value) is np.random.RandomState:
        return Stream(value.get_state, value.set_state, value.seed)
    if type(value) is np.random.Generator:
        bits = value.bit_generator
        put = partial(setattr, bits, "state")
        return Stream(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    return None


def of_device(device: torch.device) -> Stream:
    if device.type in ("cpu", "meta"):
        return TORCH_CPU
    module = torch.get_device_module(device)
    get = partial(module.get_rng_state, device)

    def put(state: torch.Tensor) -> None:
        # Even setting the same state would restart cuDNN's dropout, and give other masks.
        if not torch.equal(state, get()):
            module.set_rng_state(state, device)

    return Stream(get, put, lambda seed: put(torch.Generator(device).manual_seed(seed).get_state()))


@contextmanager
def forked(streams: Collection[Stream], salt: tuple[int, ...] | None) -> Iterator[None]:
    """Without a new seed, the past pass would draw the very masks that the next live pass draws.

    The seed follows from torch's CPU stream, and from ``salt``, because that stream may stand still
    while a model trains on a GPU.
    """
    saved = [(stream, stream.get_state()) for stream in streams]
    try:
        if salt is not None:
            seed = hash((torch.randint(1 << 31, (), device="cpu").item(), *salt)) % (1 << 32)
            for stream in streams:
                stream.seed(seed)
        yield
    finally:
        for stream, state in saved:
            stream.set_state(state)
