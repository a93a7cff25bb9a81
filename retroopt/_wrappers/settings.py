"""The wrappers' hyperparameters: their rules, and attributes that enforce them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from retroopt import _checks
from retroopt._terms.retrospective import NORMS
from retroopt._terms.task import ACTIVATIONS

T = TypeVar("T")

_RULES: dict[str, Callable[[str, Any], object]] = {
    "weight": _checks.non_negative,
    "kappa": _checks.non_negative,
    "temperature": _checks.positive,
    "tolerance": _checks.positive_or_none,
    "agreement": _checks.non_negative,
    "decay": lambda name, value: None if value is None else _checks.fraction(name, value),
    "warmup": _checks.count,
    "period": _checks.count_or_none,
    "memory": _checks.count_or_none,
    "norm": partial(_checks.one_of, choices=NORMS),
    "activation": partial(_checks.one_of, choices=ACTIVATIONS),
    "past_mode": partial(_checks.one_of, choices=("eval", "train")),
}


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _RULES[name](name, value) for name, value in settings.items()}


def no_effect(name: str, value: object, *, with_memory: bool) -> ValueError:
    situation = "with memory=, which runs no past model" if with_memory else "without memory="
    return ValueError(f"{name}={value!r} has no effect {situation}. Leave it out.")


class Setting(Generic[T]):
    """A hyperparameter as an attribute. One that is not ``adjustable`` refuses a new value."""

    def __init__(self, *, adjustable: bool = False) -> None:
        self._adjustable = adjustable

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> T:
        return self if wrapper is None else wrapper._settings[self._name]  # type: ignore[return-value]

    def __set__(self, wrapper: Any, value: T) -> None:
        if not self._adjustable:
            raise AttributeError(f"{self._name} is fixed at construction. Build a new wrapper.")
        wrapper._settings.update(checked({self._name: value}))
        wrapper._review_settings()
