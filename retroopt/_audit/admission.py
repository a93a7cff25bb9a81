"""Check the values of a batch on the host, and note its labels.

This runs at every step, so it uses NumPy, whose calls cost a fraction of torch's.
"""

import numpy as np
from torch import Tensor

from retroopt._audit.record import UNSEEN

_SAME_LABEL = (
    "An index must always mean the same sample, with the same label. Pass positions in the data "
    "set, not in the batch; retroopt.WithIndex(dataset) yields them. After relabelling, or for "
    "another data set, start a new LabelAudit."
)


def admit(known: Tensor, index: Tensor, labels: Tensor, classes: int, ignore_index: int) -> None:
    """A refused batch leaves ``known`` as it was."""
    table, at, given = known.numpy(), index.numpy(), labels.numpy()
    values = given.tolist()
    if ignore_index in values:
        at, given = at[given != ignore_index], given[given != ignore_index]
        values = given.tolist()
    if not values:
        return
    if (least := min(values)) < 0 or max(values) >= classes:
        raise ValueError(
            f"labels holds {least if least < 0 else max(values)}, but output has the classes 0 to "
            f"{classes - 1}. To leave such samples out, build the audit with that ignore_index."
        )
    if (least := at.min()) < 0 or at.max() >= len(table):
        raise ValueError(
            f"index holds {least if least < 0 else at.max()}, outside the range 0 to "
            f"{len(table) - 1}. Build the audit as LabelAudit(len(dataset)), and pass positions "
            "in that data set."
        )
    before = table[at]
    if before.tolist() == values:
        return
    table[at] = np.where(before == UNSEEN, given, before)
    kept = table[at]
    if kept.tolist() != values:
        table[at] = before
        row = (kept != given).argmax()
        raise label_changed(int(at[row]), int(kept[row]), int(given[row]))


def label_changed(sample: int, first: int, second: int) -> ValueError:
    return ValueError(f"Sample {sample} came with label {first} and with {second}. {_SAME_LABEL}")
