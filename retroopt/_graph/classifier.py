"""From a trained embedding to predictions."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import torch
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from torch import Tensor, nn

from retroopt import _checks
from retroopt._graph.similarity import as_points

Kind = Literal["1-nn", "10-nn", "svc"]
Samples = Tensor | Iterable[Any]

_BATCH = 256


class EmbeddingClassifier:
    """Classify by the labelled samples nearby in a model's embedding.

    Samples are given as a tensor, or as a loader of ``(inputs, labels)``. The model runs in eval
    mode, without gradient.

    Args:
        model: The embedding. None if the inputs are embeddings already.
        kind: ``"1-nn"``, ``"10-nn"``, or ``"svc"`` for a support vector machine with an RBF kernel.
        normalize: As it was in the loss.

    Example:
        >>> points = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> classifier = EmbeddingClassifier(None, "1-nn").fit(points, torch.tensor([3, 5]))
        >>> classifier.predict(torch.tensor([[0.1, 0.9]]))
        tensor([5])
    """

    def __init__(
        self, model: nn.Module | None, kind: Kind = "10-nn", *, normalize: bool = True
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module or None, got {model!r:.80}.")
        self.model, self.normalize = model, normalize
        self.kind = _checks.one_of("kind", kind, ("1-nn", "10-nn", "svc"))
        self._known: list[tuple[Tensor, Tensor]] = []
        self._estimator: Any = None

    def fit(self, inputs: Samples, labels: Tensor | None = None) -> Self:
        """Learn these samples, and forget any earlier ones."""
        return self._learn([], inputs, labels)

    def add(self, inputs: Samples, labels: Tensor | None = None) -> Self:
        """Learn more samples, of old or new classes. The model is not retrained."""
        return self._learn(self._known, inputs, labels)

    def predict(self, inputs: Samples) -> Tensor:
        """The predicted labels, on the CPU."""
        if self._estimator is None:
            raise RuntimeError("The classifier knows no samples yet. Call fit() first.")
        points = torch.cat([self._embed(batch) for batch, _ in _batches(inputs, None)])
        if len(points) == 0:
            return torch.zeros(0, dtype=torch.int64)
        return torch.from_numpy(self._estimator.predict(points.numpy()))

    def _learn(
        self, known: list[tuple[Tensor, Tensor]], inputs: Samples, labels: Tensor | None
    ) -> Self:
        known = list(known)
        for batch, classes in _batches(inputs, labels):
            if classes is None:
                raise TypeError("labels are missing. Pass them, or a loader of (inputs, labels).")
            known.append((self._embed(batch), _checks.class_labels(classes, len(batch)).cpu()))
        if not any(len(classes) for _, classes in known):
            raise ValueError("inputs is empty. Pass at least one labelled sample.")
        points, targets = (torch.cat(parts).numpy() for parts in zip(*known, strict=True))
        neighbours = min(1 if self.kind == "1-nn" else 10, len(points))
        estimator = SVC(kernel="rbf") if self.kind == "svc" else KNeighborsClassifier(neighbours)
        self._estimator, self._known = estimator.fit(points, targets), known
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
