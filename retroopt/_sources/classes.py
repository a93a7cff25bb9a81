"""The past as a table of each class's earlier outputs."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available
from torch.nn.functional import embedding

from retroopt import _checks
from retroopt._settings import Setting
from retroopt._sources.source import Request
from retroopt._sources.tables import Table, Tables
from retroopt._terms.task import class_dim

MOST_CLASSES = 10_000  # A table of 400 MB.
LEAST_HORIZON, HORIZON_SHARE = 10.0, 0.05
"""A class's average spans this many of its samples, plus this share of those that it has had."""

_FLOOR = -30.0  # For log-probabilities, so that one wild logit cannot ruin an average.
_MASKED = -60.0  # A class with a lower log-probability has been ruled out by hand, as with -100.
_TINY = 1e-30
_FOR_MIXUP = "Pass the mixed labels in one call: s * F.one_hot(a, C) + (1 - s) * F.one_hot(b, C)."


class _Write(NamedTuple):
    """Sums of rows for a table, each with its class and its number of samples."""

    classes: Tensor
    sums: Tensor
    samples: Tensor


class ClassMemory(Tables):
    """For each head, a moving average of each class's outputs, which starts as a uniform guess.

    A row holds the log-probabilities of a class's samples, and last the share that were right.
    """

    reads_target = True
    memory = Setting(lambda name, value: _checks.one_of(name, value, ("classes",)))
    decay = Setting(_checks.fraction_or_none)

    def __init__(
        self, *, process_group: "dist.ProcessGroup | None" = None, **settings: Any
    ) -> None:
        super().__init__(process_group, memory="classes", **settings)

    def check(self, request: Request, *, first: bool) -> Request:
        output, task = request.output, request.task
        if task.activation != "softmax" or task.target is None:
            raise ValueError(
                "memory='classes' needs labels of one class out of many, and this task has "
                f"{'no target' if task.target is None else f'activation={task.activation!r}'}. "
                "Use memory=len(dataset) with index=, or leave memory= out and pass a closure."
            )
        classes = output.shape[class_dim(output)]
        if classes > MOST_CLASSES:
            raise ValueError(
                f"memory='classes' would need a table of {classes:,} x {classes:,} numbers, and "
                f"takes at most {MOST_CLASSES:,} classes. Leave memory= out and pass a closure."
            )
        request = request._replace(index=None)
        if request.trains:
            self._heads.check(request, _FOR_MIXUP)
        self._follow(request, (classes, classes + 1), output.device)
        return request

    def recall(self, request: Request) -> tuple[Tensor, Tensor]:
        now, target = request.output.detach(), request.task.target
        assert target is not None
        if request.head not in self._tables:
            return now, now.new_zeros(())
        table, dim = self._tables[request.head], class_dim(now)
        if target.is_floating_point():
            rows = _product(target.detach().movedim(dim, -1), table.averages)
            target = target.argmax(dim)
        else:
            rows = embedding(target, table.averages)
        now = now.log_softmax(dim, dtype=rows.dtype)
        return rows[..., :-1].movedim(-1, dim).where(now > _MASKED, now), _trust(target, table)

    def note(self, request: Request, term: Tensor) -> None:
        summed = partial(_summed, request.output.detach(), request.task.target)
        write = [summed(request.task.counted)]
        request.on_masked.append(lambda counted: write.append(summed(counted)))
        self._pending.add((request.head, write), term)

    def _rows(self, table: Table) -> int:
        return table.averages.shape[1] - 1

    def _write(self, table: Table, versions: list[list[_Write]], shared: bool) -> None:
        """A class with ``n`` new samples moves ``n / (n + horizon)`` of the way to their mean."""
        writes = [write[-1] for write in versions]
        writes = [self._over_ranks(table, writes)] if shared else writes
        if not writes:
            return
        classes, sums, samples = (
            writes[0] if len(writes) == 1 else map(torch.cat, zip(*writes, strict=True))
        )
        new = torch.zeros_like(table.mass).index_add_(0, classes, samples)
        if self.decay is None:
            total = new.add(table.mass, alpha=HORIZON_SHARE).add_(LEAST_HORIZON)
        else:
            total = new.clamp(min=1) / (1 - self.decay)
        change = sums.addcmul(table.averages.index_select(0, classes), samples[:, None], value=-1)
        table.averages.index_add_(0, classes, change.div_(total.index_select(0, classes)[:, None]))
        table.mass.add_(new)

    def _over_ranks(self, table: Table, writes: list[_Write]) -> _Write:
        """One row for each class, so that the ranks need not tell each other their sizes."""
        classes = torch.arange(len(table.mass), device=table.mass.device)
        total = table.averages.new_zeros(len(classes), len(classes) + 2)
        for write in writes:
            total.index_add_(0, write.classes, torch.cat([write.sums, write.samples[:, None]], 1))
        if total.is_cpu:  # As a loaded table is until its head is used, but NCCL cannot read there.
            total = total.to(self._pending.device)
        dist.all_reduce(total, group=self._process_group)
        total = total.to(classes.device)
        return _Write(classes, total[:, :-1], total[:, -1])


