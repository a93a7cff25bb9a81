"""Batches on their way to the record, which lives on the host.

A call into torch costs about as much for one batch as for fifty, so batches wait and are summarised
together. A device then sends the summary without stopping, and a later call picks it up.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from retroopt._audit.intake import Batch
from retroopt._audit.visits import Visits, holds_probabilities, summarised

_MOST_BATCHES, _MOST_NUMBERS = 64, 1 << 18
_SENT_AT_ONCE = 32
"""Most mistakes show in the first batches, and those are refused by the call that brought them."""


class Parcel(NamedTuple):
    visits: Visits
    holds_probabilities: Tensor
    sizes: list[int]
    """Of the batches in it."""
    arrival: Any
    """A device's event, or None if the numbers are already here."""


class Backlog:
    def __init__(self) -> None:
        self._waiting: list[Batch] = []
        self._sent: deque[Parcel] = deque()
        self._batches = self._room = 0
        self._kind: object = None

    def expect(self, batch: Batch) -> None:
        """Get ready for batches of this form."""
        kind = [batch.output.shape[1:], *((tensor.dtype, tensor.device) for tensor in batch)]
        if kind != self._kind:
            self._send()
        self._kind, self._room = kind, min(_MOST_BATCHES, _MOST_NUMBERS // batch.output.numel())

    def add(self, batch: Batch) -> bool:
        """Returns whether any parcel is on its way."""
        self._waiting.append(batch)
        self._batches += 1
        if len(self._waiting) >= self._room or self._batches <= _SENT_AT_ONCE:
            self._send()
        return bool(self._sent)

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
        kind = self._waiting[0].output.device.type
        # Under autocast, cat refuses the half-precision type that is not autocast's own.
        with torch.autocast(kind, enabled=False) if is_autocast_available(kind) else nullcontext():
            joined = Batch(*map(torch.cat, zip(*self._waiting, strict=True)))
        numbers = [*summarised(joined), holds_probabilities(joined.output)]
        (*columns, probabilities), arrival = to_host(numbers, joined.output.device)
        self._sent.append(Parcel(Visits(*columns), probabilities, sizes, arrival))
        self._waiting = []


def to_host(tensors: list[Tensor], device: torch.device) -> tuple[list[Tensor], Any]:
    """The copies, and the event after which they may be read. Other devices have no safe one."""
    if device.type not in ("cuda", "xpu"):
        return [tensor.cpu() for tensor in tensors], None
    copies = [t.to("cpu", non_blocking=t.device == device) for t in tensors]
    return copies, torch.get_device_module(device).current_stream(device).record_event()
