"""From a trained embedding to predictions."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from retroopt import _checks
from retroopt._graph.estimators import Estimator, estimator_of
from retroopt._graph.similarity import as_points, switch

Samples = Tensor | Iterable[Any]

_BATCH = 256


class Neighbors(NamedTuple):
    """One row for each input, nearest first. ``indices`` count the samples as they were learned."""

    distances: Tensor
    indices: Tensor
    labels: Tensor


class EmbeddingClassifier:
    """Classify by the labelled samples nearby in a model's embedding.

    Samples are given as a tensor, or as a loader of ``(inputs, labels)``. The model runs in eval
    mode, without gradient. Results are on the CPU.

    Args:
        model: The embedding. None if the inputs are embeddings already.
        kind: ``"10-nn"`` for a vote of the ten nearest samples, or any other number, or ``"svc"``
            for a support vector machine with an RBF kernel. A class with fewer samples than there
            are votes could never fill them. So where the nearest sample is of such a class, only
            as many vote as that class has samples, each weighted by its inverse distance. For
            ``"svc"``, a class with under ten samples weighs as much as the largest class.
        normalize: As it was in the loss.

    Example:
        >>> points = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> classifier = EmbeddingClassifier(None, "1-nn").fit(points, torch.tensor([3, 5]))
        >>> classifier.predict(torch.tensor([[0.1, 0.9]]))
        tensor([5])
    """

    def __init__(
        self, model: nn.Module | None, kind: str = "10-nn", *, normalize: bool = True
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module or None, got {model!r:.80}.")
        estimator_of(kind)
        self.model, self.kind, self.normalize = model, kind, switch("normalize", normalize)
        self._estimator: Estimator | None = None

    @property
    def classes(self) -> Tensor:
        """The known labels in rising order, as in the columns of :meth:`predict_proba`."""
        return torch.tensor(self._fitted().classes)

    def fit(self, inputs: Samples, labels: Tensor | None = None) -> Self:
        """Learn these samples, and forget any earlier ones."""
        return self._learn(None, inputs, labels)

    def add(self, inputs: Samples, labels: Tensor | None = None) -> Self:
        """Learn more samples, of old or new classes. The model is not retrained."""
        return self._learn(self._estimator, inputs, labels)

    def predict(self, inputs: Samples) -> Tensor:
        """The predicted labels."""
        estimator, points = self._fitted(), self._queries(inputs)
        if len(points) == 0:
            return torch.zeros(0, dtype=torch.int64)
        return torch.from_numpy(estimator.predict(points.numpy()))

    def predict_proba(self, inputs: Samples) -> Tensor:
        """The probability of each of :attr:`classes`: its share of the vote.

        For ``"svc"`` the first call calibrates the machine's scores by cross-validation, and near
        a boundary the likeliest class may then differ from the predicted one. It needs two samples
        of each class.
        """
        estimator, points = self._fitted(), self._queries(inputs)
        if len(points) == 0:
            return torch.zeros(0, len(estimator.classes))
        return torch.from_numpy(estimator.probabilities(points.numpy())).float()

    def kneighbors(self, inputs: Samples, count: int | None = None) -> Neighbors:
        """The nearest known samples: by default as many as ``kind`` says, and ten for ``"svc"``."""
        estimator, count = self._fitted(), _checks.count_or_none("count", count)
        if count is not None and count > len(estimator.labels):
            raise ValueError(
                f"count is {count}, but only {len(estimator.labels)} samples are known. Ask for "
                "fewer, or add() more."
            )
        points, count = self._queries(inputs), count or estimator.search.n_neighbors
        if len(points) == 0:
            return Neighbors(torch.zeros(0, count), *torch.zeros(2, 0, count, dtype=torch.int64))
        distances, indices = estimator.search.kneighbors(points.numpy(), count)
        found = map(torch.from_numpy, (indices, estimator.labels[indices]))
        return Neighbors(torch.from_numpy(distances).float(), *found)

    def _fitted(self) -> Estimator:
        if self._estimator is None:
            raise RuntimeError("The classifier knows no samples yet. Call fit() first.")
        return self._estimator

    def _queries(self, inputs: Samples) -> Tensor:
        parts = [self._embed(batch) for batch, _ in _batches(inputs, None)]
        return torch.cat(parts) if parts else torch.zeros(0, 0)

    def _learn(self, earlier: Estimator | None, inputs: Samples, labels: Tensor | None) -> Self:
        known = []
        if earlier is not None:
            known.append((torch.from_numpy(earlier.points), torch.from_numpy(earlier.labels)))
        for batch, classes in _batches(inputs, labels):
            if classes is None:
                raise TypeError("labels are missing. Pass them, or a loader of (inputs, labels).")
            classes = _checks.class_labels(classes, len(batch)).to("cpu", copy=True)
            known.append((self._embed(batch), classes))
        if not any(len(classes) for _, classes in known):
            raise ValueError("inputs is empty. Pass at least one labelled sample.")
        if len(widths := {points.shape[1] for points, _ in known}) > 1:
            raise ValueError(
                f"The embeddings have {' and '.join(map(str, sorted(widths)))} dimensions. After "
                "a change of model, call fit() with all the samples."
            )
        points, targets = (torch.cat(parts).numpy() for parts in zip(*known, strict=True))
        self._estimator = estimator_of(self.kind)(points, targets)
        return self

    @torch.no_grad()
    def _embed(self, batch: Tensor) -> Tensor:
        if self.model is not None:
            modes = [(module, module.training) for module in self.model.modules()]
            try:
                batch = self.model.eval()(batch.to(next(self.model.parameters(), batch).device))
            finally:
                for module, training in modes:
                    module.train(training)
        return as_points(batch, self.normalize)[0].detach().to("cpu", copy=True)


def _batches(inputs: Samples, labels: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    if isinstance(inputs, Tensor):
        if labels is not None:
            _checks.class_labels(labels, len(inputs))
        for start in range(0, max(len(inputs), 1), _BATCH):
            rows = slice(start, start + _BATCH)
            yield inputs[rows], None if labels is None else labels[rows]
        return
    for batch in inputs:
        first, *rest = batch if isinstance(batch, list | tuple) else [batch]
        if labels is not None or not isinstance(first, Tensor):
            raise TypeError(
                f"inputs must be a tensor, or a loader that brings its own labels, got "
                f"{type(inputs).__name__} of {type(first).__name__}. Use torch.as_tensor."
            )
        yield first, rest[0] if rest else None
