"""The term that goes with the class memory: a pull toward the class, and a margin."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from retroopt._terms.distillation import Distillation
from retroopt._terms.task import Activation, Task, class_dim

PULL, MARGIN = 0.5, 1.5
"""The weights of the two parts."""
ODDS = 5.0
"""The margin asks for odds of the label that are this many times higher."""


class ClassDistillation(Distillation):
    """The pull alone leaves the model unsure of new samples, and the margin makes up for that."""

    def formula(
        self, output: Tensor, past: Tensor, target: Tensor | None, activation: Activation
    ) -> Tensor:
        assert target is not None
        pull = super().formula(output, past, target, activation)
        return (PULL * pull).add(_margin(output, target), alpha=MARGIN)

    def _at_positions(
        self, task: Task, output: Tensor, past: Tensor, target: Tensor | None
    ) -> Tensor:
        """The margin takes the labels as the task loss does, or it would undo their smoothing."""
        if task.smoothing and target is not None:
            dim = class_dim(output)
            if not target.is_floating_point():
                target = one_hot(target, output.shape[dim]).movedim(-1, dim).to(past)
            target = target * (1 - task.smoothing) + task.smoothing / output.shape[dim]
        return super()._at_positions(task, output, past, target)


def _margin(output: Tensor, target: Tensor) -> Tensor:
    """What the cross-entropy would gain if the label's logit were lower by ``log(ODDS)``.

    It is bounded, so it gives up on a wrong label. It is least at a soft label, not beyond it.
    """
    if target.is_floating_point():
        target, dim = target.detach().clamp(min=0), class_dim(output)
        now = output.log_softmax(dim).where(target > 0, 0.0)
        misfit = (torch.xlogy(target, target) - target * now).sum(dim).clamp(min=0)
    else:
        misfit = cross_entropy(output, target, reduction="none")
    return ((1 - ODDS) * (-misfit).expm1()).log1p()
