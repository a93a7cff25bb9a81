"""The paper's settings as arms, and two variants of its term."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from retroopt import DEFAULT_ARMS, Arm, RetroWrapper

LABEL_SMOOTHING = 0.1


class Schedule(NamedTuple):
    """The paper's settings for one row of its tables."""

    steps: int
    period: int = 50
    warmup_share: float = 0.0
    kappa: float = 2.0
    norm: str = "l1"
    """Always stated, since the wrapper's default is another for regression and sigmoid outputs."""


class Clamped(RetroWrapper):
    """Drops the term in a batch where it is negative."""

    def loss(self, *arguments: Any, **options: Any) -> Tensor:
        term = super().loss(*arguments, **options)
        return term * (term.mean(-1, keepdim=True) >= 0)  # In a stack, each row is a batch.


class Present(RetroWrapper):
    """Has no past: it pushes away from what the present weights give in ``past_mode``."""

    def loss(self, *arguments: Any, **options: Any) -> Tensor:
        self.snapshot()
        return super().loss(*arguments, **options)


def planned_arm(classes: int | None) -> str:
    """The one arm that a verdict rests on.

    The paper does not say whether its norm sums over the classes, as Eq. 1 reads, or takes their
    mean, as ``nn.L1Loss`` does. The sum wrecked its classifiers in the pilot runs.
    """
    return "paper, mean" if classes and classes > 1 else "paper, sum"


def paper_arms(paper: Schedule, classes: int | None) -> dict[str, Arm]:
    """Every arm that ``--arms`` can name. ``classes`` is None for regression."""
    weight, warmup = 1 / (classes or 1), round(paper.warmup_share * paper.steps)
    settings: dict[str, Any] = {"kappa": paper.kappa, "period": paper.period, "norm": paper.norm}
    settings |= {"weight": weight, "warmup": warmup}

    def term(wrapper: type[RetroWrapper] = RetroWrapper, **changes: Any) -> Arm:
        return Arm(partial(wrapper, **settings | changes))

    arms = {
        planned_arm(classes): term(),
        "paper, sum": term(weight=1.0),
        "paper, control": term(kappa=0.0, weight=weight * (paper.kappa + 1)),
        "paper, present": term(Present, period=None),
        "paper, clamped": term(Clamped),
        "retrospective": Arm(DEFAULT_ARMS["retrospective"]),
        "distillation": Arm(DEFAULT_ARMS["distillation"]),
    }
    if classes:
        arms["label smoothing"] = Arm(arguments={"label_smoothing": LABEL_SMOOTHING})
    return arms
