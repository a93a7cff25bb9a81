"""Find the modules that hold a model from outside: DDP's, DataParallel's and Fabric's."""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from retroopt._distributed import in_process_group
from retroopt._replay.layout import PARALLEL, unwrap
from retroopt._torch_internals import CHILDREN

_DDPS: list[weakref.ref[nn.Module]] = []  # In the order in which they were built.


class LiveModel:
    """Gives the module that a live pass must go through, to sync gradients and set the precision.

    DDP may be built at any time, and is built anew to sync weights that were unfrozen.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = self._outermost = model
        self._ddps_seen = -1

    def __call__(self) -> nn.Module:
        if self._ddps_seen != len(_DDPS):
            self._outermost, self._ddps_seen = _outermost(self._model), len(_DDPS)
        return self._outermost


def _note_ddp(parent: nn.Module, *_: object) -> None:
    if isinstance(parent, DistributedDataParallel):
        _DDPS.append(weakref.ref(parent))


# At import, because nothing on a DDP module tells later whether it is the newest.
register_module_module_registration_hook(_note_ddp)


def _outermost(model: nn.Module) -> nn.Module:
    built = reversed(_DDPS) if in_process_group() else ()
    alive = (ddp for reference in built if (ddp := reference()) is not None)
    newest = next((ddp for ddp in alive if unwrap(model) in ddp.modules()), model)
    start = model if newest in model.modules() else newest
    owner = [start, *_owners(start, DistributedDataParallel)][-1]
    if unwrap(owner) is not unwrap(model):
        raise ValueError(
            f"model is only a part of a {type(owner).__name__}, which step() would go around. Give "
            "the wrapper the whole model, or add opt.loss(...) in a loop of your own."
        )
    return owner


def input_device(model: nn.Module) -> torch.device | None:
    """Where DDP or DataParallel would move this model's inputs."""
    around = [*model.modules(), *_owners(model, DistributedDataParallel)]
    parallel: Iterator[Any] = (x for x in around if isinstance(x, PARALLEL))
    moves = any(x.device_ids and unwrap(x) is unwrap(model) for x in parallel)
    return next(model.parameters()).device if moves else None


def with_precision(model: nn.Module) -> nn.Module:
    """Fabric's module around ``model``, if there is one."""
    return next((x for x in _owners(model) if unwrap(x) is unwrap(model)), model)


def _owners(model: nn.Module, *parallel: type) -> list[nn.Module]:
    """From the inside out. A module does not know who holds it, but the garbage collector does."""
    kinds = [*parallel] if in_process_group() else []
    for package in ("lightning.fabric", "lightning_fabric"):
        if wrappers := sys.modules.get(f"{package}.wrappers"):
            kinds.append(vars(wrappers)["_FabricModule"])
    wanted = tuple(kinds)
    if not wanted:
        return []
    # The collector does not list what gc.freeze() has set aside, as large runs often ask it to.
    if frozen := DistributedDataParallel in wanted and gc.get_freeze_count():
        gc.unfreeze()
    found = [x for x in gc.get_objects() if issubclass(type(x), wanted)]
    if frozen:
        gc.freeze()
    found = [x for x in found if CHILDREN in vars(x) and x is not model and model in x.modules()]
    return sorted(found, key=lambda owner: len(list(owner.modules())))
