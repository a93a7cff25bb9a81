"""What the memories share: a table for each head, written at each real step."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt import _checks
from retroopt._distributed import in_process_group
from retroopt._sources.heads import Heads
from retroopt._sources.pending import PendingWrites
from retroopt._sources.source import Request, Source


class Table(NamedTuple):
    averages: Tensor
    mass: Tensor
    """How much each row has gathered. Zero marks a row that has no past yet."""


_NO_TABLE = Table(torch.empty(0), torch.empty(0))


class Tables(Source):
    def __init__(self, process_group: "dist.ProcessGroup | None", **settings: Any) -> None:
        super().__init__(**settings)
        self._heads, self._process_group = Heads(), process_group
        self._tables: dict[int, Table] = {}

    def bind(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._pending = PendingWrites(optimizer)

    def hold(self, step: int) -> None:
        self._pending.hold()

    def advance(self, step: int) -> None:
        writes = self._pending.take()
        self._heads.end_step()
        shared = in_process_group()
        for head, table in sorted(self._tables.items()):
            self._write(table, [write for number, write in writes if number == head], shared)

    def abandon(self) -> None:
        self._pending.abandon()
        self._heads.end_step()

    def state_dict(self) -> dict[str, Any]:
        # As one tuple, which torch.distributed.checkpoint loads without knowing its shapes. It
        # would load onto the device of the rank that saved it, so it is kept on the CPU.
        heads = range(max(self._tables, default=-1) + 1)
        tables = (self._tables.get(head, _NO_TABLE) for head in heads)
        return {"tables": tuple(x if x.is_meta else x.cpu() for table in tables for x in table)}

    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], None]:
        saved = [tensor.clone() for tensor in (() if state is None else state["tables"])]
        pairs = enumerate(zip(saved[::2], saved[1::2], strict=True))
        tables = {head: Table(*pair) for head, pair in pairs if any(map(len, pair))}
        for table in tables.values():
            if set(map(len, table)) != {rows := self._rows(table)}:
                raise ValueError(f"its memory does not have {rows} rows")

        def install() -> None:
            self._tables, self._heads = tables, Heads()
            self._pending.take()

        return install

    def _rows(self, table: Table) -> int:
        """How many a sound table has."""
        raise NotImplementedError

    def _write(self, table: Table, writes: list[Any], shared: bool) -> None:
        """``shared`` asks to include the writes of the other ranks."""
        raise NotImplementedError

    def _follow(self, request: Request, shape: tuple[int, ...], device: torch.device) -> None:
        """Make a head's table at its first training call. It moves and is cast with the model."""
        head, dtype = request.head, _checks.working_dtype(request.output)
        if (table := self._tables.get(head)) is None:
            if request.trains:
                _check_room(shape, dtype, device)
                averages = torch.zeros(shape, dtype=dtype, device=device)
                self._tables[head] = Table(averages, averages.new_zeros(shape[0]))
        elif table.averages.shape != shape:
            raise ValueError(
                f"output needs a table of shape {shape}, but the memory holds one of shape "
                f"{tuple(table.averages.shape)}. Pass head=1 for a second head, or use the "
                "snapshot."
            )
        elif table.averages.dtype is not dtype or table.averages.device != device:
            with torch.inference_mode(False):
                self._tables[head] = Table(*(tensor.to(device, dtype) for tensor in table))


def _check_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    # The host would promise the memory, and kill the process when it is touched.
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    needed = (math.prod(shape) + shape[0]) * dtype.itemsize
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise MemoryError(
            f"The memory needs a table of shape {shape}, which is {needed / 1e9:,.1f} GB, "
            f"and this machine has {installed / 1e9:,.1f} GB. Use the snapshot instead."
        )
