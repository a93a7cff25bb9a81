"""The loss under pytorch-metric-learning's calling convention."""

from functools import partial

import pytest
import torch
from pytorch_metric_learning import losses, miners, trainers
from torch import nn
from torch.utils.data import TensorDataset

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
def test_in_multiple_losses(laplacian):
    points, ours = torch.randn(24, 5), GraphSmoothnessLoss(laplacian=laplacian)
    theirs, miner = losses.SupConLoss(), miners.MultiSimilarityMiner()
    joint = losses.MultipleLosses([ours, ours, theirs], [None, miner, None], weights=[2, 3, 1])
    mined = ours(points, LABELS, miner(points, LABELS))
    expected = 2 * ours(points, LABELS) + 3 * mined + theirs(points, LABELS)
    torch.testing.assert_close(joint(points, LABELS), expected)


@each_form
@pytest.mark.parametrize("mining", [{}, {"tuple_miner": miners.MultiSimilarityMiner()}])
@pytest.mark.parametrize("streams", [1, 2])
def test_a_trainer_lowers_it(laplacian, mining, streams):
    x = torch.eye(6)[LABELS] + 0.4 * torch.randn(2, 24, 6)
    model, criterion = nn.Linear(6, 4), GraphSmoothnessLoss(laplacian=laplacian)
    before = criterion(model(x[0]), LABELS)
    (trainers.MetricLossOnly if streams == 1 else trainers.TwoStreamMetricLoss)(
        models={"trunk": model},
        optimizers={"trunk_optimizer": torch.optim.Adam(model.parameters(), 0.05)},
        batch_size=24,
        loss_funcs={"metric_loss": criterion},
        mining_funcs=dict(mining),
        dataset=TensorDataset(*x[:streams], LABELS),
        data_device=torch.device("cpu"),
        dataloader_num_workers=0,
    ).train(num_epochs=15)
    assert criterion(model(x[0]), LABELS) < 0.9 * before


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
