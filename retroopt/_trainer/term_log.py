"""Average the term between two entries of the log, as the Trainer averages the loss."""

from collections.abc import Callable

from torch import Tensor


class TermLog:
    def __init__(self) -> None:
        self.steps = 0
        self._total: Tensor | None = None

    def add(self, term: Tensor) -> None:
        term = term.nan_to_num(0.0, 0.0, 0.0)  # As from a step that overflowed, and was skipped.
        self._total = term if self._total is None else self._total + term

    def entry(self, gather: Callable[[Tensor], Tensor]) -> dict[str, float]:
        if self._total is None:
            return {}
        return {"term": gather(self._total.reshape(1)).mean().item() / max(self.steps, 1)}
