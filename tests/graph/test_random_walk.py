from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.losses import NCALoss

from retroopt import GraphSmoothnessLoss, graph_laplacian, graph_smoothness_loss, similarity_graph
from retroopt._graph import batch_graph
from tests.graph.test_smoothness import batches, options, value_and_gradient

random_walk = partial(graph_smoothness_loss, laplacian="random-walk")
# Past an alpha of 35 the weights are scaled, and past 400 even float64 would need that.
any_alpha = st.builds(dict, options, alpha=st.sampled_from([0.5, 4.0, 16.0, 60.0, 2000.0]))
visits = st.builds(
    partial(mock.patch.multiple, batch_graph),
    CPU_TILE=st.sampled_from([3, 8, 1000]),
    KEPT_ROWS=st.sampled_from([0, 1000]),
)


def plain_terms(points, labels, alpha=16.0, normalize=True, neighbors=None, joined=None):
    """``-log(1 - cut)`` for each sample that is joined to kin."""
    points = F.normalize(points) if normalize else points
    distances, itself = (points[:, None] - points).norm(dim=2), torch.eye(len(points)).bool()
    if neighbors:
        nearest = distances.masked_fill(itself, torch.inf).topk(neighbors, largest=False).indices
        joined = torch.zeros_like(itself).scatter(1, nearest, True)
    joined = ~itself if joined is None else joined | joined.T
    kin = joined & (labels[:, None] == labels)
    rows = kin.any(1)
    log_shares = (-alpha * distances).where(joined, -torch.inf)[rows].log_softmax(1)
    return -log_shares.where(kin[rows], -torch.inf).logsumexp(1)


def plain(points, labels, **options):
    terms = plain_terms(points, labels, **options)
    return terms.sum() / max(len(terms), 1)


@given(batches(), any_alpha, visits)
def test_value_and_gradient_are_the_plain_formulas(batch, options, visit):
    with visit:
        ours = value_and_gradient(random_walk, *batch, **options)
        total = GraphSmoothnessLoss(laplacian="random-walk", reduction="sum", **options)(*batch)
    torch.testing.assert_close(ours, value_and_gradient(plain, *batch, **options))
    torch.testing.assert_close(total, plain_terms(*batch, **options).sum())


@given(batches(), any_alpha, visits)
def test_gradcheck(batch, options, visit):
    points, labels = batch
    loss = partial(random_walk, labels=labels, **options)
    with visit:
        assert torch.autograd.gradcheck(loss, points.requires_grad_(), eps=1e-7, fast_mode=True)


@given(batches(), options)
def test_the_laplacian_gives_each_samples_cut(batch, options):
    points, labels = batch
    weights = similarity_graph(points, **options)
    matrix, one_hot = graph_laplacian(weights, "random-walk"), F.one_hot(labels).double()
    torch.testing.assert_close(matrix, torch.eye(len(points)) - weights / weights.sum(1)[:, None])
    cut, has_kin = (matrix @ one_hot)[one_hot == 1], (weights @ one_hot)[one_hot == 1] > 0
    total = random_walk(points, labels, reduction="sum", **options)
    torch.testing.assert_close((-cut[has_kin]).log1p().sum(), -total, rtol=1e-4, atol=1e-7)


def test_an_isolated_sample_has_a_row_of_zeros():
    weights = torch.tensor([[0.0, 3.0, 0.0], [3.0, 0.0, 0.0], [0.0, 0.0, 0.0]])
    assert graph_laplacian(weights, "random-walk").tolist() == [[1, -1, 0], [-1, 1, 0], [0, 0, 0]]


def test_it_is_nca_on_distances_that_are_not_squared():
    points, labels = torch.randn(40, 5).double(), torch.randint(15, (40,))
    criterion = GraphSmoothnessLoss(laplacian="random-walk")
    theirs = NCALoss(criterion.alpha, distance=LpDistance(power=1))(points, labels)
    torch.testing.assert_close(
        (criterion(points, labels), random_walk(points, labels)), [theirs] * 2
    )


def test_a_sample_without_kin_has_no_term_but_is_pushed_away():
    points, labels = torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([4, 4, 9])
    loss, gradient = value_and_gradient(random_walk, points, labels, alpha=1, normalize=False)
    # The stranger is farther than the classmate by 2 from the first, and by 1 from the second.
    gaps = torch.tensor([-2.0, -1.0])
    torch.testing.assert_close(loss, F.softplus(gaps).mean())
    torch.testing.assert_close(gradient[2, 0], -gaps.sigmoid().mean())


@pytest.mark.parametrize("labels", [[], [1], [1, 2, 3, 4], [1, 1, 1, 1]])
@pytest.mark.parametrize("options", [{}, {"alpha": 500}, {"neighbors": 2}])
def test_no_kin_or_no_stranger_gives_an_attached_zero(labels, options):
    batch = torch.randn(len(labels), 3), torch.tensor(labels).long()
    loss, gradient = value_and_gradient(random_walk, *batch, **options)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("tile", [16, 1000])
@pytest.mark.parametrize("alpha", [16, 34, 100, 1000])
@pytest.mark.parametrize("case", ["spread", "opposite kin", "separated", "tight", "duplicates"])
def test_single_precision_agrees_with_double(case, alpha, tile, monkeypatch):
    monkeypatch.setattr(batch_graph, "CPU_TILE", tile)
    half, noise, labels = torch.randn(30, 8), torch.randn(60, 8), torch.arange(60) % 5
    points, labels = {
        "spread": (noise, labels),
        "opposite kin": (torch.cat([half, -half]), torch.arange(60) % 30),
        "separated": (torch.eye(8)[labels] + 0.2 * noise, labels),
        "tight": (torch.eye(8)[labels // 2] + 0.003 * noise, labels),
        "duplicates": (torch.cat([half, half]), torch.randint(5, (60,))),
    }[case]
    loss, gradient = value_and_gradient(random_walk, points, labels, alpha=alpha)
    exact, wanted = value_and_gradient(plain, points.double(), labels, alpha=alpha)
    assert loss.item() == pytest.approx(exact.item(), rel=2e-4, abs=1e-12)
    assert (gradient - wanted).norm() <= 1e-3 * wanted.norm() + 1e-10


def test_a_collapsed_embedding_gives_the_share_of_kin():
    loss, gradient = value_and_gradient(random_walk, torch.ones(9, 4), torch.arange(9) % 3)
    torch.testing.assert_close(loss, torch.tensor(8 / 2).log())
    assert not gradient.any()


@pytest.mark.parametrize("laplacian", ["combinatorial", "random-walk"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_embedding_is_not_hidden(laplacian, value):
    points = torch.randn(12, 3).index_fill(0, torch.tensor(5), value)
    assert graph_smoothness_loss(points, torch.arange(12) % 3, laplacian=laplacian).isnan()
