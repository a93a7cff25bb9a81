"""Time both graph smoothness losses, forward and backward, beside their plain formulas."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import SupConLoss
from torch import Tensor

from benchmarks.smoothness.losses import DEFAULT_ALPHA
from benchmarks.speed import timing
from retroopt import GraphSmoothnessLoss

Loss = Callable[[Tensor, Tensor], Tensor]


def _combinatorial(embeddings: Tensor, labels: Tensor) -> Tensor:
    points = F.normalize(embeddings)
    differ = labels[:, None] != labels
    return ((-torch.cdist(points, points)).exp() * differ).sum() / differ.sum()


def _random_walk(embeddings: Tensor, labels: Tensor) -> Tensor:
    """For a batch in which every sample has kin."""
    points = F.normalize(embeddings)
    shares = (-DEFAULT_ALPHA * torch.cdist(points, points)).fill_diagonal_(-torch.inf).softmax(1)
    return -(shares * (labels[:, None] == labels)).sum(1).log().mean()


ON_CDIST: dict[Any, Loss] = {"combinatorial": _combinatorial, "random-walk": _random_walk}


def measure(rows: int, width: int, device: torch.device, budget: float) -> dict[str, Any]:
    """For each form: its time, its peak memory, and how many times as fast as the others it is."""
    torch.manual_seed(0)
    embeddings = torch.randn(rows, width, device=device, requires_grad=True)
    labels = torch.randperm(rows, device=device) % 10

    def work(loss: Loss) -> None:
        torch.autograd.grad(loss(embeddings, labels), embeddings)

    ours = {form: partial(work, GraphSmoothnessLoss(laplacian=form)) for form in ON_CDIST}
    if rows > 10_000:  # The others would need tens of gigabytes.
        return {form: _once(own, device) for form, own in ours.items()}
    others = {f"cdist {form}": partial(work, loss) for form, loss in ON_CDIST.items()}
    times = timing.interleaved(
        ours | others | {"supcon": partial(work, SupConLoss())}, device, budget
    )
    return {
        form: {
            "seconds": median(times[form]),
            "peak_bytes": timing.peak_bytes(own, device),
            "cdist": timing.paired_ratio(times[f"cdist {form}"], times[form]),
            "supcon": timing.paired_ratio(times["supcon"], times[form]),
        }
        for form, own in ours.items()
    }


def _once(work: Callable[[], None], device: torch.device) -> dict[str, Any]:
    """One long call gives both figures, so its time includes the profiler's."""
    seconds: list[float] = []
    peak = timing.peak_bytes(lambda: seconds.append(timing.seconds(work, device)), device)
    return {"seconds": seconds[0], "peak_bytes": peak}
