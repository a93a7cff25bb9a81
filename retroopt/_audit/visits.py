"""The few numbers that the audit keeps of one output."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from retroopt._audit.intake import Batch, class_numbers

RIVALS = 2
_REGISTER = 16
_WORST_LOSS = 30.0  # A masked label's loss is infinite.


class Visits(NamedTuple):
    """One row for each time that a sample was seen."""

    sample: Tensor
    labels: Tensor
    loss: Tensor
    """NaN where the output was not finite."""
    rivals: Tensor
    """The likeliest classes other than the label."""
    rival_probability: Tensor

    def take(self, rows: Tensor) -> "Visits":
        return Visits(*(column.index_select(0, rows) for column in self))

    @property
    def probability(self) -> Tensor:
        return (-self.loss).exp()

    @property
    def lead(self) -> Tensor:
        """How far the best rival's probability is above the label's."""
        return self.rival_probability[:, 0] - self.probability


def summarised(batch: Batch) -> Visits:
    """Runs where the output lives, and waits for nothing."""
    logits = batch.output.float().reshape(batch.output.shape[0], -1)
    if logits.shape[1] == 1:
        logits = F.pad(logits, (1, 0))
    labels = class_numbers(batch.labels).to(logits.device, non_blocking=batch.labels.is_cpu)
    # A bad label is refused on the host. Here it must not trip an assertion on the device.
    taken = labels.clamp(0, logits.shape[1] - 1)[:, None]
    rest, best = _log_softmax(logits), []
    loss = rest.gather(1, taken)[:, 0].neg().clamp(max=_WORST_LOSS)
    for _ in range(RIVALS):  # On a CPU, topk is slower.
        best.append(rest.scatter_(1, taken, -torch.inf).max(1, keepdim=True))
        taken = best[-1].indices
    values, rivals = (torch.cat(column, 1) for column in zip(*best, strict=True))
    return Visits(batch.sample.long(), labels, loss, rivals.int(), values.exp())


def holds_probabilities(output: Tensor) -> Tensor:
    """As a tensor, so that asking waits for nothing. A few rows of logits can look so by chance."""
    if output.ndim == 1 or output.shape[1] == 1 or output.shape[0] < 8:
        return output.new_zeros((), dtype=torch.bool)
    some = output[:: max(1, output.shape[0] // 64)].float()
    return (some.amin() >= 0) & ((some.sum(1) - 1).abs().amax() < 1e-2)


def _log_softmax(logits: Tensor) -> Tensor:
    """On a CPU, rows shorter than a vector register take several times as long as full ones."""
    if logits.is_cpu and (classes := logits.shape[1]) < _REGISTER:
        return F.pad(logits, (0, _REGISTER - classes), value=-torch.inf).log_softmax(1)[:, :classes]
    return logits.log_softmax(1)
