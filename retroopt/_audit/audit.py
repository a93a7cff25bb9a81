"""Watch a training run, and tell which labels look wrong."""

import copy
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
from retroopt._audit.intake import check_form, class_count, copied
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
        self._form: list[object] = []

    @never_compiled
    def update(self, output: Tensor, labels: Any, index: Any) -> None:
        """Note one training batch.

        Args:
            output: Logits or log-probabilities of shape ``(N, classes)``, or one logit a sample.
            labels: The class number of each row, as a tensor, array or list of shape ``(N,)`` or
                ``(N, 1)``. With one logit, they may be floats.
            index: The position of each row in the data set, in the same forms. It may repeat.

        Rows that hold NaN or ``+inf`` are left out. An index out of range, a label that changes
        between visits, or probabilities in place of logits raise a ``ValueError``. That batch is
        then left out, and the rest of the record is kept.

        On a CPU the first 32 batches are checked at once. Others are checked up to 64 at a time, so
        an error can come about 64 calls late. A sigmoid's output in place of one logit shows only
        over the whole run, so :meth:`compute` raises that error.

        This call never waits for a CUDA or XPU device, and on other devices waits once a check.
        Keep it outside a CUDA graph that you capture yourself, since a replay would skip it.
        """
        batch = copied(output, labels, index)
        if (form := batch.form()) != self._form:
            check_form(batch)
            if not batch.output.shape[0]:
                return
            self._check_classes(class_count(batch.output), "output", self._classes)
            self._backlog.expect(batch)
            self._classes, self._form = class_count(batch.output), form
        if self._backlog.add(batch):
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
        self._backlog, self._form = Backlog(), []
        self._ranks.forget()

    def __repr__(self) -> str:
        return f"LabelAudit({self.samples})"

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()  # A device's events cannot be copied.
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch.multiprocessing hands every process the same memory, and each must have its own.
        with torch.inference_mode(False):
            vars(self).update(copy.deepcopy(state))

    def _check_classes(self, classes: int, source: str, before: int) -> None:
        if self.class_names is not None and classes != len(self.class_names):
            raise ValueError(
                f"{source} has {classes} classes, but class_names has {len(self.class_names)}. "
                "Give one name for each class."
            )
        if before not in (0, classes):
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
        visits, counted = parcel.visits, parcel.visits.labels != self.ignore_index
        refusal = self._refusal(visits, counted, slice(None))
        if refusal:  # Find the batches to blame, and keep the others.
            for size, end in zip(parcel.sizes, accumulate(parcel.sizes), strict=True):
                if self._refusal(visits, counted, rows := slice(end - size, end)):
                    counted[rows] = False
        self._divide()
        finite = visits.loss.isfinite()
        self._skipped += int((counted & ~finite).count_nonzero())
        kept = (counted & finite).nonzero()[:, 0]
        if len(kept):
            self._add(visits if len(kept) == len(counted) else visits.take(kept))
        if refusal:
            raise ValueError(f"The audit left out a recent batch. {refusal}")

    def _refusal(self, visits: Visits, counted: Tensor, rows: slice) -> str | None:
        index, labels = visits.sample[rows], visits.labels[rows]
        if not counted[rows].all():
            index, labels = index[counted[rows]], labels[counted[rows]]
        try:
            admit(self._record.labels, index, labels, self._classes)
        except ValueError as error:
            return str(error)
        return None

    def _add(self, visits: Visits) -> None:
        ranks, lead = self._ranks.count, visits.lead
        first_row = self._pace.rows // ranks
        weight = self._pace.weigh(visits, self.samples, self._classes, ranks)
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
