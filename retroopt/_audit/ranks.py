"""Under DDP each rank records its own visits, and the records are joined only when asked for."""

import copy
import math
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from retroopt._audit.admission import label_changed
from retroopt._audit.record import UNSEEN, Record
from retroopt._distributed import in_process_group

_RIGHT, _WRONG, _EPOCHS_IN_A_BYTE = 1, 2, 4
_SAVE_THE_STATE = (
    "To save an audit, call state_dict() on every rank: a pickle holds one rank's part."
)


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self._outcomes: dict[int, Tensor] = {}
        """Two bits for each sample and epoch. No rank alone can tell when one was forgotten."""
        self._part: tuple[int, int] | None = None
        """The rank and the number of ranks, while this is only their part of the record."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)  # A process group cannot be copied.
        twin._outcomes = copy.deepcopy(self._outcomes, memo)
        return twin

    @property
    def count(self) -> int:
        return dist.get_world_size(self._group) if in_process_group() else 1

    def must_start_afresh(self) -> bool:
        """Every rank has the whole record after a join or a load, and only one may keep it."""
        if self._part or self.count == 1:
            return False
        self._part = dist.get_rank(self._group), self.count
        return dist.get_rank(self._group) > 0

    def note_outcomes(self, at: Tensor, right: Tensor, row: Tensor, samples: int) -> None:
        """``row`` counts this rank's rows from the start of the run."""
        epoch = row // math.ceil(samples / self.count)  # As DistributedSampler pads.
        bits = (torch.where(right, _RIGHT, _WRONG) << 2 * (epoch % _EPOCHS_IN_A_BYTE)).byte()
        byte = epoch // _EPOCHS_IN_A_BYTE
        for number in byte.unique().tolist():
            if number not in self._outcomes:
                with torch.inference_mode(False):
                    self._outcomes[number] = bits.new_zeros(samples)
            self._outcomes[number][at[byte == number]] |= bits[byte == number]

    def join(self, record: Record) -> None:
        """Give every rank the whole record."""
        if self.count == 1:
            if self._part:
                raise RuntimeError(
                    "This process holds only its own part of the audit, and the process group is "
                    "gone. Call compute() or state_dict() on every rank before it is destroyed. "
                    + _SAVE_THE_STATE
                )
            return
        if set(self.gather(self._part)) != {(rank, self.count) for rank in range(self.count)}:
            raise RuntimeError(f"The ranks' parts do not make up one audit. {_SAVE_THE_STATE}")
        if len(set(sizes := self.gather(len(record.labels)))) > 1:
            raise ValueError(
                f"The ranks built their audits for {sizes} samples. Give each the length of the "
                "whole data set, and pass positions in it."
            )
        for rows, own in record.slices():  # First, so that a refusal leaves the sums as they were.
            self._join_labels(own.labels, rows.start)
        for rows, own in record.slices():
            # Copies, because a view would travel with all of its storage.
            outcomes = {number: bits[rows].clone() for number, bits in self._outcomes.items()}
            parts = self.gather((Record(*(column.clone() for column in own)), outcomes))
            own.keep_only_labels()
            for part, _ in parts:
                own.absorb(part)
            _count_forgetting(own, [outcomes for _, outcomes in parts])
        self.forget()

    def forget(self) -> None:
        self._outcomes, self._part = {}, None

    def gather[T](self, own: T) -> list[T]:
        parts = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(parts, own, self._group)
        return parts

    def _join_labels(self, own: Tensor, start: int) -> None:
        every = torch.stack(self.gather(own.clone()))
        joined = every.amax(0)
        for rank, sample in ((every != joined) & (every != UNSEEN)).nonzero()[:1].tolist():
            raise label_changed(start + sample, int(every[rank, sample]), int(joined[sample]))
        own.copy_(joined)


def _count_forgetting(record: Record, of_ranks: list[dict[int, Tensor]]) -> None:
    for number in sorted({number for outcomes in of_ranks for number in outcomes}):
        bits = torch.zeros_like(record.labels, dtype=torch.uint8)
        for outcomes in of_ranks:
            bits |= outcomes.get(number, 0)
        for epoch in range(_EPOCHS_IN_A_BYTE):
            outcome = bits >> 2 * epoch & (_RIGHT | _WRONG)
            # Of a sample that was right and wrong in one epoch, the order is not known.
            at = ((outcome == _RIGHT) | (outcome == _WRONG)).nonzero()[:, 0]
            record.note_outcomes(at, outcome[at] == _RIGHT)
