"""The graph smoothness loss of Bontonou et al. (2019)."""

from collections import Counter
from contextlib import nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from retroopt import _checks
from retroopt import _torch_internals as internals
from retroopt._distributed import from_all_ranks
from retroopt._graph import pair_sums
from retroopt._graph.similarity import as_points, nearest_pairs

_REDUCTIONS = ("mean", "sum")
_FIRST_ORDER_ONLY = (
    "graph_smoothness_loss has first derivatives only, through backward() or autograd.grad() "
    "without create_graph. For torch.func or higher derivatives, write the sum out in torch."
)


@internals.never_compiled
def graph_smoothness_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    alpha: float = 1.0,
    normalize: bool = True,
    neighbors: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    across_ranks: bool = False,
) -> Tensor:
    """Make the labels smooth on the graph of the embeddings' similarities (Bontonou et al., 2019).

    It adds up ``exp(-alpha * ||f_i - f_j||)`` over ordered pairs of different classes. Classes are
    pushed apart, and nothing pulls one together.

    Args:
        embeddings: Of shape ``(samples, dimensions)``.
        labels: Any integers, one for each sample.
        alpha: How fast similarity falls with distance.
        normalize: Scale each embedding to length 1 first.
        neighbors: Keep only pairs in which either is among the other's this many nearest.
        reduction: ``"sum"``, or ``"mean"`` to divide by the number of ordered pairs of different
            classes, whether they are neighbours or not.
        across_ranks: Take pairs across the ranks of ``torch.distributed``. Under DDP, training then
            follows one process on the joined batch. Every rank must make the call.

    Example:
        Two classes at distance 1, counted in both orders, give ``2 / e``:

        >>> points, labels = torch.tensor([[0.0], [1.0]]), torch.tensor([7, -3])
        >>> graph_smoothness_loss(points, labels, normalize=False, reduction="sum")
        tensor(0.7358)
    """
    alpha = _checks.positive("alpha", alpha)
    neighbors = _checks.count_or_none("neighbors", neighbors)
    _checks.one_of("reduction", reduction, _REDUCTIONS)
    _checks.float_tensor("embeddings", embeddings)
    if internals.in_func_transform() or unpack_dual(embeddings).tangent is not None:
        raise RuntimeError(_FIRST_ORDER_ONLY)
    units, lengths = as_points(embeddings.detach(), normalize)
    labels = _checks.class_labels(labels, units.shape[0]).to(units.device)

    points, own, ranks = units if alpha == 1 else units * alpha, None, 1
    if across_ranks and dist.is_available() and dist.is_initialized():
        point_parts, label_parts = from_all_ranks([points, labels])
        start = sum(map(len, point_parts[: dist.get_rank()]))
        own, ranks = slice(start, start + len(points)), len(point_parts)
        points, labels = torch.cat(point_parts), torch.cat(label_parts)

    sizes = Counter(labels.tolist()).values()
    pairs = sum(sizes) ** 2 - sum(size**2 for size in sizes)
    wanted = embeddings.requires_grad and torch.is_grad_enabled()
    autocasting = torch.is_autocast_enabled(points.device.type)
    with torch.autocast(points.device.type, enabled=False) if autocasting else nullcontext():
        if pairs == 0:
            total, gradient = points.new_zeros(()), torch.zeros_like(points)
        elif neighbors is None:
            total, gradient = pair_sums.over_different_classes(points, labels, wanted)
        else:
            i, j = nearest_pairs(points, neighbors)
            differ, gradient = labels[i] != labels[j], torch.zeros_like(points)
            total = pair_sums.over_listed_pairs(points, i[differ], j[differ], gradient)

    scale = 2 / max(pairs, 1) if reduction == "mean" else 2  # Each pair was visited in one order.
    if not wanted:
        return total * scale
    if own is not None:  # Each rank gives its own samples' share, and DDP divides by the ranks.
        gradient = gradient[own]
    if lengths is not None:  # Normalising passes on only the part across each embedding.
        along = (gradient * units).sum(1, keepdim=True)
        gradient = gradient.addcmul_(along, units, value=-1).div_(lengths)
    loss: Tensor = _WithGradient.apply(embeddings, (total, scale, gradient, scale * alpha * ranks))
    return loss


class GraphSmoothnessLoss(nn.Module):
    """:func:`graph_smoothness_loss` as a module, with the same options.

    Example:
        >>> criterion = GraphSmoothnessLoss(alpha=2.0)
        >>> criterion(torch.tensor([[3.0, 0.0], [-1.0, 0.0]]), torch.tensor([0, 1]))
        tensor(0.0183)
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        normalize: bool = True,
        neighbors: int | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        across_ranks: bool = False,
    ) -> None:
        super().__init__()
        self.alpha = _checks.positive("alpha", alpha)
        self.normalize = normalize
        self.neighbors = _checks.count_or_none("neighbors", neighbors)
        self.reduction = _checks.one_of("reduction", reduction, _REDUCTIONS)
        self.across_ranks = across_ranks

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return graph_smoothness_loss(embeddings, labels, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        names = ("alpha", "normalize", "neighbors", "reduction", "across_ranks")
        return {name: getattr(self, name) for name in names}


class _WithGradient(torch.autograd.Function):
    """A value whose gradient in ``embeddings`` is already known. Each comes with a factor."""

    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, known: tuple[Tensor, float, Tensor, float]) -> Tensor:
        value, factor, ctx.gradient, ctx.factor = known
        return value * factor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(_FIRST_ORDER_ONLY)
        return ctx.gradient * (upstream * ctx.factor), None
