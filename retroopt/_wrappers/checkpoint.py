"""The checkpoint format.

A checkpoint is the wrapped optimizer's own, with one more entry. The entry sits in the first
parameter group, because ``torch.distributed.checkpoint`` keeps nothing at the top level but
``state`` and ``param_groups``, and nothing in ``state`` but parameters.

It also refuses to load into a state that has a key more than the saved one. So the entry's keys are
those of format 1, and later additions travel with the method in a tuple, which is one value.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from retroopt._wrappers.clock import layers

KEY = "retroopt"
FORMAT_VERSION = 3
LATER_SETTINGS = {"tolerance": None, "agreement": 0.0}
"""Each with the value that continues a run of format 1."""
_FABRIC = "_forward_module."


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


def built_in_name(optimizer: Optimizer) -> str | None:
    kind = type(optimizer)
    return kind.__name__ if kind.__module__.startswith("torch.optim.") else None


def check_kind(entry: Mapping[str, Any], method: str, memory: object, base: Optimizer) -> None:
    if entry["method"] != method:
        raise ValueError(f"it is for the {entry['method']} term, not the {method} term")
    kinds = entry["optimizer"], built_in_name(base)
    if None not in kinds and kinds[0] != kinds[1]:
        raise ValueError(f"it is for {kinds[0]}, not {kinds[1]}")
    if entry["settings"]["memory"] != memory:
        raise ValueError(f"it has memory={entry['settings']['memory']}, not memory={memory}")


def load_base(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load all of the state or none: torch may fail half-way, or accept another algorithm's."""
    before = [(layer, dict(vars(layer))) for layer in layers(optimizer)]
    expected = set(optimizer.defaults).intersection(*optimizer.param_groups)
    try:
        optimizer.load_state_dict(state)
        for group in optimizer.param_groups:
            if missing := sorted(expected - set(group)):
                raise ValueError(f"it lacks {missing}, so another kind of optimizer saved it")
    except BaseException:
        for layer, attributes in before:  # Loading replaces the groups and the state.
            vars(layer).update(attributes)
        raise


def refuse_entry(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """For the optimizer inside the wrappers, which each take their entry out."""
    if any(KEY in group for group in state.get("param_groups", ())):
        raise ValueError(
            f"This {type(optimizer).__name__} was given the checkpoint of a wrapper, whose past "
            "would be lost. Wrap a new optimizer first, as the saved one was wrapped, and then "
            "call the outermost wrapper's load_state_dict()."
        )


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


def without_fabric_prefix(past: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, the names in a snapshot kept the prefix of Fabric's module."""
    if "tensors" not in past:
        return past
    tensors = {name.removeprefix(_FABRIC): tensor for name, tensor in past["tensors"].items()}
    return past | {"names": [n.removeprefix(_FABRIC) for n in past["names"]], "tensors": tensors}


def _packed(entry: dict[str, Any]) -> dict[str, Any]:
    settings, past = dict(entry["settings"]), dict(entry["past"])
    later = {name: settings.pop(name) for name in LATER_SETTINGS if name in settings}
    method = entry["method"], later, past.pop("frozen", {})
    return entry | {"method": method, "settings": settings, "past": past}


def _unpacked(entry: Mapping[str, Any]) -> dict[str, Any]:
    version, packed, past = entry["format"], entry["method"], dict(entry["past"])
    packed = (packed, LATER_SETTINGS) if version == 1 else packed
    method, later, frozen = (*packed, {}) if version < 3 else packed
    past = without_fabric_prefix(past) if version < 3 else past
    settings = {**entry["settings"], **later}
    return {**entry, "method": method, "settings": settings, "past": past | {"frozen": frozen}}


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
