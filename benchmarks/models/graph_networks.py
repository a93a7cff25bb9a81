"""Two-layer node classifiers, with the sizes of torch-geometric's examples.

They hold torch-geometric's layers for their weights, and compute the same functions by sparse
products, which is several times faster. The tests hold the two together.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import ARMAConv, GATConv, GCNConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree

from benchmarks.models.sparse import Sparse


class Graph(NamedTuple):
    """The features, and the edges under each network's normalisation."""

    features: Sparse
    edges: Tensor
    with_loops: Sparse
    without_loops: Sparse
    mean: Sparse

    @classmethod
    def of(cls, data: Data) -> Self:
        edges, nodes = data.edge_index, len(data.x)

        def matrix(edges: Tensor, weights: Tensor) -> Sparse:
            size = nodes, nodes
            return Sparse.of(
                torch.sparse_coo_tensor(edges.flip(0), weights, size, check_invariants=True)
            )

        return cls(
            Sparse.of(data.x),
            edges,
            matrix(*gcn_norm(edges, num_nodes=nodes)),
            matrix(*gcn_norm(edges, num_nodes=nodes, add_self_loops=False)),
            matrix(edges, 1 / degree(edges[1], nodes)[edges[1]]),
        )


class Gcn(nn.Module):
    """Kipf and Welling (2017)."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, 16), GCNConv(16, classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Graph) -> Tensor:
        def layer(weights: GCNConv, x: Tensor | Sparse) -> Tensor:
            output: Tensor = graph.with_loops @ (x @ weights.lin.weight.T) + weights.bias
            return output

        return layer(self.second, self.dropout(layer(self.first, graph.features).relu()))


class Arma(nn.Module):
    """Bianchi et al. (2019): three stacks of two steps that share their weights."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__()
        self.first = ARMAConv(features, 16, 3, 2, shared_weights=True, dropout=0.25)
        self.second = ARMAConv(16, classes, 3, 2, shared_weights=True, act=None, dropout=0.25)
        self.dropout = dropout

    def forward(self, graph: Graph) -> Tensor:
        hidden = self._layer(self.first, graph.features, graph.without_loops).relu()
        return self._layer(self.second, hidden, graph.without_loops)

    def _layer(self, weights: ARMAConv, x: Tensor | Sparse, adjacency: Sparse) -> Tensor:
        # The stacks lie side by side, as columns.
        start, root = (
            w.transpose(0, 1).flatten(1) for w in (weights.init_weight, weights.root_weight[0])
        )
        x = _dropped(x, self.dropout, self.training)

        def step(state: Tensor) -> Tensor:
            skip = _dropped(x, weights.dropout, self.training) @ root
            state = adjacency @ state + skip + weights.bias.flatten()
            return weights.act(state) if weights.act else state

        state = step(step(x @ start) @ torch.block_diag(*weights.weight[0]))
        return torch.stack(state.chunk(weights.num_stacks, 1)).mean(0)


class Sage(nn.Module):
    """GraphSAGE (Hamilton et al., 2017), with the mean over all neighbours."""

    def __init__(self, features: int, classes: int, dropout: float = 0.5) -> None:
        super().__init__()
        self.first, self.second = SAGEConv(features, 16), SAGEConv(16, classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Graph) -> Tensor:
        def layer(weights: SAGEConv, x: Tensor | Sparse) -> Tensor:
            neighbours = graph.mean @ (x @ weights.lin_l.weight.T)
            output: Tensor = neighbours + weights.lin_l.bias + x @ weights.lin_r.weight.T
            return output

        return layer(self.second, self.dropout(layer(self.first, graph.features).relu()))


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
        self.first = GATConv(features, 8, heads=8, dropout=dropout)
        self.second = GATConv(64, classes, dropout=dropout)
        # The first layer's projection is taken out, to be applied to the sparse features.
        self.projection, self.first.lin = self.first.lin.weight, nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Graph) -> Tensor:
        x = graph.features.dropout(self.dropout.p, self.training) @ self.projection.T
        logits: Tensor = self.second(self.dropout(F.elu(self.first(x, graph.edges))), graph.edges)
        return logits


def _dropped(x: Tensor | Sparse, p: float, training: bool) -> Tensor | Sparse:
    return x.dropout(p, training) if isinstance(x, Sparse) else F.dropout(x, p, training)
