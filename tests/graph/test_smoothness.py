from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

from retroopt import (
    DistillWrapper,
    GraphSmoothnessLoss,
    graph_laplacian,
    graph_smoothness_loss,
    similarity_graph,
)
from retroopt._graph import batch_graph
from tests.helpers import assert_same, make_batches, make_model, reference, sgd, total_loss, wrap

options = st.fixed_dictionaries(
    {
        "alpha": st.floats(0.1, 4),
        "normalize": st.booleans(),
        "neighbors": st.none() | st.integers(1, 5),
    }
)
tiles = st.sampled_from([3, 8, 1000]).map(lambda n: mock.patch.object(batch_graph, "CPU_TILE", n))


@st.composite
def batches(draw):
    rows, width = draw(st.integers(6, 20)), draw(st.integers(2, 5))
    torch.manual_seed(draw(st.integers(0, 999)))
    return torch.randn(rows, width, dtype=torch.float64), torch.randint(4, (rows,))


def value_and_gradient(loss, points, labels, **options):
    points = points.clone().requires_grad_()
    value = loss(points, labels, **options)
    return value, torch.autograd.grad(value, points)[0]


def by_differences(points, labels):
    distances = (points[:, None] - points).norm(dim=2)
    return (-distances[labels[:, None] != labels]).exp().mean()


@given(batches(), options, tiles)
def test_it_is_the_trace_with_scipys_laplacian(batch, options, tile):
    points, labels = batch
    units = F.normalize(points) if options["normalize"] else points
    weights = torch.tensor(-options["alpha"] * cdist(units, units)).exp().fill_diagonal_(0)
    if options["neighbors"]:
        nearest = torch.tensor(kneighbors_graph(units, options["neighbors"]).toarray())
        weights *= nearest.maximum(nearest.T)
    expected, one_hot = torch.tensor(laplacian(weights.numpy())), F.one_hot(labels).double()
    with tile:
        total = graph_smoothness_loss(points, labels, reduction="sum", **options)
        mean = GraphSmoothnessLoss(**options)(points, labels)
    torch.testing.assert_close(total, (one_hot.T @ expected @ one_hot).trace())
    torch.testing.assert_close(mean * (labels[:, None] != labels).sum(), total)
    torch.testing.assert_close(graph_laplacian(similarity_graph(points, **options)), expected)


@given(batches(), options, tiles)
def test_order_names_and_rotation_do_not_matter(batch, options, tile):
    points, labels = batch
    loss, order = partial(graph_smoothness_loss, **options), torch.randperm(len(labels))
    rotation = torch.linalg.qr(torch.randn(points.shape[1], points.shape[1]).double()).Q
    with tile:
        expected = loss(points, labels)
        torch.testing.assert_close(loss(points[order], labels[order]), expected)
        torch.testing.assert_close(
            loss(points, torch.tensor([2**40, -100, 7, 0])[labels]), expected
        )
        torch.testing.assert_close(loss(points @ rotation, labels), expected)


@given(batches(), tiles)
def test_a_classmate_adds_nothing_to_a_gradient(batch, tile):
    points, labels = batch
    alone = labels != labels[0]
    alone[0] = True
    loss = partial(graph_smoothness_loss, reduction="sum")
    with tile:
        _, with_classmates = value_and_gradient(loss, points, labels)
        _, without = value_and_gradient(loss, points[alone], labels[alone])
    torch.testing.assert_close(with_classmates[0], without[0])


