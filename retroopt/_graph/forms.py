"""The two forms of the loss. Each sums over a graph, and pushes its gradient in closed form."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from retroopt import _checks
from retroopt._graph.batch_graph import BatchGraph
from retroopt._graph.blocks import KIN, STRANGERS, Block

Laplacian = Literal["combinatorial", "random-walk"]
_Weights = dict[int, tuple[Tensor, Tensor]]

_NEGLIGIBLE = 20.0  # A distance whose weight is lost beside 1.
_IN_RANGE = 70.0  # A distance whose weight, and the inverse of that, float32 holds with room.


class Total(NamedTuple):
    """The summed loss is ``value * factor``, and its mean divides that by ``terms``."""

    value: Tensor
    terms: int
    factor: int = 1


def combinatorial(graph: BatchGraph, with_gradient: bool) -> Total:
    """The weight of all ordered pairs of strangers, which are samples of different classes."""
    sums = []
    for block in graph.blocks(with_kin=False, horizon=_NEGLIGIBLE):
        weights, mask = block.exponent.exp2_(), block.masks[STRANGERS]
        if mask is not None:
            weights.mul_(mask)
        sums.append(weights.sum() / 2 if block.mirrored else weights.sum())
        if with_gradient:
            block.push(weights)
    pairs = sum(graph.class_sizes) ** 2 - sum(size**2 for size in graph.class_sizes)
    return Total(torch.stack(sums).sum(), pairs, factor=2)  # Each pair was visited in one order.


def random_walk(graph: BatchGraph, with_gradient: bool) -> Total:
    """The sum of ``-log(1 - cut)`` over the samples that are joined to kin.

    If a sample's weights add up to ``S`` over strangers and ``K`` over kin, ``cut = S / (S + K)``,
    and its loss is ``softplus(log(S / K))``. With the distance of a pair of weight ``w``, that
    falls at the rate ``cut * w / S`` for a stranger, and rises at ``cut * w / K`` for kin. So one
    visit finds the sums, and a second the gradient.
    """
    peaks = None if graph.diameter <= _IN_RANGE else _peaks(graph)

    def visit() -> Iterator[tuple[Block, _Weights]]:
        return ((block, _weights(block, peaks)) for block in graph.blocks(with_kin=True))

    kept = list(visit()) if with_gradient and graph.small else None
    sums = graph.nodes.norms.new_zeros(2, len(graph.nodes.norms))
    for block, weights in kept or visit():
        for relation, ends in weights.items():
            block.add_to(sums[relation], *ends)

    log_odds, empty = (sums[STRANGERS] / sums[KIN]).log_(), sums == 0
    if peaks is not None:
        log_odds.add_(peaks[STRANGERS] - peaks[KIN], alpha=math.log(2))
    log_odds.masked_fill_(empty[KIN], -math.inf)
    if with_gradient:
        rates = (log_odds.sigmoid() / sums).masked_fill_(empty, 0)
        rates[KIN].neg_()
        for block, weights in kept or visit():
            block.push(_slopes(block, weights, rates))
    losses = torch.logaddexp(log_odds, log_odds.new_zeros(()))
    return Total(losses.sum(), len(losses) - int(empty[KIN].sum()))


def _peaks(graph: BatchGraph) -> Tensor:
    """For each relation and sample, the exponent of the greatest weight."""
    peaks = graph.nodes.norms.new_full((2, len(graph.nodes.norms)), -math.inf)
    for block in graph.blocks(with_kin=True):
        for relation, mask in block.masks.items():
            own = block.exponent if mask is None else block.exponent.where(mask != 0, -math.inf)
            block.raise_to(peaks[relation], own)
    return peaks


def _weights(block: Block, peaks: Tensor | None) -> _Weights:
    """For each relation, the weights as each end sees them: over its greatest, given ``peaks``."""
    result = {}
    if peaks is None:
        plain = block.exponent.exp2_()
        for relation, mask in block.masks.items():  # In place, so that the tile stays in the cache.
            weights = plain if mask is None else mask.to(plain.dtype).mul_(plain)
            result[relation] = weights, weights
        return result

    def over(peak: Tensor, mask: Tensor | None) -> Tensor:
        # The floor keeps subnormal numbers out, which are slow. The ceiling is for masked pairs.
        weights = (block.exponent - peak).clamp_(-_IN_RANGE, 0).exp2_()
        return weights if mask is None else weights.mul_(mask)

    for relation, mask in block.masks.items():
        first_peak, second_peak = block.at_ends(peaks[relation])
        first = over(first_peak, mask)
        result[relation] = first, first.T if block.mirrored else over(second_peak, mask)
    return result


def _slopes(block: Block, weights: _Weights, rates: Tensor) -> Tensor:
    """A pair counts in the loss of both its ends."""
    terms = []
    for relation, (first, second) in weights.items():
        first_rate, second_rate = block.at_ends(rates[relation])
        if first is second:
            terms.append((first, first_rate + second_rate))
        else:  # The second may be a view of the first, which is about to be overwritten.
            terms += [(first.clone(), first_rate), (second, second_rate)]
    slopes = terms[0][0].mul_(terms[0][1])
    for factors in terms[1:]:
        slopes.addcmul_(*factors)
    return slopes


class Form(NamedTuple):
    total: Callable[[BatchGraph, bool], Total]
    default_alpha: float


_FORMS = {"combinatorial": Form(combinatorial, 1.0), "random-walk": Form(random_walk, 16.0)}


def form_of(laplacian: Laplacian) -> Form:
    return _FORMS[_checks.one_of("laplacian", laplacian, tuple(_FORMS))]
