"""The stored form of an audit."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, NamedTuple

import torch

from retroopt._audit.pace import Pace
from retroopt._audit.record import Record

FORMAT_VERSION = 1


class State(NamedTuple):
    classes: int
    skipped: int
    pace: Pace
    record: Record


def packed(state: State) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "classes": state.classes,
        "skipped": state.skipped,
        # As one tuple, which torch.distributed.checkpoint loads without knowing its shapes.
        "pace": astuple(state.pace),
        "record": {name: column.clone() for name, column in state.record._asdict().items()},
    }


def unpacked(saved: Mapping[str, Any], like: Record) -> State:
    """Checked in full, so that a refusal comes before any change."""
    try:
        if saved["format"] != FORMAT_VERSION:
            problem = (
                f"it has format {saved['format']!r} and this release reads format "
                f"{FORMAT_VERSION}. Upgrade retroopt"
            )
        elif not (problem := _mismatch(record := Record(**saved["record"]), like)):
            classes = int(saved["classes"])
            rows, weight, dissent, probability, sizes = saved["pace"]
            sizes = sizes.to("cpu", torch.long, copy=True).view(2, classes if rows else 0)
            pace = Pace(int(rows), float(weight), int(dissent), int(probability), sizes)
            return State(classes, int(saved["skipped"]), pace, record)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        problem = f"it is damaged, or not from LabelAudit.state_dict() ({error!r})"
    raise ValueError(f"This state cannot be loaded: {problem}. The audit is unchanged.")


def _mismatch(record: Record, like: Record) -> str:
    if len(record.labels) != len(like.labels):
        return (
            f"it is for {len(record.labels)} samples, not {len(like.labels)}. Build the audit for "
            "the same data set"
        )
    for (name, own), column in zip(like._asdict().items(), record, strict=True):
        if (column.shape, column.dtype) != (own.shape, own.dtype):
            return f"its {name!r} was cast or cut. Save the state as it comes"
    return ""
