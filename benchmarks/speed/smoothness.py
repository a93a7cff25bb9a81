"""Time the graph smoothness loss, forward and backward, beside its plain formula."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import ContrastiveLoss
from torch import Tensor

from benchmarks.speed import timing
from retroopt import graph_smoothness_loss

Loss = Callable[[Tensor, Tensor], Tensor]


def on_cdist(embeddings: Tensor, labels: Tensor) -> Tensor:
    points = F.normalize(embeddings)
    differ = labels[:, None] != labels
    return ((-torch.cdist(points, points)).exp() * differ).sum() / differ.sum()


def measure(rows: int, width: int, device: torch.device, budget: float) -> dict[str, Any]:
    torch.manual_seed(0)
    embeddings = torch.randn(rows, width, device=device, requires_grad=True)
    labels = torch.randint(10, (rows,), device=device)

    def work(loss: Loss) -> None:
        torch.autograd.grad(loss(embeddings, labels), embeddings)

    ours = partial(work, graph_smoothness_loss)
    result: dict[str, Any] = {"peak_bytes": timing.peak_bytes(ours, device)}
    if rows > 10_000:  # The others would need tens of gigabytes.
        return result | {"seconds": timing.seconds(ours, device)}
    others = {"cdist": partial(work, on_cdist), "contrastive": partial(work, ContrastiveLoss())}
    times = timing.interleaved({"ours": ours} | others, device, budget)
    speedups = {name: timing.paired_ratio(times[name], times["ours"]) for name in others}
    return result | speedups | {"seconds": median(times["ours"])}
