"""What a wrapper needs from a source of the past."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from retroopt._past.sandbox import ForwardClosure


class Request(NamedTuple):
    """One call for the term."""

    output: Tensor
    closure: ForwardClosure | None
    index: Any


class Source(ABC):
    """A source lives through a step in this order: ``check``, ``recall``, ``note``, ``advance``.

    ``step`` is always the number of the coming step, counted from 1.
    """

    @abstractmethod
    def check(self, request: Request, *, first: bool) -> Request:
        """Raise for a request that cannot be served, and return it in standard form."""

    @abstractmethod
    def recall(self, request: Request, step: int) -> tuple[Tensor, Tensor | None]:
        """The past output, and which samples have one (None if all do)."""

    @abstractmethod
    def note(self, request: Request, term: Tensor | None, step: int) -> None:
        """Keep what ``advance`` will need of this call. The caller backpropagates ``term``."""

    @abstractmethod
    def hold(self, step: int) -> None:
        """The weights are about to change before ``advance`` is called."""

    @abstractmethod
    def advance(self, step: int) -> None:
        """A real step takes place."""

    @abstractmethod
    def abandon(self, *, only_backpropagated: bool = False) -> None:
        """Forget what was noted for a step that will not take place."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, under the same keys before the first step as after it."""

    @abstractmethod
    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], None]:
        """Check a saved state (None: start afresh), and return a function that installs it."""
