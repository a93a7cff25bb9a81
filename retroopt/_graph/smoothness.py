"""The graph smoothness loss of Bontonou et al. (2019), and its form on a normalised graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.autocast_mode import is_autocast_available
from torch.autograd.forward_ad import unpack_dual

from retroopt import _checks
from retroopt import _torch_internals as internals
from retroopt._distributed import from_all_ranks, in_process_group
from retroopt._graph.batch_graph import BatchGraph
from retroopt._graph.edges import Edges, mined_pairs, nearest_pairs
from retroopt._graph.forms import Form, Laplacian, Total, form_of
from retroopt._graph.similarity import as_points, switch

_REDUCTIONS = ("mean", "sum")
_FIRST_ORDER_ONLY = (
    "graph_smoothness_loss has first derivatives only, through backward() or autograd.grad() "
    "without create_graph. For torch.func or higher derivatives, write the sum out in torch."
)


@internals.never_compiled
def graph_smoothness_loss(
    embeddings: Tensor,
    labels: Tensor,
    indices_tuple: Sequence[Tensor] | None = None,
    *,
    laplacian: Laplacian = "combinatorial",
    alpha: float | None = None,
    normalize: bool = True,
    neighbors: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    across_ranks: bool = False,
) -> Tensor:
    """Make the labels smooth on the graph with the weights ``exp(-alpha * ||f_i - f_j||)``.

    ``"combinatorial"`` (Bontonou et al., 2019) adds up the weights over ordered pairs of different
    classes. Classes are pushed apart, and nothing pulls one together.

    ``"random-walk"`` adds up ``-log(1 - cut_i)``, where ``cut_i`` is the share of sample ``i``'s
    weight that goes to other classes. It also draws a sample toward its nearest classmates. A
    sample that is joined to none has no term of its own, but still counts in the others'. This is
    the soft nearest neighbour loss (Frosst et al., 2019) on distances that are not squared.

    Args:
        embeddings: Of shape ``(samples, dimensions)``.
        labels: Any integers, one for each sample.
        indices_tuple: The pairs or triplets from a miner of pytorch-metric-learning. Only these
            pairs are then joined, each once and in both directions.
        laplacian: Which of the two forms.
        alpha: How fast similarity falls with distance. By default 1, and 16 for ``"random-walk"``.
        normalize: Scale each embedding to length 1 first.
        neighbors: Keep only pairs in which either is among the other's this many nearest. Do not
            train the combinatorial form with it.
        reduction: ``"sum"``, or ``"mean"``. That divides by the number of ordered pairs of
            different classes, joined or not, and for ``"random-walk"`` by the number of terms.
        across_ranks: Take pairs across the ranks of ``torch.distributed``. Under DDP, training then
            follows one process on the joined batch. Every rank must make the call.

    Example:
        Two classes at distance 1, counted in both orders, give ``2 / e``:

        >>> points, labels = torch.tensor([[0.0], [1.0]]), torch.tensor([7, -3])
        >>> graph_smoothness_loss(points, labels, normalize=False, reduction="sum")
        tensor(0.7358)

        Three points at equal distances give the two classmates a cut of a half, and so ``log 2``:

        >>> graph_smoothness_loss(torch.eye(3), torch.tensor([7, 7, -3]), laplacian="random-walk")
        tensor(0.6931)
    """
    form = form_of(laplacian)
    alpha = _checks.positive_or_none("alpha", alpha) or form.default_alpha
    neighbors = _checks.count_or_none("neighbors", neighbors)
    _checks.one_of("reduction", reduction, _REDUCTIONS)
    across_ranks = switch("across_ranks", across_ranks)
    _checks.float_tensor("embeddings", embeddings)
    if internals.in_func_transform() or unpack_dual(embeddings).tangent is not None:
        raise RuntimeError(_FIRST_ORDER_ONLY)
    if indices_tuple is not None and (neighbors or across_ranks):
        raise ValueError(
            "indices_tuple names the pairs of this batch to join, and "
            f"{'neighbors' if neighbors else 'across_ranks'}= asks for others. Leave one out."
        )
    units, lengths = as_points(embeddings.detach(), normalize)
    labels = _checks.class_labels(labels, units.shape[0]).to(units.device)

    points, own, ranks = units if alpha == 1 else units * alpha, None, 1
    if across_ranks and in_process_group():
        point_parts, label_parts = from_all_ranks([points, labels])
        start = sum(map(len, point_parts[: dist.get_rank()]))
        own, ranks = slice(start, start + len(points)), len(point_parts)
        points, labels = torch.cat(point_parts), torch.cat(label_parts)

    edges = None if indices_tuple is None else mined_pairs(indices_tuple, labels)
    if neighbors is not None:
        edges = nearest_pairs(points, neighbors)
    wanted = embeddings.requires_grad and torch.is_grad_enabled()
    total, gradient = _summed(form, points, labels, edges, wanted)

    scale = total.factor / (max(total.terms, 1) if reduction == "mean" else 1)
    if not wanted:
        return total.value * scale
    if own is not None:  # Each rank gives its own samples' share, and DDP divides by the ranks.
        gradient = gradient[own]
    if lengths is not None:  # Normalising passes on only the part across each embedding.
        along = (gradient * units).sum(1, keepdim=True)
        gradient = gradient.addcmul_(along, units, value=-1).div_(lengths)
    known = total.value, scale, gradient, scale * alpha * ranks
    loss: Tensor = _WithGradient.apply(embeddings, known)
    return loss


class GraphSmoothnessLoss(nn.Module):
    """:func:`graph_smoothness_loss` as a module, with the same options.

    It is called as pytorch-metric-learning calls its losses, so it can take the place of one in a
    training loop, with that library's miners.

    Example:
        >>> criterion = GraphSmoothnessLoss(alpha=2.0)
        >>> criterion(torch.tensor([[3.0, 0.0], [-1.0, 0.0]]), torch.tensor([0, 1]))
        tensor(0.0183)
    """

    laplacian: Laplacian = "combinatorial"  # For a module that was pickled without one.

    def __init__(
        self,
        *,
        laplacian: Laplacian = "combinatorial",
        alpha: float | None = None,
        normalize: bool = True,
        neighbors: int | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        across_ranks: bool = False,
    ) -> None:
        super().__init__()
        form = form_of(laplacian)
        self.laplacian = laplacian
        self.alpha = _checks.positive_or_none("alpha", alpha) or form.default_alpha
        self.normalize = switch("normalize", normalize)
        self.neighbors = _checks.count_or_none("neighbors", neighbors)
        self.reduction = _checks.one_of("reduction", reduction, _REDUCTIONS)
        self.across_ranks = switch("across_ranks", across_ranks)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
    ) -> Tensor:
        if labels is None:
            raise TypeError("labels are needed, also with indices_tuple. Pass one for each sample.")
        for given, own in ((ref_emb, embeddings), (ref_labels, labels)):
            if given is not None and given is not own:
                raise ValueError(
                    "ref_emb and ref_labels are not supported: the graph joins one set of samples. "
                    "Join the two sets with torch.cat, or under DDP use across_ranks=True."
                )
        return graph_smoothness_loss(embeddings, labels, indices_tuple, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        names = ("laplacian", "alpha", "normalize", "neighbors", "reduction", "across_ranks")
        return {name: getattr(self, name) for name in names}


def _summed(
    form: Form, points: Tensor, labels: Tensor, edges: Edges | None, with_gradient: bool
) -> tuple[Total, Tensor]:
    """The total and, if wanted, its gradient, whatever precision the user has set."""
    if len(points) < 2:
        return Total(points.new_zeros(()), 0), torch.zeros_like(points)
    dtype, device = points.dtype, points.device.type
    # The setting is the whole process's, so changing it here would reach other threads.
    if edges is None and _rounds_products(device):
        points = points.double()
    autocasting = is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if autocasting else nullcontext():
        graph = BatchGraph(points, labels, edges)
        value, terms, factor = form.total(graph, with_gradient)
        return Total(value.to(dtype), terms, factor), graph.gradient().to(dtype)


def _rounds_products(device: str) -> bool:
    """Whether a product of float32 matrices may be computed in TF32 or bfloat16."""
    backend = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    return device != "mps" and backend.matmul.fp32_precision not in ("none", "ieee")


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
