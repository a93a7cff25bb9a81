"""Show the averaged weights to evaluation and saving, and leave them in the model at the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback

from retroopt._replay.layout import Layout
from retroopt._wrappers import checkpoint
from retroopt._wrappers.core import PastWrapper
from retroopt._wrappers.distill import DistillWrapper
from retroopt._wrappers.rivals import WeightAverage
from retroopt._wrappers.saved_past import load_past_weights


def average_in(optimizer: object) -> PastWrapper | None:
    """The outermost of these nested wrappers that averages the weights."""
    for wrapper in optimizer._nest() if isinstance(optimizer, PastWrapper) else ():
        is_teacher = isinstance(wrapper, DistillWrapper) and wrapper.memory is None
        if is_teacher or isinstance(wrapper, WeightAverage):
            return wrapper
    return None


class Averaging(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self._average: PastWrapper | None = None
        """Set while the model holds the weights that it trains, and not their average."""

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        while not isinstance(optimizer, PastWrapper):
            optimizer = optimizer.optimizer  # Accelerate's proxy.
        self._average = average_in(optimizer)

    def on_train_end(self, args: Any, state: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        average, self._average = self._average, None
        loaded_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if average is not None and not loaded_best:  # A checkpoint's model is an average already.
            average.eval()
            load_past_weights(model, average.state_dict())

    @contextmanager
    def shown(self) -> Iterator[None]:
        if (average := self._average) is None:
            yield
            return
        # A schedule-free optimizer moves the weights as it changes mode. That must not be undone.
        average.eval()
        self._average = None  # These blocks nest, as when evaluation is followed by a callback.
        try:
            with average.past_weights():
                yield
        finally:
            self._average = average

    def hidden_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """The live tensors that their average replaces in a saved model."""
        if self._average is None:
            return {}
        _, entry = checkpoint.detach(self._average.state_dict())
        assert entry is not None
        live = Layout(model).tensors()
        names = *entry["past"]["tensors"], *entry["past"]["frozen"]
        return {name: live[name].detach() for name in names}