@given(batches(), options, tiles)
def test_gradcheck(batch, options, tile):
    points, labels = batch
    loss = partial(graph_smoothness_loss, labels=labels, **options)
    with tile:
        assert torch.autograd.gradcheck(loss, points.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("tile", [16, 1000])
@pytest.mark.parametrize("case", ["offset", "far clusters", "near duplicates", "duplicates"])
def test_single_precision_agrees_with_double(case, tile, monkeypatch):
    monkeypatch.setattr(batch_graph, "CPU_TILE", tile)
    half, labels = torch.randn(30, 8), torch.randint(5, (60,))
    points = {
        "offset": torch.cat([half, -half]) + 100,
        "far clusters": torch.cat([half + 100, half - 100]),
        "near duplicates": torch.cat([half, half + 1e-5 * torch.randn(30, 8)]),
        "duplicates": torch.cat([half, half]),
    }[case]
    ours = value_and_gradient(graph_smoothness_loss, points, labels, normalize=False)
    exact = value_and_gradient(by_differences, points.double(), labels)
    torch.testing.assert_close(ours, exact, atol=1e-8, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_collapsed_embedding_has_a_finite_gradient(value):
    points = torch.full((30, 4), value)
    loss, gradient = value_and_gradient(graph_smoothness_loss, points, torch.arange(30))
    assert loss.item() == pytest.approx(1)
    assert not gradient.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_compute_in_single(dtype):
    points, labels = torch.randn(40, 8).to(dtype), torch.randint(3, (40,))
    with torch.autocast("cpu", dtype):
        loss, gradient = value_and_gradient(graph_smoothness_loss, points, labels)
    expected = value_and_gradient(graph_smoothness_loss, points.float(), labels)
    torch.testing.assert_close((loss, gradient), (expected[0], expected[1].to(dtype)))


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("neighbors", [None, 2])
def test_no_pair_gives_an_attached_zero(rows, neighbors):
    points, labels = torch.randn(rows, 3), torch.zeros(rows, dtype=torch.int64)
    loss, gradient = value_and_gradient(graph_smoothness_loss, points, labels, neighbors=neighbors)
    assert loss == 0
    assert not gradient.any()


def test_higher_derivatives_are_refused():
    points, labels = torch.randn(4, 2, requires_grad=True), torch.arange(4)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(graph_smoothness_loss(points, labels), points, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.func.grad(graph_smoothness_loss)(points, labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embeddings": torch.zeros(4)}, r"shape \(samples, dimensions\), got \(4,\)"),
        ({"embeddings": torch.zeros(4, 2).long()}, "floating-point"),
        ({"labels": torch.zeros(4)}, "labels must be a tensor of integers"),
        ({"labels": torch.zeros(4, 1).long()}, r"labels has shape \(4, 1\)"),
        *(({"alpha": alpha}, "alpha must be") for alpha in (0, -1, torch.nan, "1")),
        ({"normalize": "False"}, "normalize must be one of True, False"),
        ({"across_ranks": "False"}, "across_ranks must be one of True, False"),
        ({"laplacian": "normalized"}, "laplacian must be one of 'combinatorial', 'random-walk'"),
        ({"neighbors": 0}, "neighbors must be"),
        ({"reduction": "none"}, "reduction must be"),
    ],
)
def test_bad_input(change, message):
    arguments = {"embeddings": torch.zeros(4, 2), "labels": torch.arange(4)} | change
    with pytest.raises((TypeError, ValueError), match=message):
        graph_smoothness_loss(**arguments)


@pytest.mark.parametrize(
    "build",
    [
        partial(GraphSmoothnessLoss, normalize="False"),
        partial(GraphSmoothnessLoss, across_ranks="False"),
        partial(GraphSmoothnessLoss, laplacian="random_walk"),
        partial(similarity_graph, torch.eye(2), normalize="False"),
        partial(graph_laplacian, torch.eye(2), laplacian="random_walk"),
    ],
)
def test_the_module_and_the_graph_check_their_options_too(build):
    with pytest.raises(ValueError, match="must be one of"):
        build()


def test_a_module_pickled_without_a_laplacian_is_combinatorial():
    criterion, points, labels = GraphSmoothnessLoss(), torch.randn(6, 2), torch.arange(6) % 2
    del criterion.laplacian
    torch.testing.assert_close(criterion(points, labels), graph_smoothness_loss(points, labels))


def test_with_distillation_on_the_embeddings():
    model, twin, start = make_model(), make_model(), make_model()
    opt = DistillWrapper(sgd(model.parameters()), model, activation="identity")
    plain = sgd(twin.parameters())
    for _, x, y in make_batches(2):  # For two steps the teacher is the initial model.
        opt.step(lambda net, x=x: net(x), target=y * 50, criterion=GraphSmoothnessLoss())
        plain.zero_grad()
        (by_differences(F.normalize(twin(x)), y) + F.mse_loss(twin(x), start(x))).backward()
        plain.step()
    assert_same(model, twin)


def test_beside_cross_entropy_with_the_retrospective_term_on_a_head():
    model = make_model()
    opt, literal = wrap("retro", model), reference("retro", model)
    for batch in make_batches(6):
        _, x, y = batch
        opt.zero_grad()
        (total_loss(opt, model, batch) + graph_smoothness_loss(model[0](x), y)).backward()
        opt.step()
        literal.model.zero_grad()
        logits, embeddings = literal.model(x), F.normalize(literal.model[0](x))
        term = literal.term(logits, y, lambda net, x=x: net(x))
        (F.cross_entropy(logits, y) + term + by_differences(embeddings, y)).backward()
        literal.step()
    assert_same(model, literal.model)
