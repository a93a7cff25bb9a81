"""A copy of a model's tensors that follows the model through casts, resizing and renaming."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from retroopt import _checks
from retroopt import _torch_internals as internals
from retroopt._replay import sharding
from retroopt._replay.layout import Layout, unwrap
from retroopt._replay.replay import SMALL

FEW_FROZEN = 1 << 22
"""Frozen parameters can move too, as an averaged codebook does. Up to this many values are copied
in case. More are watched by checksum, and copied once they are seen to move. The same goes for
the buffers in which a quantised model keeps its weights."""


class SavedWeights:
    def __init__(self, model: nn.Module, *, averaged: bool) -> None:
        self.model, self.averaged = model, averaged
        self.tensors: dict[str, Tensor] = {}
        self.layout = Layout(model)
        self.just_loaded = False
        """What a checkpoint lacks is copied at the next use, since the model may be loaded last."""
        self._checksums: dict[str, float] = {}
        self._infinite: list[str] | None = None
        """The parameters that hold an infinity, as a mask does. None until it is looked up."""

    def follow(self) -> Layout:
        """Bring the tensors into line with a model that may have changed."""
        if (
            self.just_loaded
            or self.layout.modules[0] is not self.model
            or not self.layout.is_current()
        ):
            old, new = self.layout, Layout(self.model)
            if self.tensors and not old.merged().issubset(new.modules):
                raise RuntimeError(
                    "The model's adapters were merged and removed, and their past cannot follow. "
                    "Read the past before you merge, or from a checkpoint with "
                    "load_past_weights(). To train on, wrap a new optimizer or build a new trainer."
                )
            self.layout, self._checksums = new, {}
            past = self.tensors if self.just_loaded else self._not_replaced(old)
            self.just_loaded = False
            self.fit(past | self._renamed(old) | self._reparametrised(old))
        return self.layout

    def fit(self, past: Mapping[str, Tensor]) -> None:
        """Start from these tensors. What they lack has no past but the present."""
        layout, self._infinite = self.layout, None
        few = {} if layout.merged() else self._few_frozen()
        frozen = layout.frozen | self._packed_buffers()
        with torch.inference_mode(False), torch.no_grad():
            self.tensors = {
                name: _fitted(past.get(name), live.detach(), self._dtype(name, live))
                for name, live in layout.tensors().items()
                if name not in frozen or name in past or name in few
            }

    @torch.no_grad()
    def refresh(self, decay: float, held: dict[str, Tensor]) -> None:
        """Move toward the live tensors, or toward ``held`` where it has their earlier values."""
        live = self.layout.parameters | held
        self._move(live, decay)
        self._move(self.layout.buffers(), 0.0)
        if decay:
            self._restore_infinities(live)
        else:
            self._infinite = None

    def notice_infinities(self) -> None:
        """Those set during training. It waits for the device, so it is not done at every step."""
        if self.averaged:
            self._infinite = None
            self._restore_infinities(self.layout.parameters)

    def notice_moves(self) -> None:
        frozen = self._plain_frozen() | self._packed_buffers()
        watched = {n: x for n, x in frozen.items() if n not in self.tensors}
        sums = _sums(watched)
        if moved := [n for n, now in sums.items() if now != self._checksums.get(n, now)]:
            self.fit(self.tensors | {name: watched[name].detach().clone() for name in moved})
        self._checksums = sums

    def split(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """To save: the tensors that any wrapper of this model has, and the frozen that moved."""
        frozen, few = self._plain_frozen() | self._packed_buffers(), self._few_frozen()
        usual = {name: past for name, past in self.tensors.items() if name not in frozen}
        kept = ((name, past) for name, past in self.tensors.items() if name in frozen)
        return usual, {n: t for n, t in kept if n not in few or t.is_meta or (t != few[n]).any()}

    def read(self, state: Mapping[str, Any] | None) -> dict[str, Tensor]:
        """The tensors of a saved snapshot, if they fit the model. Before a first step, none."""
        if state is None or not state["taken"]:
            return {}
        tensors, live = {**state["tensors"], **state["frozen"]}, self.follow().tensors()
        if lost := (set(state["names"]) ^ set(state["tensors"])) - self._packed_buffers().keys():
            raise ValueError(f"its snapshot is incomplete at {sorted(lost)}")
        if unknown := sorted(set(tensors) - self.layout.names):
            raise ValueError(f"its snapshot holds {unknown}, which this model lacks")
        for name in tensors.keys() & live.keys():
            saved, own = tensors[name], live[name]
            if saved.shape != own.shape:
                raise ValueError(
                    f"its snapshot has {name!r} in shape {tuple(saved.shape)}, and this model in "
                    f"{tuple(own.shape)}"
                )
            if sharding.is_sharded(saved) != sharding.is_sharded(own):
                raise ValueError(
                    f"{name!r} is sharded in only one of its snapshot and this model; go through "
                    "torch.distributed.checkpoint to change the sharding"
                )
        return tensors

    def _move(self, live: dict[str, Tensor], decay: float) -> None:
        # torch's list operations are quick, and in some releases right, only for one dtype.
        groups: defaultdict[torch.dtype, list[str]] = defaultdict(list)
        for name, now in live.items():
            if name in self.tensors:
                groups[now.dtype].append(name)
        for dtype, names in groups.items():
            pasts, nows = (list(map(side.__getitem__, names)) for side in (self.tensors, live))
            if self.layout.sharded:
                pasts, nows = (list(map(sharding.local, side)) for side in (pasts, nows))
            blends = decay > 0 and (dtype.is_floating_point or dtype.is_complex)
            if pasts[0].dtype is not dtype:
                # One cast at a time, to save memory.
                for past, now in zip(pasts, nows, strict=True):
                    past.lerp_(now.to(past.dtype), 1 - decay) if blends else past.copy_(now)
            elif blends:
                internals.lerp_all(pasts, nows, 1 - decay)
            else:
                internals.copy_all(pasts, nows)

    @torch.no_grad()
    def _restore_infinities(self, live: Mapping[str, Tensor]) -> None:
        """Between two infinities, the blend is NaN."""
        if self._infinite is None:
            pasts = {n: x for n, x in self.tensors.items() if n in self.layout.parameters}
            real = {n: sharding.local(x) for n, x in pasts.items() if x.is_floating_point()}
            self._infinite = [name for name, total in _sums(real).items() if not isfinite(total)]
        for name in self._infinite:
            past, now = sharding.local(self.tensors[name]), sharding.local(live[name])
            past.copy_(past.where(past.isfinite(), now))

    def _plain_frozen(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.layout.frozen.items() if type(p) is nn.Parameter}

    def _few_frozen(self) -> dict[str, Tensor]:
        frozen = self._plain_frozen()
        return frozen if sum(p.numel() for p in frozen.values()) <= FEW_FROZEN else {}

    def _packed_buffers(self) -> dict[str, Tensor]:
        """A quantised model's weights. A mask or a queue has another type, or a trained weight."""
        owners = self.layout.buffer_owners
        packed = {
            name: buffer
            for name, buffer in self.layout.buffers().items()
            if buffer.dtype in (torch.int8, torch.int32) and buffer.numel() > SMALL
            if type(buffer) is Tensor and buffer.layout is torch.strided
            if not any(p.requires_grad for p in owners[name].parameters())
        }
        return packed if sum(buffer.numel() for buffer in packed.values()) > FEW_FROZEN else {}

    def _dtype(self, name: str, live: Tensor) -> torch.dtype:
        blends = self.averaged and name in self.layout.parameters and live.is_floating_point()
        return _checks.working_dtype(live) if blends else live.dtype

    def _not_replaced(self, old: Layout) -> dict[str, Tensor]:
        """A new layer under an old name has no past, unless it was filled from the old one."""
        new = self.layout
        replaced = {
            name
            for name in old.parameters.keys() & new.parameters.keys()
            if not _continues(old.parameters[name], new.parameters[name])
        }
        owners = old.buffer_owners
        replaced |= {
            n for n, owner in new.buffer_owners.items() if owners.get(n, owner) is not owner
        }
        return {name: past for name, past in self.tensors.items() if name not in replaced}

    def _renamed(self, old: Layout) -> dict[str, Tensor]:
        names = {id(live): name for name, live in old.parameters.items()}
        found = {}
        for name, live in self.layout.parameters.items():
            if (was := names.get(id(live))) in self.tensors:
                found[name] = self.tensors[was]
                if was == f"{name}_orig" and f"{name}_mask" in self.tensors:  # prune.remove()
                    found[name] = found[name] * self.tensors[f"{name}_mask"]
        return found

    def _reparametrised(self, old: Layout) -> dict[str, Tensor]:
        """The past of each weight that has just been parametrised, in its new coordinates."""
        found: dict[str, Tensor] = {}
        for path, module in unwrap(self.model).named_modules():
            if isinstance(module, ParametrizationList) and module not in old.modules:
                name = path.replace("parametrizations.", "")
                with suppress(KeyError, RuntimeError):  # It has no past, or no inverse.
                    twin = deepcopy(module)
                    twin.right_inverse(self.tensors[name].to(old.tensors()[name], copy=True))
                    found |= twin.state_dict(prefix=f"{path}.")
        return found


def _sums(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Read with one wait for the device."""
    each = {name: x.sum(dtype=torch.float32) for name, x in tensors.items() if not x.is_meta}
    totals = list(each.values())
    read = torch.stack([x.to(totals[0].device) for x in totals]).tolist() if totals else []
    return dict(zip(each, read, strict=True))


def _fitted(past: Tensor | None, live: Tensor, dtype: torch.dtype) -> Tensor:
    """``past`` on the live tensor's device and in its shape."""
    if past is not None and past.shape == live.shape:
        return past.to(live.device, dtype)
    fitted = live.to(dtype, copy=True)
    if past is not None and past.ndim == live.ndim:
        common = _overlap(past, live)
        fitted[common] = past[common]
    return fitted


def _continues(old: Tensor, new: Tensor) -> bool:
    """Whether ``new`` is ``old``, or a cast or resized copy of it."""
    if new is old:
        return True
    if new.ndim != old.ndim or old.is_meta or new.is_meta:
        return False
    old, new = sharding.local(old), sharding.local(new)
    common = _overlap(old, new)
    return torch.equal(old[common].to(new), new[common])


def _overlap(first: Tensor, second: Tensor) -> tuple[slice, ...]:
    return tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
