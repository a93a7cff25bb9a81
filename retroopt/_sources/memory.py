"""The past as a table of each sample's earlier outputs."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from retroopt import _checks
from retroopt._distributed import from_all_ranks
from retroopt._settings import Setting
from retroopt._sources import samples
from retroopt._sources.source import Request
from retroopt._sources.tables import Table, Tables


class Memory(Tables):
    """For each head, a moving average of each sample's raw outputs. With ``decay=0``, its last.

    An average that starts from zero has gathered a mass of ``1 - decay**visits``, and is kept
    divided by it. An average of -inf marks a class that has always been masked.
    """

    memory = Setting(lambda name, value: _checks.count(name, value, minimum=1))
    decay = Setting(_checks.fraction)

    def __init__(
        self,
        *,
        device: torch.device | str | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        **settings: Any,
    ) -> None:
        super().__init__(process_group, **settings)
        self._device = None if device is None else torch.empty(0, device=device).device
        self._output_device = torch.device("cpu")

    def check(self, request: Request, *, first: bool) -> Request:
        output, softmax = request.output, request.task.activation == "softmax"
        if output.ndim not in ((2,) if softmax else (1, 2)):
            raise ValueError(
                f"A memory of samples takes outputs of shape (N, C), or (N,) without softmax, got "
                f"{tuple(output.shape)}. For sequences and maps, use memory='classes', or the "
                "snapshot: leave memory= out and pass a closure."
            )
        index = samples.checked_index(request.index, len(output), self.memory, may_sync=first)
        samples.refuse_mixed_targets(request, may_sync=first)
        request, self._output_device = request._replace(index=index), output.device
        if request.trains:
            self._heads.check(request, samples.FOR_MIXUP)
        self._follow(request, (self.memory, *output.shape[1:]), self._device or output.device)
        return request

    def recall(self, request: Request) -> tuple[Tensor, Tensor]:
        now = request.output.detach()
        if request.head not in self._tables:
            return now, now.new_zeros(())
        outputs, mass = self._tables[request.head]
        index = _beside(outputs, request.index)
        past, seen = (x.index_select(0, index).to(now.device) for x in (outputs, mass))
        # A class that is masked now, or always was, has nothing to compare.
        return past.where((past + now).abs_() < torch.inf, now), seen.sign()

    def note(self, request: Request, term: Tensor) -> None:
        # Copies, because the caller may reuse either tensor before the step.
        output = request.output.detach().to(_checks.working_dtype(request.output), copy=True)
        self._pending.add((request.head, (request.index.clone(), output)), term)

    def _rows(self, table: Table) -> int:
        return self.memory

    def _write(self, table: Table, writes: list[Any], shared: bool) -> None:
        outputs = table.averages
        own = [(_beside(outputs, index), output.to(outputs)) for index, output in writes]
        own = own or [(table.mass[:0].long(), outputs[:0])]
        index, output = own[0] if len(own) == 1 else map(torch.cat, zip(*own, strict=True))
        if shared:
            mine = [index.to(self._output_device), output.to(self._output_device)]
            parts = from_all_ranks(mine, self._process_group)
            index, output = (torch.cat(part).to(outputs.device) for part in parts)
        _blend(table, index, output, self.decay)


def _beside(table: Tensor, index: Tensor) -> Tensor:
    return index.to(table.device, non_blocking=index.is_cpu and table.is_cuda)


def _blend(table: Table, index: Tensor, new: Tensor, decay: float) -> None:
    """Move the averages at ``index`` toward ``new``."""
    outputs = table.averages.view(len(table.mass), -1)
    old, mass = outputs.index_select(0, index), table.mass.index_select(0, index)
    new, gain = new.reshape(old.shape), torch.full_like(mass, 1 - decay)
    distinct = new.is_cpu and len(set(index.tolist())) == len(index)
    if irregular := not (distinct and math.isfinite((old + new).sum())):
        new, written = _merge_duplicates(index, new)
        gain, old = gain * written, old.where(mass[:, None] > 0, -torch.inf)
    mass = mass.add(gain).addcmul_(mass, gain, value=-1)
    blended = old.lerp(new, gain.div_(mass).unsqueeze(1))
    if irregular:  # Where one side is -inf, the other is all that is known.
        blended = blended.where(blended.isfinite(), old.maximum(new))
    table.mass[index], outputs[index] = mass, blended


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
