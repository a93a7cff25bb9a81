"""The retrospective loss of Jandial et al. (KDD 2020)."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from retroopt import _checks
from retroopt._settings import Setting
from retroopt._terms.task import IGNORE_INDEX, Activation, Reduction, class_dim
from retroopt._terms.term import Term

Norm = Literal["l1", "l2"]


def retrospective_loss(
    output: Tensor,
    past_output: Tensor,
    target: Tensor,
    *,
    kappa: float = 2.0,
    norm: Norm | None = "l1",
    activation: Activation | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Push the output toward the target and away from its past (Eq. 1 of Jandial et al., 2020).

    ``(kappa + 1) * d(g, y) - kappa * d(g, g_past)``, where ``g`` is ``activation(output)``.

    Args:
        output: The model's raw output, such as logits.
        past_output: A past model's raw output on the same batch. It gets no gradient.
        target: Class indices with the shapes of ``F.cross_entropy``, or values of the output's
            own shape.
        kappa: The strength of the push away from the past.
        norm: ``"l1"``, or ``"l2"`` for the squared distance of the paper's Eq. 8. None is L1
            under softmax, and otherwise the squared distance.
        activation: ``"softmax"``, ``"sigmoid"`` or ``"identity"``. Class indices imply softmax;
            any other target needs it stated.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. Softmax first sums over the classes.
        ignore_index: Positions with this class index or sigmoid target do not count.

    Example:
        One unit from the target and three from the past gives ``3 * 1 - 2 * 3``:

        >>> now, past, target = torch.tensor([3.0]), torch.tensor([0.0]), torch.tensor([4.0])
        >>> retrospective_loss(now, past, target, activation="identity")
        tensor(-3.)
    """
    term = Retrospective(weight=1.0, activation=activation, kappa=kappa, norm=norm)
    task = term.read(output, target, reduction=reduction, ignore_index=ignore_index)
    return term.evaluate(output, past_output, task)


class Retrospective(Term):
    name, needs_target = "retrospective", True
    kappa = Setting(_checks.non_negative, adjustable=True)
    norm = Setting[Norm | None](partial(_checks.one_of, choices=(None, "l1", "l2")))

    def needs_past(self) -> bool:
        return self.kappa > 0

    def formula(
        self, output: Tensor, past: Tensor, target: Tensor | None, activation: Activation
    ) -> Tensor:
        assert target is not None
        # L1 draws a regression or a probability toward the median target, away from the mean.
        l1 = self.norm == "l1" or (self.norm is None and activation == "softmax")
        kappa, distance = self.kappa, Tensor.abs if l1 else Tensor.square
        if activation != "softmax":
            if activation == "sigmoid":
                output, past = output.sigmoid(), past.sigmoid()
            return (kappa + 1) * distance(output - target) - kappa * distance(output - past)

        dim = class_dim(output)
        now = output.softmax(dim)
        from_past = distance(now - past.softmax(dim)).sum(dim)
        if target.is_floating_point():
            return (kappa + 1) * distance(now - target).sum(dim) - kappa * from_past

        # Probabilities sum to 1, so the distance to a one-hot y needs no one-hot tensor:
        # |p - y| = 2 - 2 p_y, and |p - y|^2 = |p|^2 + 1 - 2 p_y.
        at_label = now.gather(dim, target.unsqueeze(dim)).squeeze(dim)
        from_target = torch.rsub(at_label, 2 if l1 else now.square().sum(dim) + 1, alpha=2)
        return ((kappa + 1) * from_target).sub(from_past, alpha=kappa)
