"""Learn how a ``compute_loss`` calls the model, so that the past model is called alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def recorded(model: nn.Module, *, enabled: bool) -> Iterator[Callable[[Any], Call | None]]:
    """Yields a function that finds which of the block's calls returned the given outputs."""
    seen: list[tuple[Call, Any]] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        seen.append((Call(args, dict(kwargs)), outputs))

    hook = model.register_forward_hook(note, with_kwargs=True) if enabled else None
    try:
        yield lambda outputs: next((call for call, own in seen if own is outputs), None)
    finally:
        if hook is not None:
            hook.remove()
