"""What a wrapper needs from a source of the past."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt import _checks
from retroopt._replay.replay import ForwardClosure
from retroopt._settings import Configurable, Setting
from retroopt._terms.task import Task


class Request(NamedTuple):
    """One call for the term. A source uses the closure, the index or neither."""

    output: Tensor
    task: Task
    closure: ForwardClosure | None
    index: Any
    head: int
    step: int
    """The number of the coming step, counted from 1."""
    trains: bool
    """False in validation, and when an optimizer evaluates one batch again."""
    on_masked: list[Callable[[Tensor], object]]
    """Each is told which positions count, if the backward pass shows that some are masked."""


class Source(Configurable):
    """A source with no past, to which a new one adds what it needs.

    It lives through a step in this order: ``check``, ``recall``, ``note``, ``advance``.
    """

    memory = Setting(_checks.count_or_none)
    runs_model = False
    """Whether ``recall`` is costly, and so left out for a term that needs no past."""
    reads_target = False
    """Whether the past depends on the label, so that a masked label must not be used."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"memory": None} | settings)

    def bind(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Called on wrapping, and again before the first batch, when trainers have set up."""

    def check(self, request: Request, *, first: bool) -> Request:
        """Raise for a request that cannot be served, and return it in standard form."""
        return request

    def recall(self, request: Request) -> tuple[Tensor, Tensor | None]:
        """The past output, and how far to trust it, for all samples or each (None: fully)."""
        return request.output, None

    def note(self, request: Request, term: Tensor) -> None:
        """Keep what ``advance`` will need of this call. The caller backpropagates ``term``."""

    def hold(self, step: int) -> None:
        """The weights and their gradients may change before ``advance`` is called."""

    def advance(self, step: int) -> None:
        """A real step takes place."""

    def abandon(self) -> None:
        """Forget the calls that have left no gradient."""

    def run(self, closure: ForwardClosure, step: int) -> Any:
        raise _no_model("past()")

    def take(self) -> None:
        raise _no_model("snapshot()")

    def lend(self) -> AbstractContextManager[None]:
        raise _no_model("Reading the past weights")

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, under the same keys before the first step as after it."""
        return {}

    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], object]:
        """Check a saved state (None: start afresh), and return a function that installs it."""
        return self.abandon


def _no_model(method: str) -> RuntimeError:
    return RuntimeError(
        f"{method} needs a past model, and this wrapper keeps none. Leave memory= out, or "
        "ask the inner wrapper if that has a snapshot."
    )
