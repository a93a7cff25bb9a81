"""The checkpoint format.

A checkpoint is the wrapped optimizer's own, with one more entry. The entry sits in the first
parameter group, because ``torch.distributed.checkpoint`` keeps nothing at the top level but
``state`` and ``param_groups``, and nothing in ``state`` but parameters.

It also refuses to load into a state that has a key more than the saved one. So the entry's keys are
those of format 1, and later settings travel with the method in a tuple, which counts as one value.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from retroopt import _checks
from retroopt._wrappers.closures import built_in_name
from retroopt._wrappers.settings import checked

KEY = "retroopt"
FORMAT_VERSION = 2
_LATER_SETTINGS = {"tolerance": None, "agreement": 0.0}
"""Each with the value that continues a run of format 1."""


def attach(base_state: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    state, home = _copy_down_to_entry(base_state)
    inner = {"inner": home[KEY]} if KEY in home else {}  # From a wrapper inside this one.
    home[KEY] = {"format": FORMAT_VERSION, "sizes": _sizes(state), **_packed(entry), **inner}
    return state


def detach(state: dict[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any] | None]:
    """The wrapped optimizer's state, and our entry if it is not a plain optimizer's checkpoint."""
    base_state, home = _copy_down_to_entry(state)
    if KEY not in home:
        if any(isinstance(name, str) for name in home.get("params", ())):
            warnings.warn(
                "This distributed checkpoint has no retroopt state, so the clock and the past "
                "start afresh. If a wrapper saved it, turn flatten_optimizer_state_dict off.",
                stacklevel=2,
            )
        return base_state, None
    entry = home.pop(KEY)
    if entry["format"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format {entry['format']!r} and this release reads formats up to "
            f"{FORMAT_VERSION}; upgrade retroopt"
        )
    for number, (saved, found) in enumerate(zip(entry["sizes"], _sizes(state), strict=False)):
        if found < saved:
            raise ValueError(f"the optimizer's state for parameter {number} is incomplete")
    if "inner" in entry:
        home[KEY] = entry["inner"]
    return base_state, _unpacked(entry)


def read(
    entry: Mapping[str, Any], method: str, base: Optimizer, own: Mapping[str, Any]
) -> tuple[int, dict[str, Any], Mapping[str, Any]]:
    """The clock, settings and past of an entry, for a wrapper of this method and settings."""
    if entry["method"] != method:
        raise ValueError(f"it is for the {entry['method']} term, not the {method} term")
    kinds = entry["optimizer"], built_in_name(base)
    if None not in kinds and kinds[0] != kinds[1]:
        raise ValueError(f"it is for {kinds[0]}, not {kinds[1]}")
    settings = checked({name: entry["settings"][name] for name in own})
    if settings["memory"] != own["memory"]:
        raise ValueError(f"it has memory={settings['memory']}, not memory={own['memory']}")
    return _checks.count("steps", entry["steps"]), settings, dict(entry["past"])


def load_base(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load all of the state or none: torch may fail half-way, or accept another algorithm's."""
    before = optimizer.state_dict()
    expected = set(optimizer.defaults).intersection(*optimizer.param_groups)
    try:
        optimizer.load_state_dict(state)
        for group in optimizer.param_groups:
            if missing := sorted(expected - set(group)):
                raise ValueError(f"it lacks {missing}, so another kind of optimizer saved it")
            if KEY in group:
                raise ValueError("it comes from more nested wrappers than there are here")
    except BaseException:
        optimizer.load_state_dict(before)
        raise


@contextmanager
def explained() -> Iterator[None]:
    """Report whatever is wrong with a checkpoint as one kind of error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"Cannot load this state: {cause.rstrip('.')}. Nothing was changed. Pass the whole "
            "state_dict() of an optimizer and wrapper that were built like these."
        ) from error


def _packed(entry: dict[str, Any]) -> dict[str, Any]:
    settings = dict(entry["settings"])
    later = {name: settings.pop(name) for name in _LATER_SETTINGS if name in settings}
    return entry | {"method": (entry["method"], later), "settings": settings}


def _unpacked(entry: Mapping[str, Any]) -> dict[str, Any]:
    method, later = (entry["method"], _LATER_SETTINGS) if entry["format"] == 1 else entry["method"]
    return {**entry, "method": method, "settings": {**entry["settings"], **later}}


def _sizes(state: dict[str, Any]) -> tuple[int, ...]:
    """How many values each parameter has in the state. torch would make up any that are lost."""
    names = (name for group in state.get("param_groups", ()) for name in group["params"])
    return tuple(len(state["state"].get(name, ())) for name in names)


def _copy_down_to_entry(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    state = dict(state)
    if "param_groups" not in state:  # Some wrappers, such as Lookahead, have a layout of their own.
        return state, state
    state["param_groups"] = [dict(group) for group in state["param_groups"]]
    return state, state["param_groups"][0]
