"""The distillation loss, with the model's own past as the teacher."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, threshold

from retroopt import _checks
from retroopt._settings import Setting
from retroopt._terms.task import IGNORE_INDEX, Activation, Reduction, Task, class_dim
from retroopt._terms.term import Term

AGREEMENT_FLOOR = 0.2
"""A disagreement well below this costs little, so the term does not drive outputs to certainty."""
_LEAST = -1e30


def distillation_loss(
    output: Tensor,
    past_output: Tensor,
    target: Tensor | None = None,
    *,
    temperature: float = 3.0,
    tolerance: float | None = None,
    agreement: float = 0.0,
    activation: Activation | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Pull the output toward its past (the loss of Hinton et al., 2015).

    ``T**2 * KL(softmax(past / T) || softmax(output / T))``. Under ``"sigmoid"`` it is the same
    divergence between two-class distributions, and under ``"identity"`` the squared distance.

    Args:
        output: The model's raw output, such as logits.
        past_output: The teacher's raw output on the same batch. It gets no gradient.
        target: Marks ignored positions and tells the kind of task.
        temperature: ``T`` above. It has no part under ``"identity"``.
        tolerance: Distrust a stale past. Each position's divergence ``d`` becomes
            ``tolerance * log(1 + d / tolerance)``, and a sigmoid, two-class or identity output
            is never pulled away from its target.
        agreement: For wrong labels. The weight of a second term, after Liu et al. (2020), that
            holds the output to the class that the past favours.
        activation: ``"softmax"``, ``"sigmoid"`` or ``"identity"``. Class indices imply softmax;
            any other target, or none, needs it stated.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. Softmax first sums over the classes.
        ignore_index: Positions with this class index or sigmoid target do not count.

    Example:
        A certain teacher and an undecided student are ``log(2)`` apart:

        >>> import torch
        >>> now, past = torch.tensor([[0.0, 0.0]]), torch.tensor([[50.0, 0.0]])
        >>> distillation_loss(now, past, temperature=1.0, activation="softmax")
        tensor(0.6931)
    """
    settings = {"temperature": temperature, "tolerance": tolerance, "agreement": agreement}
    term = Distillation(weight=1.0, activation=activation, **settings)
    task = term.read(output, target, reduction=reduction, ignore_index=ignore_index)
    return term.evaluate(output, past_output, task)


class Distillation(Term):
    name = "distillation"
    temperature = Setting(_checks.positive, adjustable=True)
    tolerance = Setting(_checks.positive_or_none, adjustable=True)
    agreement = Setting(_checks.non_negative, adjustable=True)

    def read(self, output: Tensor, target: Tensor | None, **options: Any) -> Task:
        task = super().read(output, target, **options)
        if self.agreement and task.activation == "identity":
            raise ValueError(
                f"agreement={self.agreement!r} compares class probabilities, and under "
                "activation='identity' there are none. Leave it out."
            )
        return task

    def formula(
        self, output: Tensor, past: Tensor, target: Tensor | None, activation: Activation
    ) -> Tensor:
        teacher, tolerance = past, self.tolerance
        if tolerance and target is not None:
            if activation != "softmax":
                teacher = _on_the_way(past, output, target.detach(), activation)
            elif output.shape[class_dim(output)] == 2:
                return Distillation.formula(self, *_as_one_logit(output, past, target), "sigmoid")
        values = _divergence(self.temperature, output, teacher, activation)
        if tolerance:
            # Rounding can leave a divergence below zero, by more than a tiny tolerance.
            values = tolerance * (values / tolerance).clamp(min=-0.5).log1p()
        if self.agreement:
            disagreement = _disagreement(output, past, activation)
            values = values + self.agreement * (disagreement / AGREEMENT_FLOOR).log1p()
        return values


def _as_one_logit(output: Tensor, past: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A softmax over two classes is the sigmoid of their difference."""
    dim = class_dim(output)
    # A class masked out with -inf must leave a finite difference.
    now, before = (x.diff(dim=dim).squeeze(dim).clamp(_LEAST, -_LEAST) for x in (output, past))
    return now, before, target.select(dim, 1) if target.is_floating_point() else target.to(now)


def _on_the_way(past: Tensor, output: Tensor, target: Tensor, activation: Activation) -> Tensor:
    """The past, clamped to lie between the output and the target."""
    goal = target.clamp(0, 1).logit() if activation == "sigmoid" else target
    return past.clamp(output.minimum(goal), output.maximum(goal))


def _divergence(temperature: float, output: Tensor, past: Tensor, activation: Activation) -> Tensor:
    if activation == "identity":
        return (output - past).square()

    output, past = output / temperature, past / temperature
    if activation == "sigmoid":
        teacher = past.sigmoid()
        cross_entropy = binary_cross_entropy_with_logits(output, teacher, reduction="none")
        entropy = binary_cross_entropy_with_logits(past, teacher, reduction="none")
        return temperature**2 * (cross_entropy - entropy)

    dim = class_dim(output)
    # A class masked out with a logit of -inf has no mass, and must add 0 rather than NaN.
    now, before = (threshold(x.log_softmax(dim), _LEAST, _LEAST) for x in (output, past))
    negated = (past.softmax(dim) * (now - before)).sum(dim)
    # One that is masked only in the output is infinitely far off, which the floor must not hide.
    return -(temperature**2) * threshold(negated, -(abs(_LEAST) ** 0.5), -torch.inf)


def _disagreement(output: Tensor, past: Tensor, activation: Activation) -> Tensor:
    """The chance that a class drawn from the output differs from one drawn from the past."""
    if activation == "sigmoid":
        now, before = output.sigmoid(), past.sigmoid()
        return now + before - 2 * now * before
    dim = class_dim(output)
    return 1 - (output.softmax(dim) * past.softmax(dim)).sum(dim)
