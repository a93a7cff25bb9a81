"""The past as a table of each sample's earlier outputs."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt import _checks
from retroopt._distributed import from_all_ranks
from retroopt._settings import Setting
from retroopt._sources import samples
from retroopt._sources.pending import PendingWrites
from retroopt._sources.source import Request, Source


class _Table(NamedTuple):
    """An average that starts from zero has gathered a total weight, its ``mass``, of
    ``1 - decay**visits``. ``outputs`` is already divided by it, and a mass of zero marks a sample
    not yet seen. An output of -inf marks a class that has always been masked.
    """

    outputs: Tensor
    mass: Tensor


class Memory(Source):
    """For each head, a moving average of each sample's raw outputs. With ``decay=0``, its last."""

    memory = Setting(lambda name, value: _checks.count(name, value, minimum=1))
    decay = Setting(_checks.fraction)

    def __init__(
        self,
        *,
        device: torch.device | str | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._device = None if device is None else torch.empty(0, device=device).device
        self._process_group, self._output_device = process_group, torch.device("cpu")
        self._tables: list[_Table] = []
        self._heads = samples.Heads()

    def bind(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._pending = PendingWrites(optimizer)

    def check(self, request: Request, *, first: bool) -> Request:
        output, softmax = request.output, request.task.activation == "softmax"
        if output.ndim not in ((2,) if softmax else (1, 2)):
            raise ValueError(
                f"memory= takes outputs of shape (N, C), or (N,) without softmax, got "
                f"{tuple(output.shape)}. For sequences and maps, use the snapshot: leave memory= "
                "out and pass a closure."
            )
        index = samples.checked_index(request.index, len(output), self.memory, may_sync=first)
        samples.refuse_mixed_targets(request, may_sync=first)
        head = self._heads.number(request, index)
        head = head if request.trains else head % max(len(self._tables), 1)
        self._follow(head, output, request.trains)
        return request._replace(index=(head, index))

    def recall(self, request: Request) -> tuple[Tensor, Tensor]:
        now, (head, index) = request.output.detach(), request.index
        if head >= len(self._tables):
            return now, now.new_zeros(len(now), dtype=torch.bool)
        outputs, mass = self._tables[head]
        index = _beside(outputs, index)
        past, seen = outputs.index_select(0, index).to(now.device), (mass[index] > 0).to(now.device)
        # A class that is masked now, or always was, has nothing to compare.
        return past.where((past + now).isfinite(), now), seen

    def note(self, request: Request, term: Tensor) -> None:
        # Copies, because the caller may reuse either tensor before the step.
        output, (head, index) = request.output, request.index
        write = head, index.clone(), output.detach().to(_checks.working_dtype(output), copy=True)
        self._pending.add(write, term, on_backward=self._heads.reset)

    def advance(self, step: int) -> None:
        writes = self._pending.take()
        self._heads.reset()
        for head, table in enumerate(self._tables):
            outputs = table.outputs
            own = [(_beside(outputs, i), o.to(outputs)) for h, i, o in writes if h == head]
            own = own or [(table.mass[:0].long(), outputs[:0])]
            index, output = own[0] if len(own) == 1 else map(torch.cat, zip(*own, strict=True))
            if dist.is_available() and dist.is_initialized():
                mine = [index.to(self._output_device), output.to(self._output_device)]
                parts = from_all_ranks(mine, self._process_group)
                index, output = (torch.cat(part).to(table.mass.device) for part in parts)
            _blend(table, index, output, self.decay)

    def abandon(self) -> None:
        self._pending.abandon()
        self._heads.reset()

    def state_dict(self) -> dict[str, Any]:
        # As one tuple, which torch.distributed.checkpoint loads without knowing its shapes.
        return {"tables": tuple(tensor for table in self._tables for tensor in table)}

    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], None]:
        saved = [tensor.clone() for tensor in (() if state is None else state["tables"])]
        tables = [_Table(*pair) for pair in zip(saved[::2], saved[1::2], strict=True)]
        if any(len(outputs) != self.memory or len(mass) != self.memory for outputs, mass in tables):
            raise ValueError(f"its memory does not have {self.memory} rows")

        def install() -> None:
            self._tables = tables
            self._heads.reset()
            self._pending.take()

        return install

    def _follow(self, head: int, output: Tensor, trains: bool) -> None:
        """Make a head's table at its first training call. It moves and is cast with the model."""
        self._output_device = output.device
        device, dtype = self._device or output.device, _checks.working_dtype(output)
        shape = (self.memory, *output.shape[1:])
        if head >= len(self._tables):
            if trains:
                _check_room(shape, dtype, device)
                outputs = torch.zeros(shape, dtype=dtype, device=device)
                self._tables.append(_Table(outputs, outputs.new_zeros(self.memory)))
            return
        outputs, mass = self._tables[head]
        if outputs.shape != shape:
            raise ValueError(
                f"output has rows of shape {shape[1:]}, but the memory holds rows of shape "
                f"{tuple(outputs.shape[1:])}. Call loss() for the heads in the same order at every "
                "step, with the same index, or use the snapshot."
            )
        if outputs.dtype is not dtype or outputs.device != device:
            with torch.inference_mode(False):
                self._tables[head] = _Table(outputs.to(device, dtype), mass.to(device, dtype))


def _beside(table: Tensor, index: Tensor) -> Tensor:
    return index.to(table.device, non_blocking=index.is_cpu and table.is_cuda)


def _blend(table: _Table, index: Tensor, new: Tensor, decay: float) -> None:
    """Move the averages at ``index`` toward ``new``."""
    outputs = table.outputs.view(len(table.mass), -1)
    new, old, mass = new.reshape(len(new), outputs.shape[1]), outputs[index], table.mass[index]
    gain: Any = 1 - decay
    distinct = new.is_cpu and len(index.unique()) == len(index)
    if irregular := not (distinct and math.isfinite((old + new).sum())):
        new, written = _merge_duplicates(index, new)
        gain, old = gain * written, old.where(mass[:, None] > 0, -torch.inf)
    table.mass[index] = mass = mass + gain * (1 - mass)
    blended = old.lerp(new, (gain / mass)[:, None])
    # Where one side is -inf, the other is all that is known.
    outputs[index] = blended.where(blended.isfinite(), old.maximum(new)) if irregular else blended


def _merge_duplicates(index: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as the mean of the sound rows with its index, and whether there was any.

    Every shape is known beforehand, so nothing here waits for a device.
    """
    sound = rows.amax(1, keepdim=True).isfinite()
    group = torch.searchsorted(index.sort().values, index)
    weighted = torch.cat([rows.where(sound, 0.0), sound], 1)
    totals = torch.zeros_like(weighted).index_add_(0, group, weighted).index_select(0, group)
    sums, counts = totals[:, :-1], totals[:, -1:]
    return (sums / counts).where(counts > 0, -torch.inf), counts[:, 0].clamp(max=1)


def _check_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    # The host would promise the memory, and kill the process when it is touched.
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    needed = (math.prod(shape) + shape[0]) * dtype.itemsize
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise MemoryError(
            f"memory={shape[0]} needs a table of shape {shape}, which is {needed / 1e9:,.1f} GB, "
            f"and this machine has {installed / 1e9:,.1f} GB. Use the snapshot instead."
        )
