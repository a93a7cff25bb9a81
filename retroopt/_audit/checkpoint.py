"""The stored form of an audit."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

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
        "pace": asdict(state.pace),
        "record": {name: column.clone() for name, column in state.record._asdict().items()},
    }


def unpacked(saved: Mapping[str, Any], like: Record) -> State:
    """Checked in full, so that a refusal comes before any change."""
    try:
        if saved["format"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format {saved['format']!r} and this release reads format "
                f"{FORMAT_VERSION}. Upgrade retroopt"
            )
        record = Record(**saved["record"])
        if len(record.labels) != len(like.labels):
            raise ValueError(
                f"it is for {len(record.labels)} samples, not {len(like.labels)}. Build the audit "
                "for the same data set"
            )
        for (name, own), column in zip(like._asdict().items(), record, strict=True):
            if (column.shape, column.dtype) != (own.shape, own.dtype):
                raise ValueError(f"its {name!r} was cast or cut. Save the state as it comes")
        pace = Pace(**{name: type(v)(saved["pace"][name]) for name, v in asdict(Pace()).items()})
        return State(int(saved["classes"]), int(saved["skipped"]), pace, record)
    except (AttributeError, LookupError, TypeError) as error:
        problem = f"it is damaged, or not from LabelAudit.state_dict() ({error!r})"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"This state cannot be loaded: {problem}. The audit is unchanged.")
