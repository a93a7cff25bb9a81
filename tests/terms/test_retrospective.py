import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retroopt import retrospective_loss
from tests import reference

kappas = st.floats(0, 10)
values = st.integers(-1000, 1000).map(lambda n: n / 64)
ordered = st.lists(values, min_size=3, max_size=3, unique=True).map(sorted)


def term_and_slope(now, past, target, kappa, norm="l1"):
    now, past, target = (torch.tensor([v], dtype=torch.float64) for v in (now, past, target))
    term = retrospective_loss(
        now.requires_grad_(), past, target, kappa=kappa, norm=norm, activation="identity"
    )
    return term.item(), torch.autograd.grad(term, now)[0].item()


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("now past target", lambda kappa: -1),  # Eq. 6
        ("past now target", lambda kappa: -2 * kappa - 1),
        ("past target now", lambda kappa: 1),
        ("target past now", lambda kappa: 1),  # Eq. 7
        ("target now past", lambda kappa: 2 * kappa + 1),
        ("now target past", lambda kappa: -1),
    ],
)
@given(points=ordered, kappa=kappas)
def test_the_gradient_in_each_region(order, expected, points, kappa):
    _, slope = term_and_slope(**dict(zip(order.split(), points, strict=True)), kappa=kappa)
    assert slope == pytest.approx(expected(kappa))


@given(values, values, values, kappas)
def test_l1_never_points_away_from_the_target_where_its_minimum_is(now, past, target, kappa):
    term, slope = term_and_slope(now, past, target, kappa)
    assert slope * (now - target) >= 0
    assert term >= term_and_slope(target, past, target, kappa)[0] + abs(now - target) - 1e-9


@given(values, values, values, kappas)
def test_the_l2_minimum_overshoots_the_target(offset, past, target, kappa):
    best = target + kappa * (target - past)
    term, slope = term_and_slope(best, past, target, kappa, "l2")
    assert slope == pytest.approx(0, abs=1e-9)
    elsewhere = term_and_slope(best + offset, past, target, kappa, "l2")[0]
    assert elsewhere - term == pytest.approx(offset**2, abs=1e-7)


@given(
    st.sampled_from([(1, 2), (7, 5), (3, 4, 6), (2, 3, 4, 5)]),
    kappas,
    st.sampled_from(["l1", "l2"]),
)
def test_class_indices_follow_equation_1(shape, kappa, norm):
    output, past = torch.randn(2, *shape, dtype=torch.float64)
    labels = torch.randint(shape[1], shape[:1] + shape[2:])
    ours = retrospective_loss(output.requires_grad_(), past, labels, kappa=kappa, norm=norm)
    literal = reference.retrospective(output, past, labels, kappa, norm).mean()
    torch.testing.assert_close(ours, literal)
    torch.testing.assert_close(*(torch.autograd.grad(t, output) for t in (ours, literal)))


@pytest.mark.parametrize("activation", ["softmax", "sigmoid", "identity"])
def test_one_hot_targets_equal_class_indices(activation):
    (output, past), labels = torch.randn(2, 6, 4), torch.randint(4, (6,))
    dense = retrospective_loss(output, past, torch.eye(4)[labels], activation=activation)
    torch.testing.assert_close(
        dense, retrospective_loss(output, past, labels, activation=activation)
    )


def test_sigmoid_by_hand():
    # sigmoid(0) = 1/2 and sigmoid(-log 3) = 1/4, so the term is 3 * 1/2 - 2 * 1/4.
    past = -torch.tensor([3.0]).log()
    term = retrospective_loss(torch.zeros(1), past, torch.tensor([True]), activation="sigmoid")
    assert term.item() == pytest.approx(1.0)


def test_a_target_is_required():
    with pytest.raises(TypeError, match="target is None"):
        retrospective_loss(torch.ones(2, 2), torch.ones(2, 2), None, activation="identity")
