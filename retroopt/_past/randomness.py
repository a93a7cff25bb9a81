"""Give the past pass random numbers of its own, and leave the live streams where they were."""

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


_cpu = torch.default_generator
TORCH_CPU = Stream(_cpu.get_state, _cpu.set_state, _cpu.manual_seed)
PYTHON = Stream(random.getstate, random.setstate, random.seed)
NUMPY = Stream(np.random.get_state, np.random.set_state, np.random.seed)


def device_streams(devices: set[torch.device]) -> list[Stream]:
    return [_accelerator(device) for device in devices if device.type not in ("cpu", "meta")]


def fork(streams: list[Stream], salt: tuple[int, ...]) -> list[Any]:
    """Reseed the streams, and return the states to ``rewind`` them to.

    Without the reseeding, the past pass would draw the very dropout masks that the next live pass
    draws. The seed follows from torch's CPU stream, which must be among the streams, and from
    ``salt``, because that stream may stand still while a model trains on a GPU.
    """
    states = [stream.get_state() for stream in streams]
    seed = hash((torch.randint(1 << 31, (), device="cpu").item(), *salt)) % (1 << 32)
    for stream in streams:
        stream.seed(seed)
    return states


def rewind(streams: list[Stream], states: list[Any]) -> None:
    for stream, state in zip(streams, states, strict=True):
        stream.set_state(state)


def _accelerator(device: torch.device) -> Stream:
    module = torch.get_device_module(device)

    def set_state(state: torch.Tensor) -> None:
        module.set_rng_state(state, device)

    return Stream(
        lambda: module.get_rng_state(device),
        set_state,
        lambda seed: set_state(torch.Generator(device).manual_seed(seed).get_state()),
    )
