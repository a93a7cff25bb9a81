"""scikit-learn's classifiers, set up so that a class with a few samples can be predicted."""

import re
from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.calibration import CalibratedClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

Array = NDArray[Any]

_FEW, _FOLDS = 10, 5


class Estimator:
    """A vote of the nearest labelled points."""

    def __init__(self, points: Array, labels: Array, neighbors: int) -> None:
        self.points, self.labels, self.neighbors = points, labels, neighbors
        self.classes, self.sizes = np.unique(labels, return_counts=True)
        self.search = KNeighborsClassifier(min(neighbors, len(points))).fit(points, labels)

    def predict(self, queries: Array) -> Array:
        result = np.empty(len(queries), self.labels.dtype)
        for rows, vote in self._votes(queries):
            result[rows] = vote.predict(queries[rows])
        return result

    def probabilities(self, queries: Array) -> Array:
        result = np.empty((len(queries), len(self.classes)))
        for rows, vote in self._votes(queries):
            result[rows] = vote.predict_proba(queries[rows])
        return result

    def _votes(self, queries: Array) -> Iterator[tuple[Array | slice, Any]]:
        """The queries, grouped by how many votes the class of their nearest point can fill."""
        if self.sizes.min() >= self.neighbors:
            yield slice(None), self.search
            return
        nearest = self.labels[self.search.kneighbors(queries, 1, return_distance=False)[:, 0]]
        voters = self.sizes[self.classes.searchsorted(nearest)].clip(max=self.neighbors)
        for count in np.unique(voters).tolist():
            weights = "uniform" if count == self.neighbors else "distance"
            yield voters == count, copy(self.search).set_params(n_neighbors=count, weights=weights)


class SupportVectors(Estimator):
    """A support vector machine with an RBF kernel."""

    def __init__(self, points: Array, labels: Array) -> None:
        super().__init__(points, labels, _FEW)
        if len(self.classes) < 2:
            raise ValueError('kind="svc" needs samples of two classes. Add some, or use "10-nn".')
        # To give up a small class would cost less than a margin, so it weighs as the largest does.
        weights = np.where(self.sizes < _FEW, self.sizes.max() / self.sizes, 1.0)
        self._weights = weights[self.classes.searchsorted(labels)]
        self._machine = SVC(kernel="rbf").fit(points, labels, self._weights)

    def predict(self, queries: Array) -> Array:
        return np.asarray(self._machine.predict(queries))

    def probabilities(self, queries: Array) -> Array:
        return np.asarray(self._calibrated.predict_proba(queries))

    @cached_property
    def _calibrated(self) -> Any:
        if (fewest := int(self.sizes.min())) < 2:
            raise ValueError(
                f'Class {self.classes[self.sizes.argmin()]} has one sample, and kind="svc" needs '
                'two of each to calibrate probabilities. Add one, or use "10-nn".'
            )
        calibrated = CalibratedClassifierCV(self._machine, cv=min(_FOLDS, fewest), ensemble=False)
        return calibrated.fit(self.points, self.labels, self._weights)


def estimator_of(kind: object) -> Callable[[Array, Array], Estimator]:
    if kind == "svc":
        return SupportVectors
    if isinstance(kind, str) and (match := re.fullmatch("([1-9][0-9]*)-nn", kind)):
        return partial(Estimator, neighbors=int(match[1]))
    raise ValueError(
        f"kind must be 'svc', or a number of neighbours as in '1-nn' or '10-nn', got {kind!r}."
    )
