"""What all terms share: read a batch, apply a formula, reduce."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from retroopt import _checks
from retroopt import _torch_internals as internals
from retroopt._settings import Configurable, Setting
from retroopt._terms import chunks
from retroopt._terms.task import ACTIVATIONS, Activation, Task, positions, read_task


class Term(Configurable):
    """A new term gives its ``name`` in checkpoints, its own settings and a :meth:`formula`."""

    name = "plain"
    needs_target = False
    weight = Setting(_checks.non_negative, adjustable=True)
    activation = Setting[Activation | None](partial(_checks.one_of, choices=ACTIVATIONS))

    def formula(
        self, output: Tensor, past: Tensor, target: Tensor | None, activation: Activation
    ) -> Tensor:
        """The term at each position, from raw outputs in at least single precision."""
        raise NotImplementedError

    def needs_past(self) -> bool:
        return True

    def read(self, output: Tensor, target: Tensor | None, **options: Any) -> Task:
        options["activation"] = options.get("activation") or self.activation
        return read_task(output, target, **options, needs_target=self.needs_target)

    def evaluate(
        self, output: Tensor, past: Tensor, task: Task, trust: Tensor | None = None
    ) -> Tensor:
        """The weighted, reduced term. ``trust`` scales all samples or each, and all still count."""
        _checks.float_tensor("The past output", past)
        if past.shape != output.shape or past.device != output.device:
            raise ValueError(
                f"The past output has shape {tuple(past.shape)} on {past.device}, but output has "
                f"shape {tuple(output.shape)} on {output.device}. Compute both in the same way, on "
                "the same batch. If the output differs in eval mode, pass past_mode='train'."
            )
        formula, target, counted = partial(self._at_positions, task), task.target, task.counted
        large = output.ndim > 1 and output.numel() > chunks.LARGE
        if large and not (getattr(target, "requires_grad", False) or internals.in_func_transform()):
            values = chunks.evaluate(formula, output, past.detach(), target)
        else:
            values = formula(output, past.detach(), target)

        if trust is not None:
            values = values * (trust if trust.ndim in (0, values.ndim) else trust[:, None])
        if counted is not None:
            values = values.where(counted, 0.0)
        if task.weights is not None:
            values = values * (weights := task.weights.detach().to(values).expand_as(values))
        if task.reduction != "mean":
            return (values if task.reduction == "none" else values.sum()) * self.weight
        if task.weights is not None and task.mean_over_weights:
            total = (weights if counted is None else weights * counted).sum()
        elif counted is not None:
            total = counted.sum()
        else:
            return values.sum() * (self.weight / max(values.numel(), 1))
        return values.sum() * self.weight / total.where(total > 0, 1)

    def _at_positions(
        self, task: Task, output: Tensor, past: Tensor, target: Tensor | None
    ) -> Tensor:
        dtype = _checks.working_dtype(output)
        output, past = output.to(dtype), past.to(dtype)
        if task.probabilities:
            output, past = (x.logit(torch.finfo(dtype).eps) for x in (output, past))
        if target is not None and target.is_floating_point():
            target = target.to(dtype)
        return self.formula(output, past, target, task.activation)


def zero(output: Tensor, task: Task) -> Tensor:
    """A term that is off. It is not tied to the model, so it cannot change a gradient."""
    shape = positions(output, task.activation) if task.reduction == "none" else ()
    leaf = output.new_zeros(shape, dtype=_checks.working_dtype(output), requires_grad=True)
    return leaf.clone()  # A leaf would refuse +=.
