"""The benchmarks' quick graph networks compute their papers' formulas, written here densely."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.data.graphs import Citations
from benchmarks.models import graph_networks as networks
from benchmarks.models.sparse import Sparse


def symmetric(adjacency):
    scale = adjacency.sum(1).rsqrt().nan_to_num(posinf=0)
    return scale[:, None] * adjacency * scale


def looped(adjacency):
    return adjacency + torch.eye(len(adjacency))


def convolution(layer, x, adjacency):
    return symmetric(looped(adjacency)) @ x @ layer.weight.T + layer.bias


def aggregation(layer, x, adjacency):
    return layer.others(F.normalize(adjacency, p=1) @ x) + layer.own(x)


def stacks(layer, x, adjacency):
    state, skip = x, x @ layer.root + layer.bias[:, None]
    for weight in (layer.start, layer.weight):
        state = layer.activation(symmetric(adjacency) @ state @ weight + skip)
    return state.mean(0)


def attention(layer, x, adjacency):
    values, heads = (x @ layer.weight.T).chunk(len(layer.as_source), 1), []
    for value, source, target in zip(values, layer.as_source, layer.as_target, strict=True):
        scores = F.leaky_relu((value @ target)[:, None] + value @ source, 0.2)
        heads.append((scores + looped(adjacency).log()).softmax(1) @ value)
    return torch.cat(heads, 1) + layer.bias


def twice(formula, between=F.relu):
    return lambda model, x, a: formula(model.second, between(formula(model.first, x, a)), a)


def pagerank(model, x, adjacency):
    logits = own = model.second(model.first(x).relu())
    for _ in range(10):
        logits = 0.9 * symmetric(looped(adjacency)) @ logits + 0.1 * own
    return logits


@pytest.mark.parametrize(
    ("network", "reference"),
    [
        (networks.Gcn, twice(convolution)),
        (networks.Sage, twice(aggregation)),
        (networks.Arma, twice(stacks)),
        (networks.Appnp, pagerank),
        (networks.Gat, twice(attention, F.elu)),
    ],
)
def test_outputs_and_gradients(network, reference):
    x = F.dropout(torch.rand(12, 5), 0.6)
    # A row for each receiver. Node 11 is alone.
    adjacency = F.pad((torch.rand(11, 11) < 0.3).fill_diagonal_(False).float(), (0, 1, 0, 1))
    graph = networks.Graph.of(Citations(x, None, adjacency.T.nonzero().T, None, None, None))
    model = network(5, 3).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    ours, theirs = (
        (output, torch.autograd.grad(output.square().sum(), [*model.parameters()]))
        for output in (model(graph), reference(model, x, adjacency))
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
