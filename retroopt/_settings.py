"""Hyperparameters that check themselves, for terms, sources and the clock."""

from collections.abc import Callable, Mapping
from typing import Any


class Setting[T]:
    """An attribute whose values pass ``rule(name, value)``. Users may set ``adjustable`` ones."""

    def __init__(self, rule: Callable[[str, Any], T], *, adjustable: bool = False) -> None:
        self.rule, self.adjustable = rule, adjustable

    def __set_name__(self, owner: type["Configurable"], name: str) -> None:
        self.name, owner.rules = name, {**owner.rules, name: self}

    def __get__(self, part: Any, owner: type) -> T:
        return self if part is None else part.settings[self.name]  # type: ignore[return-value]

    def __set__(self, part: "Configurable", value: T) -> None:
        if not self.adjustable:
            raise AttributeError(f"{self.name} is fixed at construction. Build a new wrapper.")
        part.settings[self.name] = self.rule(self.name, value)


class Configurable:
    """An object with a value in ``settings`` for each :class:`Setting` of its class."""

    rules: Mapping[str, Setting[Any]] = {}

    def __init__(self, **settings: Any) -> None:
        self.settings = self.checked(settings)

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """This object's own settings among ``values``."""
        return {name: setting.rule(name, values[name]) for name, setting in self.rules.items()}
