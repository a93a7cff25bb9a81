"""How good a model's outputs are. Lower is better in every score."""

import torch.nn.functional as F
from torch import Tensor


def scores(output: Tensor, labels: Tensor) -> dict[str, float]:
    """The error is the percentage wrong, or for regression the mean squared error."""
    if labels.is_floating_point():
        return {"error": F.mse_loss(output, labels).item()}
    wrong = (output.argmax(1) != labels).double().mean().item()
    return {"error": 100 * wrong, "nll": F.cross_entropy(output, labels).item()}
