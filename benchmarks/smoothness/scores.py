"""What an embedding is good for. Each score is a percentage, from embeddings and their labels."""

import torch
import torch.nn.functional as F
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN

from retroopt import EmbeddingClassifier
from retroopt._studies.data import Split
from retroopt._studies.training import percent_wrong

SHOTS = 4


def retrieval(embedded: Split) -> dict[str, float]:
    """Each sample searches all the others."""
    names = {"mean_average_precision_at_r": "map_at_r", "precision_at_1": "precision_at_1"}
    search, cpu = CustomKNN(CosineSimilarity(), batch_size=512), torch.device("cpu")
    calculator = AccuracyCalculator(tuple(names), k="max_bin_count", knn_func=search, device=cpu)
    return {names[name]: 100 * v for name, v in calculator.get_accuracy(*embedded).items()}


def spread(embedded: Split) -> float:
    """The share of the directions' variance that lies within classes. Collapsed classes give 0."""
    points = F.normalize(embedded.inputs)
    classes = (points[embedded.labels == label] for label in embedded.labels.unique())
    within = torch.stack([own.var(0, correction=0).sum() * len(own) for own in classes]).sum()
    return 100 * float(within / (points.var(0, correction=0).sum() * len(points)))


def new_class_error(old: Split, new: Split) -> float:
    """A classifier of the old classes gets a few samples of each new one, and meets the rest."""
    new = Split(new.inputs, new.labels + old.labels.max() + 1)
    shown = torch.zeros_like(new.labels, dtype=torch.bool)
    for label in new.labels.unique():
        shown[(new.labels == label).nonzero()[:SHOTS]] = True
    classifier, rest = EmbeddingClassifier(None).fit(*old).add(*new.take(shown)), new.take(~shown)
    return percent_wrong(classifier.predict(rest.inputs), rest)
