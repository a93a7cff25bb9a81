"""Batches on their way to the record, which lives on the host.

A call into torch costs about as much for one batch as for fifty, so batches wait and are summarised
together. A device then sends the summary without stopping, and a later call picks it up.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroopt._audit.intake import Batch
from retroopt._audit.visits import Visits, holds_probabilities, summarised

_MOST_BATCHES, _MOST_NUMBERS = 64, 1 << 18


class Parcel(NamedTuple):
    visits: Visits
    holds_probabilities: Tensor
    sizes: list[int]
    """Of the batches in it."""
    checked: bool
    arrival: Any
    """A device's event, or None if the numbers are already here."""


class Backlog:
    def __init__(self) -> None:
        self._waiting: list[Batch] = []
        self._sent: deque[Parcel] = deque()
        self._numbers = 0
        self._kind: tuple[Any, ...] = ()

    def add(self, batch: Batch, *, checked: bool) -> None:
        output, labels, index = batch
        kind = checked, output.shape[1:], output.dtype, output.device, labels.device, index.device
        if kind != self._kind:
            self._send()
        self._waiting.append(batch)
        self._numbers += output.numel()
        first, self._kind = not self._kind, kind  # Mistakes in the first batch show at once.
        if first or len(self._waiting) == _MOST_BATCHES or self._numbers >= _MOST_NUMBERS:
            self._send()

    def arrived(self) -> Iterator[Parcel]:
        while self._sent and (self._sent[0].arrival is None or self._sent[0].arrival.query()):
            yield self._sent.popleft()

    def wait(self) -> None:
        self._send()
        for parcel in self._sent:
            if parcel.arrival is not None:
                parcel.arrival.synchronize()

    def _send(self) -> None:
        if not self._waiting:
            return
        sizes = [batch.output.shape[0] for batch in self._waiting]
        joined = Batch(*map(torch.cat, zip(*self._waiting, strict=True)))
        numbers = [*summarised(joined), holds_probabilities(joined.output)]
        (*columns, probabilities), arrival = to_host(numbers, joined.output.device)
        self._sent.append(Parcel(Visits(*columns), probabilities, sizes, self._kind[0], arrival))
        self._waiting, self._numbers = [], 0


def to_host(tensors: list[Tensor], device: torch.device) -> tuple[list[Tensor], Any]:
    """The copies, and the event after which they may be read. Other devices have no safe one."""
    if device.type not in ("cuda", "xpu"):
        return [tensor.cpu() for tensor in tensors], None
    copies = [t.to("cpu", non_blocking=t.device == device) for t in tensors]
    return copies, torch.get_device_module(device).current_stream(device).record_event()
