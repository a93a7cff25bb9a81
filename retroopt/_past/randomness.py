"""Give the past pass random numbers of its own, and leave the live streams where they were."""

import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Stream(NamedTuple):
    """A global random number generator."""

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


def device_streams(devices: set[torch.device]) -> list[Stream]:
    return [_accelerator(device) for device in devices if device.type not in ("cpu", "meta")]


def save(streams: list[Stream]) -> list[tuple[Stream, Any]]:
    return [(stream, stream.get_state()) for stream in streams]


def rewind(saved: list[tuple[Stream, Any]]) -> None:
    for stream, state in saved:
        stream.set_state(state)


def reseed(streams: list[Stream], salt: tuple[int, ...]) -> None:
    """Without this, the past pass would draw the very dropout masks that the next live pass draws.

    The seed follows from torch's CPU stream, and from ``salt``, because that stream may stand still
    while a model trains on a GPU.
    """
    seed = hash((torch.randint(1 << 31, (), device="cpu").item(), *salt)) % (1 << 32)
    for stream in streams:
        stream.seed(seed)


def _accelerator(device: torch.device) -> Stream:
    module = torch.get_device_module(device)

    def set_state(state: torch.Tensor) -> None:
        module.set_rng_state(state, device)

    return Stream(
        lambda: module.get_rng_state(device),
        set_state,
        lambda seed: set_state(torch.Generator(device).manual_seed(seed).get_state()),
    )
