"""Watch a training run, and tell which labels look wrong."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from retroopt import _checks
from retroopt._audit import checkpoint
from retroopt._audit.admission import admit
from retroopt._audit.backlog import Backlog, Parcel
from retroopt._audit.intake import checked_batch, class_count
from retroopt._audit.judgement import judged
from retroopt._audit.pace import Pace
from retroopt._audit.ranks import Ranks
from retroopt._audit.record import Record, rounds
from retroopt._audit.result import AuditResult
from retroopt._audit.visits import Visits
from retroopt._torch_internals import never_compiled


class LabelAudit:
    """Rank a data set's samples by how likely their labels are wrong, from one training run.

    It only reads the outputs: training and its random numbers stay as they were. Under DDP nothing
    is exchanged until :meth:`compute` or :meth:`state_dict`, which every rank must call.

    Args:
        samples: The length of the data set.
        class_names: For the summary, the CSV file and the page.
        ignore_index: Rows with this label are left out.
        process_group: The ranks that train on this data together. By default, all.

    Example:
        >>> import torch
        >>> true = torch.arange(100) % 2
        >>> labels = true.clone()
        >>> labels[7] = 0
        >>> audit = LabelAudit(100)
        >>> for epoch in range(3):
        ...     audit.update(4 * torch.eye(2)[true], labels, torch.arange(100))
        >>> result = audit.compute()
        >>> result.flagged.nonzero().item(), result.suggested[7].item()
        (7, 1)
    """

    def __init__(
        self,
        samples: int,
        *,
        class_names: Sequence[str] | None = None,
        ignore_index: int = -100,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if isinstance(class_names, str | Mapping):
            raise TypeError("class_names must be a list of names, in the order of the classes.")
        self.samples = _checks.count("samples", samples, minimum=1)
        self.class_names = None if class_names is None else tuple(map(str, class_names))
        self.ignore_index = _checks.count("ignore_index", ignore_index, minimum=-(2**63))
        self._record, self._pace = Record.empty(self.samples), Pace()
        self._backlog, self._ranks = Backlog(), Ranks(process_group)
        self._classes = self._skipped = 0

    @never_compiled
    def update(self, output: Tensor, labels: Any, index: Any) -> None:
        """Note one training batch.

        Args:
            output: Logits or log-probabilities of shape ``(N, classes)``, or one logit a sample.
            labels: The class number of each row.
            index: The position of each row in the data set.

        A refused batch is left out and the rest of the record is kept. This never waits for a GPU,
        so a bad value in a tensor there is reported by a later call.
        """
        batch = checked_batch(output, labels, index)
        if not batch.output.shape[0]:
            return
        classes = class_count(batch.output)
        if classes != self._classes:
            self._check_classes(classes, "output", self._classes)
        if on_host := batch.labels.is_cpu and batch.sample.is_cpu:
            admit(self._record.labels, batch.sample, batch.labels, classes, self.ignore_index)
        self._classes = classes
        self._backlog.add(batch, checked=on_host)
        for parcel in self._backlog.arrived():
            self._receive(parcel)

    def compute(self) -> AuditResult:
        """Judge the labels by the run so far. Training and :meth:`update` can go on afterwards."""
        self._join()
        if not self._record.visits.any():
            raise RuntimeError(
                "The audit has seen no finite output with a label. Call update(output, labels, "
                "index) in the training loop first."
            )
        with torch.device("cpu"):
            result = judged(self._record, self._classes, self._skipped, self.class_names)
        if result.too_short:
            warnings.warn(result.conclusion, stacklevel=2)
        return result

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole record, which loads on any number of ranks."""
        self._join()
        state = checkpoint.State(self._classes, self._skipped, self._pace, self._record)
        return checkpoint.packed(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from :meth:`state_dict`. Under DDP, give every rank the same state."""
        state = checkpoint.unpacked(state_dict, self._record)
        if state.classes:
            self._check_classes(state.classes, "the state", 0)
        for own, saved in zip(self._record, state.record, strict=True):
            own.copy_(saved)
        self._classes, self._skipped, self._pace = state.classes, state.skipped, state.pace
        self._backlog = Backlog()
        self._ranks.forget()

    def __repr__(self) -> str:
        return f"LabelAudit({self.samples})"

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()  # A device's events cannot be copied.
        return vars(self)

    def _check_classes(self, classes: int, source: str, before: int) -> None:
        if self.class_names is not None and classes != len(self.class_names):
            raise ValueError(
                f"{source} has {classes} classes, but class_names has {len(self.class_names)}. "
                "Give one name for each class."
            )
        if before:
            raise ValueError(
                f"{source} has {classes} classes, but earlier outputs had {before}. Use one "
                "LabelAudit for each head."
            )

    def _receive(self, parcel: Parcel) -> None:
        if parcel.holds_probabilities:
            raise ValueError(
                "output holds probabilities: each row is positive and sums to 1. Pass the logits "
                "from before the softmax, or output.log()."
            )
        visits, refusals = parcel.visits, []
        counted = visits.labels != self.ignore_index
        for size, end in zip(parcel.sizes, accumulate(parcel.sizes), strict=True):
            if not parcel.checked:
                rows = slice(end - size, end)
                batch = visits.sample[rows], visits.labels[rows]
                try:
                    admit(self._record.labels, *batch, self._classes, self.ignore_index)
                except ValueError as refusal:
                    counted[rows] = False
                    refusals.append(refusal)
        self._divide()
        finite = visits.loss.isfinite()
        self._skipped += int((counted & ~finite).sum())
        kept = (counted & finite).nonzero()[:, 0]
        if len(kept):
            self._add(visits if len(kept) == len(counted) else visits.take(kept))
        if refusals:
            raise ValueError(f"An earlier batch was left out of the audit. {refusals[0]}")

    def _add(self, visits: Visits) -> None:
        ranks, lead = self._ranks.count, visits.lead
        first_row = self._pace.rows // ranks
        weight = self._pace.weigh(lead, self.samples, ranks)
        for rows in rounds(visits.sample):
            part, right = visits.take(rows), lead.index_select(0, rows) < 0
            self._record.add(part, weight.index_select(0, rows))
            if ranks == 1:
                self._record.note_outcomes(part.sample, right)
            else:
                self._ranks.note_outcomes(part.sample, right, first_row + rows, self.samples)

    def _divide(self) -> None:
        if self._ranks.must_start_afresh():
            self._record.keep_only_labels()
            self._skipped = 0

    def _catch_up(self) -> None:
        self._backlog.wait()
        for parcel in self._backlog.arrived():
            self._receive(parcel)

    def _join(self) -> None:
        self._catch_up()
        self._divide()
        self._ranks.join(self._record)
        classes, skipped, paces = zip(
            *self._ranks.gather((self._classes, self._skipped, self._pace)), strict=True
        )
        self._classes, self._skipped = max(classes), sum(skipped)
        self._pace = max(paces, key=lambda pace: pace.rows)
