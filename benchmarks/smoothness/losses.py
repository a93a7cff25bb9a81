"""The losses that are compared. Each has one hyperparameter of its own, called ``shape``."""

from collections.abc import Callable

from pytorch_metric_learning import losses, miners, reducers
from torch import Tensor, nn

from retroopt import GraphSmoothnessLoss

CROSS_ENTROPY, COMBINATORIAL, RANDOM_WALK = "cross-entropy", "combinatorial", "random-walk"
CONTRASTIVE = "supervised contrastive"
DEFAULT_ALPHA = GraphSmoothnessLoss(laplacian="random-walk").alpha


class _MultiSimilarity(nn.Module):
    """The mean over the whole batch. The library's leaves out the samples with no mined pair."""

    def __init__(self, base: float) -> None:
        super().__init__()
        self.summed = losses.MultiSimilarityLoss(base=base, reducer=reducers.SumReducer())
        self.miner = miners.MultiSimilarityMiner()

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        total: Tensor = self.summed(embeddings, labels, self.miner(embeddings, labels))
        return total / len(labels)


LOSSES: dict[str, Callable[..., nn.Module]] = {
    CROSS_ENTROPY: lambda _: nn.CrossEntropyLoss(),
    COMBINATORIAL: lambda alpha, **more: GraphSmoothnessLoss(alpha=alpha, **more),
    RANDOM_WALK: lambda alpha, **more: GraphSmoothnessLoss(
        laplacian="random-walk", alpha=alpha, **more
    ),
    CONTRASTIVE: lambda temperature: losses.SupConLoss(temperature),
    "triplet": lambda margin: losses.TripletMarginLoss(margin),
    "multi-similarity": _MultiSimilarity,
    "NCA": lambda scale: losses.NCALoss(scale),
}
