"""The losses that are compared. Each has one hyperparameter of its own, called ``shape``."""

from collections.abc import Callable

from pytorch_metric_learning import losses, miners
from torch import nn

from retroopt import GraphSmoothnessLoss

CROSS_ENTROPY, COMBINATORIAL, RANDOM_WALK = "cross-entropy", "combinatorial", "random-walk"
CONTRASTIVE = "supervised contrastive"
DEFAULT_ALPHA = GraphSmoothnessLoss(laplacian="random-walk").alpha

LOSSES: dict[str, Callable[..., nn.Module]] = {
    CROSS_ENTROPY: lambda _: nn.CrossEntropyLoss(),
    COMBINATORIAL: lambda alpha, **more: GraphSmoothnessLoss(alpha=alpha, **more),
    RANDOM_WALK: lambda alpha, **more: GraphSmoothnessLoss(
        laplacian="random-walk", alpha=alpha, **more
    ),
    CONTRASTIVE: lambda temperature: losses.SupConLoss(temperature),
    "triplet": lambda margin: losses.TripletMarginLoss(margin),
    "multi-similarity": lambda base: losses.MultipleLosses(
        [losses.MultiSimilarityLoss(base=base)], [miners.MultiSimilarityMiner()]
    ),
    "NCA": lambda scale: losses.NCALoss(scale),
}
