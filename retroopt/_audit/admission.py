"""Check the values of a batch on the host, and note its labels."""

from torch import Tensor

from retroopt._audit.intake import SOFT
from retroopt._audit.record import UNSEEN

_SAME_LABEL = (
    "An index must always mean the same sample, with the same label. Pass positions in the data "
    "set, not in the batch; retroopt.WithIndex(dataset) yields them. After relabelling, or for "
    "another data set such as the validation set, start a new LabelAudit."
)


def admit(known: Tensor, index: Tensor, labels: Tensor, classes: int) -> None:
    """A refused batch leaves ``known`` as it was."""
    if (label := _outside(labels, classes)) == SOFT:
        raise ValueError(
            "labels holds a number that is not whole. Soft labels and regression cannot be "
            "audited. Pass the zeros and ones from before smoothing or mixing."
        )
    if label is not None:
        raise ValueError(
            f"labels holds {label}, but output has the classes 0 to {classes - 1}. To leave such "
            "samples out, build the audit with that ignore_index."
        )
    if (position := _outside(index, len(known))) is not None:
        raise ValueError(
            f"index holds {position}, outside the range 0 to {len(known) - 1}. Build the audit as "
            "LabelAudit(len(dataset)), and pass positions in that data set."
        )
    before, given = known.index_select(0, index), labels.int()
    if before.equal(given):
        return
    known[index] = given.where(before == UNSEEN, before)
    kept = known.index_select(0, index)
    if not kept.equal(given):
        known[index] = before
        row = (kept != given).nonzero()[0]
        raise label_changed(int(index[row]), int(kept[row]), int(given[row]))


def label_changed(sample: int, first: int, second: int) -> ValueError:
    return ValueError(f"Sample {sample} came with label {first} and with {second}. {_SAME_LABEL}")


def _outside(values: Tensor, size: int) -> int | None:
    least, greatest = map(int, values.aminmax()) if len(values) else (0, 0)
    return least if least < 0 else greatest if greatest >= size else None
