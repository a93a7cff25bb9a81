"""The past as a table of each sample's earlier outputs."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from retroopt import _checks
from retroopt._distributed import from_all_ranks
from retroopt._past.pending import PendingWrites
from retroopt._past.source import Request, Source
from retroopt._terms.evaluate import working_dtype


class Memory(Source):
    """A moving average of each sample's raw outputs. With ``decay=0``, its last output.

    An average that starts from zero has gathered a total weight, its *mass*, of
    ``1 - decay**visits``. The table holds the average already divided by its mass, so reading needs
    no correction, and a mass of zero marks a sample not yet seen.
    """

    def __init__(
        self,
        size: int,
        optimizer: torch.optim.Optimizer,
        settings: Mapping[str, Any],
        device: torch.device | None,
        process_group: "dist.ProcessGroup | None",
    ) -> None:
        self._size, self._settings = size, settings
        self._device, self._process_group = device, process_group
        self._pending = PendingWrites(optimizer)
        self._tables: tuple[Tensor, Tensor] | None = None  # (outputs, mass)
        self._output_device = torch.device("cpu")

    def check(self, request: Request, *, first: bool) -> Request:
        output = request.output
        if output.ndim not in (1, 2):
            raise ValueError(
                f"memory= takes outputs of shape (N,) or (N, C), got {tuple(output.shape)}. For "
                "sequences and maps, use the snapshot: leave memory= out and pass a closure."
            )
        index = self._checked_index(request.index, len(output), may_sync=first)
        if first and not output.is_meta and output.isneginf().any():
            warnings.warn(
                "output holds -inf, and the memory keeps only finite rows, so these samples never "
                "get a past. Mask with a large finite number such as -1e4, or use the snapshot.",
                stacklevel=2,
            )
        self._follow(output)
        return Request(output, None, index)

    def recall(self, request: Request, step: int) -> tuple[Tensor, Tensor | None]:
        output, _, index = request
        if self._tables is None:
            return torch.zeros_like(output), output.new_zeros(len(output), dtype=torch.bool)
        outputs, mass = self._tables
        rows = _quick(_to_table(index, outputs))
        past, seen = _rows(_quick(outputs), rows), _quick(mass)[rows] > 0
        return _to_tensor(past, output), _to_tensor(seen, output)

    def note(self, request: Request, term: Tensor | None, step: int) -> None:
        if torch.is_grad_enabled():
            output, _, index = request
            # Copies, because the caller may reuse either tensor before the step.
            remembered = output.detach().to(working_dtype(output), copy=True)
            self._pending.add(index.clone(), remembered, term)

    def hold(self, step: int) -> None:
        """The outputs were noted before the weights changed."""

    def advance(self, step: int) -> None:
        writes = self._pending.take()
        if self._tables is None:
            return
        outputs, mass = self._tables
        index, output = writes or (torch.zeros(0, dtype=torch.int64), outputs[:0])
        if dist.is_available() and dist.is_initialized():
            device = self._output_device
            parts = from_all_ranks([index.to(device), output.to(device)], self._process_group)
            index, output = map(torch.cat, parts)
        index, output = _to_table(index, outputs), output.to(outputs)
        written: Any = 1.0
        if not (outputs.is_cpu and _is_distinct_and_finite(index, output)):
            output, written = map(_quick, _merge_duplicates(index, output))
        gain = (1 - self._settings["decay"]) * written
        _blend(_quick(outputs), _quick(mass), _quick(index), _quick(output), gain)

    def abandon(self, *, only_backpropagated: bool = False) -> None:
        self._pending.drop(only_backpropagated=only_backpropagated)

    def state_dict(self) -> dict[str, Any]:
        # As one tuple, which torch.distributed.checkpoint loads without knowing its shapes.
        return {"tables": self._tables or ()}

    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], None]:
        tables = None
        if state is not None and len(state["tables"]):
            outputs, mass = state["tables"]
            if len(outputs) != self._size or mass.shape != (self._size,):
                raise ValueError(f"its memory does not have {self._size} rows")
            tables = outputs.clone(), mass.clone()

        def install() -> None:
            self._tables = tables
            self.abandon()

        return install

    def _checked_index(self, index: Any, samples: int, *, may_sync: bool) -> Tensor:
        if index is None:
            raise TypeError(
                "index is needed with memory=. Pass each sample's position in the data set, as in "
                "opt.loss(out, y, index=i); retroopt.WithIndex(dataset) yields it."
            )
        tensor: Tensor = index if isinstance(index, Tensor) else torch.as_tensor(index)
        if tensor.shape != (samples,):
            raise ValueError(
                f"index has shape {tuple(tensor.shape)}, but output has {samples} rows. Pass one "
                "index for each row."
            )
        if tensor.dtype is not torch.int64:
            if samples and not _checks.holds_integers(tensor):
                raise TypeError(
                    f"index must hold integers, got {tensor.dtype}. For a mask, pass "
                    "mask.nonzero()[:, 0]."
                )
            tensor = tensor.long()
        found = _checks.value_range(tensor, may_sync=may_sync)
        if found is not None and (found[0] < 0 or found[1] >= self._size):
            raise ValueError(
                f"index holds {found[0] if found[0] < 0 else found[1]}, outside the range 0 to "
                f"{self._size - 1}. Build the wrapper with memory=len(dataset)."
            )
        if found is None and not tensor.is_meta:  # Fails on the device; indexing would wrap around.
            torch._assert_async((tensor >= 0).all(), "index must not be negative")
        return tensor

    def _follow(self, output: Tensor) -> None:
        """Make the tables at the first training call; later, move and cast them with the model."""
        self._output_device = output.device
        device, dtype = self._device or output.device, working_dtype(output)
        shape = (self._size, *output.shape[1:])
        if self._tables is None:
            if torch.is_grad_enabled():
                _check_room(shape, dtype, device)
                outputs = torch.zeros(shape, dtype=dtype, device=device)
                self._tables = outputs, outputs.new_zeros(self._size)
            return
        outputs, mass = self._tables
        if outputs.shape != shape:
            raise ValueError(
                f"output has rows of shape {shape[1:]}, but the memory holds rows of shape "
                f"{tuple(outputs.shape[1:])}. A memory serves one head; for several, use the "
                "snapshot and opt.past()."
            )
        if outputs.dtype is not dtype or outputs.device != device:
            with torch.inference_mode(False):
                self._tables = outputs.to(device, dtype), mass.to(device, dtype)


def _quick(values: Any) -> Any:
    """A CPU tensor as a NumPy view, which is several times cheaper to index and to do sums with."""
    return values.numpy() if isinstance(values, Tensor) and values.is_cpu else values


def _rows(table: Any, index: Any) -> Any:
    return table.index_select(0, index) if isinstance(table, Tensor) else table.take(index, 0)


def _to_tensor(values: Any, like: Tensor) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor if tensor.device == like.device else tensor.to(like.device)


def _to_table(index: Tensor, table: Tensor) -> Tensor:
    if index.device == table.device:
        return index
    return index.to(table.device, non_blocking=index.is_cpu)


def _blend(outputs: Any, mass: Any, index: Any, new: Any, gain: Any) -> None:
    """Move the averages at ``index`` toward ``new``. It takes tensors and arrays alike."""
    old_mass = mass[index]
    mass[index] = new_mass = old_mass + gain * (1 - old_mass)
    share = gain / (new_mass + (new_mass == 0))
    if new.ndim == 2:
        share = share[:, None]
    outputs[index] = (1 - share) * _rows(outputs, index) + share * new


def _is_distinct_and_finite(index: Tensor, output: Tensor) -> bool:
    ordered = np.sort(index.numpy())
    return bool((ordered[1:] != ordered[:-1]).all() and np.isfinite(output.numpy()).all())


def _merge_duplicates(index: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as the mean of the finite rows with its index, and 1 where there was any, else 0.

    Every shape is known beforehand, so nothing here waits for a device.
    """
    rows = output.reshape(len(output), math.prod(output.shape[1:]))
    finite = rows.isfinite().all(1, keepdim=True)
    group = torch.searchsorted(index.sort().values, index)
    weighted = torch.cat([rows.where(finite, 0.0), finite], 1)
    totals = torch.zeros_like(weighted).index_add_(0, group, weighted).index_select(0, group)
    sums, counts = totals[:, :-1], totals[:, -1:]
    return (sums / counts.clamp(min=1)).view_as(output), counts[:, 0].clamp(max=1)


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
