"""Learn how the task loss counts and weighs positions, by watching it run."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Criterion = Callable[[Tensor, Tensor], Tensor]

_WEIGH_CLASSES = (F.cross_entropy, F.nll_loss, F.multi_margin_loss)


class TaskLoss(TorchFunctionMode):
    """One call of a criterion.

    Modules, partials and lambdas all end in a loss of ``torch.nn.functional``, whose arguments are
    read as they pass. Of a loss written by hand, only its attributes can be known.
    """

    def __init__(self, criterion: Criterion, output: Tensor, target: Tensor | None) -> None:
        if not callable(criterion) or target is None:
            raise TypeError(
                "criterion must be the task loss, such as F.cross_entropy, and come with its "
                f"target, got {criterion!r}."
            )
        self._criterion, self._output, self._target = criterion, output, target
        stated = getattr(criterion, "keywords", None) or getattr(criterion, "__dict__", {})
        self.options = _term_options(stated)
        self._call: tuple[Any, tuple[Any, ...], dict[str, Any]] = (None, (None, None), {})
        self._last: tuple[object, dict[str, Any]] = (None, {})
        self.is_known = False
        """Whether the criterion is torch's loss and no more, so that it masks nothing unseen."""

    def run(self) -> Tensor:
        with self:
            value = self._criterion(self._output, self._target)
        result, arguments = self._last
        if value is result:  # Otherwise it was reduced again, as in `sum / len(y)`.
            self.options |= _term_options({"reduction": arguments["reduction"]})
            self.is_known = self.takes_output_as_is and self._call[1][1] is self._target
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs or "reduction" not in kwargs:
            return func(*args, **(kwargs or {}))
        if self._call[0] is None and len(args) > 1 and args[0].numel() == self._output.numel():
            self._call = func, args, kwargs
            self.options |= _term_options({"ignore_index": kwargs.get("ignore_index")})
        self._last = func(*args, **kwargs), kwargs
        return self._last[0]

    @property
    def takes_output_as_is(self) -> bool:
        return self._call[1][0] is self._output

    @property
    def takes_probabilities(self) -> bool:
        func, (given, *_), _ = self._call
        same = func is F.binary_cross_entropy and given.data_ptr() == self._output.data_ptr()
        return bool(same)

    def weights(self, labels: Tensor) -> tuple[Tensor | None, bool]:
        """The weight of each position or element, and whether a mean divides by their sum."""
        func, (given, *_), arguments = self._call
        weight, positive = arguments.get("weight"), arguments.get("pos_weight")
        if weight is None and positive is None:
            return None, False
        if func in _WEIGH_CLASSES and weight is not None:
            if labels.is_floating_point():
                return labels.movedim(min(1, labels.ndim - 1), -1).mul(weight).sum(-1), False
            return weight[labels], func is not F.multi_margin_loss
        if given.squeeze().shape != labels.squeeze().shape:
            raise ValueError(
                f"criterion weighs values of shape {tuple(given.shape)}, which the term cannot "
                f"match to a target of shape {tuple(labels.shape)}. Give the output and the target "
                "that shape beforehand."
            )
        weights = torch.ones_like(given) if weight is None else weight.expand_as(given)
        if positive is not None:
            weights = weights * (1 + (positive - 1) * labels.reshape(given.shape))
        return weights.reshape(labels.shape), func in (F.mse_loss, F.l1_loss)


def _term_options(arguments: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if isinstance(arguments.get("ignore_index"), int):
        options["ignore_index"] = arguments["ignore_index"]
    if arguments.get("reduction") in ("sum", "none"):
        options["reduction"] = arguments["reduction"]
    return options
