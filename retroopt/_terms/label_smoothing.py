"""Label smoothing as a term: the smoothed cross-entropy less the plain one."""

from torch import Tensor

from retroopt import _checks
from retroopt._settings import Setting
from retroopt._terms.task import Activation, class_dim
from retroopt._terms.term import Term


class Smoothing(Term):
    """The two losses share their log-partition, so what is left is linear in the logits."""

    name = "label smoothing"
    needs_target = True
    smoothing = Setting(_checks.fraction)

    def needs_past(self) -> bool:
        return False

    def formula(
        self, output: Tensor, past: Tensor, target: Tensor | None, activation: Activation
    ) -> Tensor:
        assert target is not None
        if activation == "identity":
            raise ValueError("Label smoothing needs classes, and this task has none. Leave it out.")
        possible = ~output.isneginf()  # A class that is masked out gets no share.
        logits, dim = output.where(possible, 0.0), class_dim(output)
        if activation == "sigmoid":
            return self.smoothing * (target - 0.5) * logits
        mean = logits.sum(dim, keepdim=True) / possible.sum(dim, keepdim=True).clamp(min=1)
        if target.is_floating_point():
            return self.smoothing * (target * (logits - mean)).sum(dim)
        return self.smoothing * (logits.gather(dim, target.unsqueeze(dim)) - mean).squeeze(dim)
