"""Blocks of pairs of points: a dense tile, or a list. The loss treats the two alike.

A block has the ``exponent`` of each pair's weight, ``log2(exp(-distance))``, since ``exp2`` is the
quicker function on a CPU. Its ``masks`` tell the pairs of strangers from those of kin. A mask of
None keeps every pair, and a relation that the block does not hold has no entry.

``push(slopes)`` takes how fast the loss falls with each distance ``d``, and adds the gradient,
which at ``a`` is ``slope * (b - a) / d``.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

STRANGERS, KIN = 0, 1
_LOG2_E = math.log2(math.e)

Masks = dict[int, Tensor | None]


class Nodes(NamedTuple):
    """One row for each sample. The gradient is ``gradient - pulls * centred`` in the end."""

    points: Tensor
    centred: Tensor
    norms: Tensor
    """Of ``centred``, squared."""
    classes: Tensor
    """Numbered from zero, as floats, whose comparison is vectorised."""
    gradient: Tensor
    pulls: Tensor


class Listed:
    """Some unordered pairs. Their distances come from differences, and so are exact."""

    mirrored = False

    def __init__(self, nodes: Nodes, first: Tensor, second: Tensor) -> None:
        self.nodes, self.first, self.second = nodes, first, second
        self.distance = self._differences().norm(dim=1)
        self.exponent = self.distance * -_LOG2_E
        kin = nodes.classes[first] == nodes.classes[second]
        self.masks: Masks = {STRANGERS: ~kin, KIN: kin}

    def at_ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The samples' ``values``, at each end of each pair."""
        return values[self.first], values[self.second]

    def add_to(self, sums: Tensor, for_first: Tensor, for_second: Tensor) -> None:
        sums.index_add_(0, self.first, for_first).index_add_(0, self.second, for_second)

    def raise_to(self, peaks: Tensor, values: Tensor) -> None:
        for end in (self.first, self.second):
            peaks.scatter_reduce_(0, end, values, "amax")

    def push(self, slopes: Tensor) -> None:
        # Points that coincide have no direction to part in.
        distance = self.distance.masked_fill(self.distance == 0, 1)
        pull = self._differences().div_(distance[:, None]).mul_(slopes[:, None])
        self.nodes.gradient.index_add_(0, self.first, pull)
        self.nodes.gradient.index_add_(0, self.second, pull, alpha=-1)

    def _differences(self) -> Tensor:
        points = self.nodes.points
        return points.index_select(0, self.second).sub_(points.index_select(0, self.first))


class Tile:
    """Every pair of a row and a column. A ``mirrored`` tile holds each pair in both orders."""

    def __init__(
        self, nodes: Nodes, rows: slice, columns: slice, squared: Tensor, masks: Masks
    ) -> None:
        self.nodes, self.rows, self.columns, self.masks = nodes, rows, columns, masks
        self.mirrored = rows == columns
        self.inverse = squared.rsqrt()
        zero = squared.new_zeros(())
        self.exponent = torch.addcmul(zero, squared, self.inverse, value=-_LOG2_E, out=squared)

    def at_ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values[self.rows, None], values[self.columns]

    def add_to(self, sums: Tensor, for_first: Tensor, for_second: Tensor) -> None:
        sums[self.rows].add_(for_first.sum(1))
        if not self.mirrored:
            sums[self.columns].add_(for_second.sum(0))

    def raise_to(self, peaks: Tensor, values: Tensor) -> None:
        peaks[self.rows].clamp_(min=values.amax(1))
        if not self.mirrored:
            peaks[self.columns].clamp_(min=values.amax(0))

    def push(self, slopes: Tensor) -> None:
        centred, gradient = self.nodes.centred, self.nodes.gradient
        coefficients = slopes.mul_(self.inverse)
        self.add_to(self.nodes.pulls, coefficients, coefficients)
        gradient[self.rows].addmm_(coefficients, centred[self.columns])
        if not self.mirrored:
            gradient[self.columns].addmm_(coefficients.T, centred[self.rows])


Block = Listed | Tile
