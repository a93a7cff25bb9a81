"""The loss under pytorch-metric-learning's calling convention."""

from functools import partial

import pytest
import torch
from pytorch_metric_learning import losses, miners, samplers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import GraphSmoothnessLoss, similarity_graph
from tests.graph.test_random_walk import plain
from tests.graph.test_smoothness import value_and_gradient

each_form = pytest.mark.parametrize("laplacian", ["combinatorial", "random-walk"])
LABELS = torch.arange(24) % 4


def indices(*vectors):
    return tuple(torch.tensor(vector, dtype=torch.int64) for vector in vectors)


@pytest.mark.parametrize("miner", [miners.BatchHardMiner(), miners.PairMarginMiner(1.5, 0.8)])
def test_mined_pairs_are_the_edges(miner):
    points, joined = torch.randn(24, 5).double(), torch.zeros(24, 24, dtype=torch.bool)
    mined = miner(points, LABELS)
    joined[mined[0], mined[1]] = joined[mined[0 if len(mined) == 3 else 2], mined[-1]] = True

    def cut(points, labels):
        strangers = labels[:, None] != labels
        return (similarity_graph(points) * (joined | joined.T))[strangers].mean()

    for laplacian, formula in [
        ("combinatorial", cut),
        ("random-walk", partial(plain, joined=joined)),
    ]:
        criterion = GraphSmoothnessLoss(laplacian=laplacian)
        ours = value_and_gradient(criterion, points, LABELS, indices_tuple=mined)
        torch.testing.assert_close(ours, value_and_gradient(formula, points, LABELS))


@each_form
def test_a_miner_that_finds_nothing_gives_an_attached_zero(laplacian):
    criterion, mined = GraphSmoothnessLoss(laplacian=laplacian), indices([], [], [])
    loss, gradient = value_and_gradient(criterion, torch.randn(24, 5), LABELS, indices_tuple=mined)
    assert loss == 0
    assert not gradient.any()


@each_form
def test_a_reference_that_is_the_batch_itself_is_accepted(laplacian):
    points, criterion = torch.randn(24, 5), GraphSmoothnessLoss(laplacian=laplacian)
    assert criterion(points, LABELS, None, points, LABELS) == criterion(points, LABELS)


def test_multiple_losses_takes_only_that_librarys_own_as_the_docs_say():
    with pytest.raises(TypeError, match="not GraphSmoothnessLoss"):
        losses.MultipleLosses({"ours": GraphSmoothnessLoss()})


@each_form
@pytest.mark.parametrize("miner", [lambda *_: None, miners.MultiSimilarityMiner()])
def test_that_librarys_training_loop_lowers_it(laplacian, miner):
    x = torch.eye(6)[LABELS] + 0.4 * torch.randn(24, 6)
    model, criterion = nn.Linear(6, 4), GraphSmoothnessLoss(laplacian=laplacian)
    before, optimizer = criterion(model(x), LABELS), torch.optim.Adam(model.parameters(), 0.05)
    sampler = samplers.MPerClassSampler(LABELS, 6, batch_size=24, num_batches=15)
    for inputs, labels in DataLoader(TensorDataset(x, LABELS), batch_sampler=sampler):
        embeddings = model(inputs)
        optimizer.zero_grad()
        criterion(embeddings, labels, miner(embeddings, labels)).backward()
        optimizer.step()
    assert criterion(model(x), LABELS) < 0.9 * before


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, {"labels": None, "indices_tuple": indices([0], [4], [1])}, "labels are needed"),
        ({}, {"ref_emb": torch.zeros(24, 2)}, "ref_emb and ref_labels"),
        ({}, {"ref_labels": LABELS + 1}, "ref_emb and ref_labels"),
        ({}, {"indices_tuple": torch.arange(3)}, "a miner's vectors"),
        ({}, {"indices_tuple": (torch.zeros(1),) * 3}, "a miner's vectors"),
        ({}, {"indices_tuple": indices([0], [4, 8], [1])}, r"lengths \[1, 2, 1\]"),
        ({}, {"indices_tuple": indices([0], [24], [1])}, "outside the 24 samples"),
        ({}, {"indices_tuple": indices([0], [4], [-1])}, "outside the 24 samples"),
        ({}, {"indices_tuple": indices([0], [1], [2])}, "positive of another class"),
        ({}, {"indices_tuple": indices([], [], [0], [4])}, "negative of the anchor's own"),
        ({"neighbors": 2}, {"indices_tuple": indices([0], [4], [1])}, "neighbors= asks"),
        ({"across_ranks": True}, {"indices_tuple": indices([0], [4], [1])}, "across_ranks= asks"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GraphSmoothnessLoss(**options)(torch.randn(24, 2), **{"labels": LABELS} | call)
