"""Learn how the task loss counts and weighs positions, by watching it run."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from retroopt._torch_internals import version

Criterion = Callable[[Tensor, Tensor], Tensor]

_WEIGH_CLASSES = (F.cross_entropy, F.nll_loss, F.multi_margin_loss)
_SUM, _ADD = (torch.sum, Tensor.sum), (torch.add, Tensor.add, Tensor.add_)


class TaskLoss(TorchFunctionMode):
    """One call of a criterion.

    Modules, partials and lambdas all end in a loss of ``torch.nn.functional``, whose arguments are
    read as they pass. Of a loss written by hand, only an ``ignore_index`` can be known.
    """

    def __init__(self, criterion: Criterion, output: Tensor, target: Tensor | None) -> None:
        if not callable(criterion) or target is None:
            raise TypeError(
                "criterion must be the task loss, such as F.cross_entropy, and come with its "
                f"target, got {criterion!r}."
            )
        self._criterion, self._output, self._target = criterion, output, target
        self.options: dict[str, Any] = {}
        self._follow(getattr(criterion, "keywords", {}).get("ignore_index"))
        self._follow(getattr(criterion, "ignore_index", None))
        self._call: tuple[Any, tuple[Any, ...], dict[str, Any]] = (None, (None, None), {})
        self._unscaled: list[tuple[Tensor, int, str]] = []
        """torch's loss, and what sums it or adds to it, each with its version and reduction."""
        self.is_known = False
        """Whether the criterion is torch's loss and no more, so that it masks nothing unseen."""

    def run(self) -> Tensor:
        with self:
            value = self._criterion(self._output, self._target)
        if (reduction := self._reduction_of(value)) in ("sum", "none"):
            self.options["reduction"] = reduction
        if reduction and value is self._unscaled[0][0]:
            self.is_known = self.takes_output_as_is and self._call[1][1] is self._target
        return value

    @torch.no_grad()
    def rehearse(self) -> None:
        """Run it beside the caller's own call. A loss that keeps counts must not count twice."""
        module = self._criterion
        if isinstance(module, nn.Module) and not type(module).__module__.startswith("torch."):
            copies = {name: buffer.clone() for name, buffer in module.named_buffers()}
            self._criterion = lambda *batch: torch.func.functional_call(module, copies, batch)
        self.run()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        adds_to_sum = func in _ADD and "sum" in map(self._reduction_of, args)
        result = func(*args, **(kwargs or {}))
        if kwargs and "reduction" in kwargs and len(args) > 1:
            if self._call[0] is None and args[0].numel() == self._output.numel():
                self._call = func, args, kwargs
                self._follow(kwargs.get("ignore_index"))
                self._keep(result, kwargs["reduction"])
        elif func in _SUM and self._reduction_of(args[0]) == "none":
            self._keep(result, "none" if result.ndim else "sum")
        elif adds_to_sum:
            self._keep(result, "sum")
        return result

    def _keep(self, result: Tensor, reduction: str) -> None:
        self._unscaled.append((result, _version(result), reduction))

    def _reduction_of(self, value: object) -> str | None:
        same = (kind for x, was, kind in self._unscaled if x is value and _version(x) == was)
        return next(same, None)

    def _follow(self, ignore_index: object) -> None:
        if isinstance(ignore_index, int):
            self.options["ignore_index"] = ignore_index

    @property
    def takes_output_as_is(self) -> bool:
        return self._call[1][0] is self._output

    @property
    def takes_probabilities(self) -> bool:
        func, (given, *_), _ = self._call
        same = func is F.binary_cross_entropy and given.data_ptr() == self._output.data_ptr()
        return bool(same)

    @property
    def smoothing(self) -> float:
        return float(self._call[2].get("label_smoothing", 0))

    def weights(self, labels: Tensor) -> tuple[Tensor | None, bool]:
        """The weight of each position or element, and whether a mean divides by their sum."""
        func, (given, target, *_), arguments = self._call
        weight, positive = arguments.get("weight"), arguments.get("pos_weight")
        if weight is None and positive is None:
            return None, False
        own_mean = arguments["reduction"] == "mean"
        if func in _WEIGH_CLASSES and weight is not None:
            if labels.is_floating_point():
                return labels.movedim(min(1, labels.ndim - 1), -1).mul(weight).sum(-1), False
            return weight[labels], own_mean and func is not F.multi_margin_loss
        output = self._output
        reshaped = given.data_ptr() == output.data_ptr() and given.is_contiguous()
        if not (reshaped or given.ndim == 1 or given.squeeze().shape == output.squeeze().shape):
            raise ValueError(
                f"criterion weighs values of shape {tuple(given.shape)}, which the term cannot "
                f"match to an output of shape {tuple(output.shape)}. Give the output and the "
                "target that shape beforehand."
            )
        weights = torch.ones_like(given) if weight is None else weight.expand_as(given)
        if positive is not None:
            weights = weights * (1 + (positive - 1) * target)
        return weights.reshape(output.shape), own_mean and func in (F.mse_loss, F.l1_loss)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)
