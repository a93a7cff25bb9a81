"""A training function and its jobs, with what they need to run alike in any process."""

import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch

from retroopt._compare import module_state, offspring
from retroopt._compare.execution import ONE_AT_A_TIME, execute
from retroopt._compare.import_hook import after_import
from retroopt._compare.own_code import own_modules
from retroopt._compare.run import Job, Outcome, Train, UsageError

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read it, and how to write it."""


def _backend_flag(path: str) -> _Setting:
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch.backends)
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


# Those of a process that bear on training.
_SETTINGS: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, _set_default_device),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    # The older TF32 switches come first, since they also write the newer ones.
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *map(_backend_flag, ("cudnn.allow_tf32", "mkldnn.enabled")),
    *map(_backend_flag, ("fp32_precision", "cuda.matmul.fp32_precision")),
    *(_backend_flag(f"mkldnn.{kind}.fp32_precision") for kind in ("matmul", "conv", "rnn")),
    *(_backend_flag(f"cudnn.{kind}.fp32_precision") for kind in ("conv", "rnn")),
    *(_backend_flag(f"cudnn.{name}") for name in ("enabled", "benchmark", "deterministic")),
]


def _value_of(read: Callable[[], Any]) -> Any:
    """None for an older TF32 switch that a newer one has overruled: torch refuses to read it."""
    try:
        return read()
    except RuntimeError:
        return None


@dataclass(frozen=True)
class Shipment:
    """Call it with a job's number. Only if joblib pickles it is anything packed."""

    train: Train
    jobs: Sequence[Job]

    def __call__(self, number: int) -> tuple[int, Outcome]:
        return number, execute(self.train, self.jobs[number])

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_run_packed, self.packed)

    @cached_property
    def packed(self) -> np.ndarray[Any, Any]:
        """An array, which joblib shares between the jobs instead of sending it with each."""
        parts = module_state.pack(own_modules(self.train), (self.train, self.jobs))
        settings = [_value_of(read) for read, _ in _SETTINGS]
        return np.frombuffer(pickle.dumps((settings, offspring.origin(), *parts)), np.uint8)


def _run_packed(packed: np.ndarray[Any, Any], number: int) -> tuple[int, Outcome]:
    settings, origin, pickles, cargo = pickle.loads(packed.data)
    with ONE_AT_A_TIME, offspring.started_as_from(origin) as script:
        while True:
            unpacker = module_state.Unpacker(pickles)
            try:
                (train, jobs), from_script = unpacker.load(cargo)
                unpacker.set_imported()
            except Exception as error:
                raise UsageError(
                    f"A worker cannot rebuild your modules as they are here ({error!r}). If their "
                    "files have changed, restart this program and any cluster. Or pass n_jobs=1."
                ) from error
            vars(script).update(from_script)
            for (read, write), value in zip(_SETTINGS, settings, strict=True):
                if value not in (None, _value_of(read)):
                    write(value)
            waiting = unpacker.waiting_modules()
            with after_import(waiting, unpacker.set_imported):
                outcome = execute(train, jobs[number])
            # Importing may have drawn random numbers, which it would not do in the main process.
            if waiting.isdisjoint(sys.modules):
                return number, outcome