def _trust(labels: Tensor, table: Table) -> Tensor:
    """The strength of the term at each position, from each class's accuracy and number of samples.

    Until nearly every class is fitted, the pull would hold the model to its confusion. The term
    takes ground from other classes, so a common class gets no more of it in all than a rare one.
    """
    classes, occurred = torch.stack([table.averages[:, -1], table.mass], 1), table.mass > 0
    tenth = (occurred.sum(0, keepdim=True) - 1).div(10, rounding_mode="trunc")
    low = classes.where(occurred.unsqueeze(1), torch.inf).sort(0).values.index_select(0, tenth)
    own = embedding(labels, classes)
    fit, few = own.minimum(low[0]).unbind(-1)
    return fit.square() * few / own[..., 1].clamp(min=_TINY)


def _summed(output: Tensor, target: Tensor | None, counted: Tensor | None) -> _Write:
    """One call's write: a row for each position if they are few, and otherwise for each class."""
    assert target is not None
    dim, soft = class_dim(output), target.is_floating_point()
    classes, dtype = output.shape[dim], _checks.working_dtype(output)
    logits = output.movedim(dim, -1).reshape(-1, classes)
    target = target.detach().movedim(dim, -1).reshape(-1, classes) if soft else target.flatten()
    highest, guesses = logits.max(1)
    right = guesses == (target.argmax(1) if soft else target)
    counts = highest.abs() < torch.inf
    counts = counts if counted is None else counts & counted.flatten()
    rows = torch.cat([_remembered(logits.log_softmax(1, dtype=dtype)), right[:, None]], 1)
    rows, samples = rows.where(counts[:, None], 0.0), counts.to(dtype)
    if not soft and len(rows) <= max(classes, 256):
        return _Write(target.clone(), rows, samples)
    every = torch.arange(classes, device=rows.device)
    if soft:
        # Less any smoothing, by which the common classes would swamp the rows of the rare ones.
        shares = (target - target.amin(1, keepdim=True)).T
        return _Write(every, _product(shares, rows), _product(shares, samples))
    sums = rows.new_zeros(classes, classes + 1).index_add_(0, target, rows)
    return _Write(every, sums, samples.new_zeros(classes).index_add_(0, target, samples))


def _remembered(scores: Tensor) -> Tensor:
    """A mask says nothing of the model, so a masked class counts as the least likely other one."""
    least = scores.where(scores > _MASKED, 0.0).amin(1, keepdim=True)
    return scores.maximum(least.clamp(min=_FLOOR).where(least < 0, _FLOOR))  # 0: there is no other.


def _product(shares: Tensor, rows: Tensor) -> Tensor:
    """In the precision of ``rows``, whatever autocast would choose."""
    kind = rows.device.type
    with torch.autocast(kind, enabled=False) if is_autocast_available(kind) else nullcontext():
        return shares.to(rows.dtype) @ rows
