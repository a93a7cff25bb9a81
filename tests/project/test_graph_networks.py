"""The benchmarks' quick graph networks compute what torch-geometric's layers do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import APPNP

from benchmarks.models import graph_networks as networks
from benchmarks.models.sparse import Sparse


def by_layers(model, x, edges):
    return model.second(model.first(x, edges).relu(), edges)


def by_pagerank(model, x, edges):
    return APPNP(10, 0.1)(model.second(model.first(x).relu()), edges)


def by_attention(model, x, edges):
    first = copy.copy(model.first)
    first._modules = first._modules | {"lin": lambda x: F.linear(x, model.projection)}
    return model.second(F.elu(first(x, edges)), edges)


@pytest.mark.parametrize(
    ("network", "reference"),
    [
        *((network, by_layers) for network in (networks.Gcn, networks.Arma, networks.Sage)),
        (networks.Appnp, by_pagerank),
        (networks.Gat, by_attention),
    ],
)
def test_outputs_and_gradients_are_torch_geometrics(network, reference):
    torch.manual_seed(0)
    x = F.dropout(torch.rand(12, 5), 0.6)
    edges = (torch.rand(11, 11) < 0.3).fill_diagonal_(False).nonzero().T  # Node 11 is alone.
    model = network(5, 3).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    ours, theirs = (
        (output, torch.autograd.grad(output.square().sum(), [*model.parameters()]))
        for output in (
            model(networks.Graph.of(Data(x, edges))),
            reference(model, x, edges),
        )
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_gradient_follows_the_dropout_mask():
    torch.manual_seed(0)
    dense, weights = F.dropout(torch.rand(9, 7)), torch.eye(7, requires_grad=True)
    dropped, upstream = Sparse.of(dense).dropout(0.5, training=True) @ weights, torch.rand(9, 7)
    assert set((dropped / dense)[dense > 0].tolist()) == {0, 2}
    torch.testing.assert_close(
        torch.autograd.grad(dropped, weights, upstream)[0], dropped.T @ upstream
    )
