"""The graph of a batch, visited block by block, so that nothing has the size of all pairs."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from retroopt._graph.blocks import KIN, STRANGERS, Block, Listed, Masks, Nodes, Tile
from retroopt._graph.edges import Edges

CPU_TILE, ACCELERATOR_TILE = 384, 4096  # A CPU tile stays in the cache.
KEPT_ROWS = 3000
_LISTED_ELEMENTS = 1 << 22


class BatchGraph:
    """Points joined by the weights ``exp(-distance)``: all pairs, or only ``edges``.

    Attributes:
        class_sizes: How many samples each class has.
        diameter: No distance is greater.
        small: Whether all the blocks may be held at once.
    """

    def __init__(self, points: Tensor, labels: Tensor, edges: Edges | None) -> None:
        count, limit = len(points), CPU_TILE if points.is_cpu else ACCELERATOR_TILE
        _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
        self.class_sizes: list[int] = sizes.tolist()
        self.small = count <= max(KEPT_ROWS, limit)
        self._edges, self._order = edges, None
        self._size = math.ceil(count / math.ceil(count / limit))  # No sliver at the end.
        if edges is None and count > limit:  # Most tiles then hold no kin, and need no mask.
            classes, self._order = classes.sort(stable=True)
            points = points.index_select(0, self._order)
        centred = points - points.mean(0)
        norms = torch.linalg.vecdot(centred, centred)
        gradient, pulls = torch.zeros_like(centred), torch.zeros_like(norms)
        self.nodes = Nodes(points, centred, norms, classes.to(norms.dtype), gradient, pulls)
        self._largest: float = norms.max().item()
        self.diameter = 2 * math.sqrt(self._largest)

    def blocks(self, *, with_kin: bool, horizon: float = math.inf) -> Iterator[Block]:
        """Each unordered pair once. Distances beyond ``horizon`` may be coarse."""
        if self._edges is not None:
            yield from self._listed(*self._edges)
            return
        classes, too_close = self.nodes.classes.tolist(), self._cancellation_limit(horizon)
        spans = [slice(top, top + self._size) for top in range(0, len(classes), self._size)]
        for rows, columns in itertools.combinations_with_replacement(spans, 2):
            mixed = rows == columns or classes[rows.stop - 1] == classes[columns.start]
            yield from self._tile(rows, columns, too_close, mixed=mixed, with_kin=with_kin)

    def gradient(self) -> Tensor:
        """What the blocks have pushed, in the order that the points came in. Call it once."""
        nodes = self.nodes
        gradient = nodes.gradient.addcmul_(nodes.pulls[:, None], nodes.centred, value=-1)
        if self._order is None:
            return gradient
        return nodes.centred.index_copy_(0, self._order, gradient)  # Its memory is free by now.

    def _listed(self, first: Tensor, second: Tensor) -> Iterator[Listed]:
        size = max(1, _LISTED_ELEMENTS // self.nodes.points.shape[1])
        for ends in zip(first.split(size), second.split(size), strict=True):
            yield Listed(self.nodes, *ends)

    def _tile(
        self, rows: slice, columns: slice, too_close: float, *, mixed: bool, with_kin: bool
    ) -> Iterator[Block]:
        """The tile, after a list of the pairs that are too close for it."""
        _, centred, norms, classes, _, _ = self.nodes
        squared = norms[rows, None] + norms[columns]
        squared.addmm_(centred[rows], centred[columns].T, alpha=-2)
        clear = 1 + 2 * too_close  # Lifts the pairs that are masked away from zero.
        masks: Masks = {STRANGERS: None}
        if mixed:
            kin = torch.eq(classes[rows, None], classes[columns], out=torch.empty_like(squared))
            masks[STRANGERS] = 1 - kin
            if with_kin:
                masks[KIN] = kin
            else:
                squared.add_(kin, alpha=clear)
            if with_kin and rows == columns:
                kin.fill_diagonal_(0)
                squared.fill_diagonal_(clear)
        if squared.amin().item() <= too_close:
            close = squared <= too_close
            if rows == columns:
                close = close | close.T
            i, j = (close.triu() if rows == columns else close).nonzero().unbind(1)
            yield from self._listed(i + rows.start, j + columns.start)
            squared.masked_fill_(close, clear)
            for relation, mask in masks.items():
                masks[relation] = ~close if mask is None else mask.masked_fill_(close, 0)
        yield Tile(self.nodes, rows, columns, squared, masks)

    def _cancellation_limit(self, horizon: float) -> float:
        """The squared distance under which ``|a|^2 + |b|^2 - 2 a.b`` is too coarse.

        That sum is off by about ``eps * |a|^2``, which must be small beside the squared distance,
        for the gradient's direction, and beside the distance, for the weight. From a quarter of
        ``|a|`` on, a difference would be little better.
        """
        coarse = 1e4 * torch.finfo(self.nodes.norms.dtype).eps * self._largest
        return max(2e-4 * self._largest, min(coarse, horizon, self.diameter / 8) ** 2)
