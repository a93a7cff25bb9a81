"""Two-layer node classifiers, with the sizes and initial weights of torch-geometric's examples.

They work by sparse products, which is several times faster than passing messages.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.data.graphs import Citations
from benchmarks.models.sparse import Sparse


class Graph(NamedTuple):
    """The features, and the edges under each network's normalisation."""

    features: Sparse
    edges: Tensor
    """From the first row to the second, with a loop at every node."""
    with_loops: Sparse
    without_loops: Sparse
    mean: Sparse

    @classmethod
    def of(cls, data: Citations) -> Self:
        edges, nodes = data.edge_index, len(data.x)
        looped = torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1)

        def normalised(edges: Tensor, source_power: float, target_power: float) -> Sparse:
            degrees = edges[1].bincount(minlength=nodes).float()
            weights = degrees.pow(source_power)[edges[0]] * degrees.pow(target_power)[edges[1]]
            weights, size = weights.nan_to_num(posinf=0), (nodes, nodes)
            return Sparse.of(
                torch.sparse_coo_tensor(edges.flip(0), weights, size, check_invariants=True)
            )

        with_loops, without_loops = (normalised(each, -0.5, -0.5) for each in (looped, edges))
        return cls(Sparse.of(data.x), looped, with_loops, without_loops, normalised(edges, 0, -1))


class _TwoLayers(nn.Module):
    def __init__(self, layer: Callable[[int, int], nn.Module], *sizes: int, dropout: float) -> None:
        super().__init__()
        self.first, self.second = layer(*sizes[:2]), layer(*sizes[1:])
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Graph) -> Tensor:
        logits: Tensor = self.second(self.dropout(self.first(graph.features, graph).relu()), graph)
        return logits


class Gcn(_TwoLayers):
    """Kipf and Welling (2017)."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__(_Convolution, features, 16, classes, dropout=dropout)


class _Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.weight = _glorot(outputs, inputs, draws=2)

    def forward(self, x: Tensor | Sparse, graph: Graph) -> Tensor:
        return graph.with_loops @ (x @ self.weight.T) + self.bias


class Sage(_TwoLayers):
    """GraphSAGE (Hamilton et al., 2017), with the mean over all neighbours."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__(_Aggregation, features, 16, classes, dropout=dropout)


class _Aggregation(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.others, self.own = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)
        self.others.reset_parameters()  # See _glorot.
        self.own.reset_parameters()

    def forward(self, x: Tensor | Sparse, graph: Graph) -> Tensor:
        return graph.mean @ (x @ self.others.weight.T) + self.others.bias + x @ self.own.weight.T


class Arma(nn.Module):
    """Bianchi et al. (2019): three stacks of two steps that share their weights."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__()
        self.first, self.second = _Stacks(features, 16, F.relu), _Stacks(16, classes, lambda x: x)
        self.dropout = dropout

    def forward(self, graph: Graph) -> Tensor:
        hidden = self.first(_dropped(graph.features, self.dropout, self.training), graph).relu()
        logits: Tensor = self.second(_dropped(hidden, self.dropout, self.training), graph)
        return logits


class _Stacks(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight = _glorot(3, outputs, outputs)
        self.start, self.root = _glorot(3, inputs, outputs), _glorot(3, inputs, outputs)
        self.bias, self.activation = nn.Parameter(torch.zeros(3, outputs)), activation

    def forward(self, x: Tensor | Sparse, graph: Graph) -> Tensor:
        # The stacks lie side by side, as columns.
        start, root = (w.transpose(0, 1).flatten(1) for w in (self.start, self.root))

        def step(state: Tensor) -> Tensor:
            skip = _dropped(x, 0.25, self.training) @ root
            return self.activation(graph.without_loops @ state + skip + self.bias.flatten())

        state = step(step(x @ start) @ torch.block_diag(*self.weight))
        return torch.stack(state.chunk(3, 1)).mean(0)


class Appnp(nn.Module):
    """Gasteiger et al. (2019): an MLP, then ten steps of personalised PageRank."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(features, 64), nn.Linear(64, classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Graph) -> Tensor:
        x = graph.features.dropout(self.dropout.p, self.training)
        own: Tensor = self.second(self.dropout((x @ self.first.weight.T + self.first.bias).relu()))
        logits = own
        for _ in range(10):
            logits = (graph.with_loops @ logits).lerp(own, 0.1)
        return logits


class Gat(nn.Module):
    """Velickovic et al. (2018), with eight heads of eight."""

    def __init__(self, features: int, classes: int, dropout: float = 0.6) -> None:
        super().__init__()
        self.first = _Attention(features, 8, 8, dropout)
        self.second = _Attention(64, 1, classes, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Graph) -> Tensor:
        hidden = self.first(graph.features.dropout(self.dropout.p, self.training), graph)
        logits: Tensor = self.second(self.dropout(F.elu(hidden)), graph)
        return logits


class _Attention(nn.Module):
    def __init__(self, inputs: int, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.weight = _glorot(heads * width, inputs, draws=2)
        self.as_source, self.as_target = _glorot(heads, width), _glorot(heads, width)
        self.bias, self.dropout = nn.Parameter(torch.zeros(heads * width)), nn.Dropout(dropout)

    def forward(self, x: Tensor | Sparse, graph: Graph) -> Tensor:
        values = (x @ self.weight.T).view(-1, *self.as_source.shape)
        source, target = graph.edges
        sent, received = (values * self.as_source).sum(2), (values * self.as_target).sum(2)
        scores = F.leaky_relu(sent.index_select(0, source) + received.index_select(0, target), 0.2)
        # A softmax over the edges that end at each node.
        ends, blank = target[:, None].expand_as(scores), torch.zeros_like(sent)
        highest = blank.scatter_reduce(0, ends, scores.detach(), "amax", include_self=False)
        shares = (scores - highest[target]).exp()
        shares = self.dropout(shares / blank.index_add(0, target, shares).index_select(0, target))
        messages = shares[..., None] * values.index_select(0, source)
        return torch.zeros_like(values).index_add_(0, target, messages).flatten(1) + self.bias


def _glorot(*shape: int, draws: int = 1) -> nn.Parameter:
    """torch-geometric draws some weights twice. Doing so too gives a seed the same model here."""
    bound = (6 / (shape[-2] + shape[-1])) ** 0.5
    return nn.Parameter([torch.empty(shape).uniform_(-bound, bound) for _ in range(draws)][-1])


def _dropped(x: Tensor | Sparse, p: float, training: bool) -> Tensor | Sparse:
    return x.dropout(p, training) if isinstance(x, Sparse) else F.dropout(x, p, training)
