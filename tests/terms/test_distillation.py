import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from retroopt import distillation_loss
from tests import reference

settings = st.fixed_dictionaries(
    {"temperature": st.floats(0.2, 10)},
    optional={"tolerance": st.floats(0.01, 10), "agreement": st.floats(0, 5)},
)


@given(st.sampled_from([(1, 2), (7, 5), (3, 4, 6)]), settings)
def test_softmax_is_the_scaled_divergence(shape, settings):
    output, past = torch.randn(2, *shape, dtype=torch.float64)
    output.requires_grad_()
    ours = distillation_loss(output, past, **settings, activation="softmax")
    literal = reference.distillation(output, past, **settings).mean()
    torch.testing.assert_close(ours, literal)
    torch.testing.assert_close(*(torch.autograd.grad(t, output) for t in (ours, literal)))


@given(settings)
def test_sigmoid_is_softmax_over_two_classes(settings):
    logits = torch.randn(2, 9, dtype=torch.float64) * 10
    two_classes = torch.stack([logits, torch.zeros_like(logits)], 2)
    torch.testing.assert_close(
        distillation_loss(*logits, **settings, activation="sigmoid"),
        reference.distillation(*two_classes, **settings).mean(),
    )


def test_with_a_tolerance_the_pull_of_a_far_past_fades():
    output, past = torch.zeros(3, requires_grad=True), torch.tensor([0.01, 1.0, 100.0])
    distillation_loss(output, past, tolerance=1, activation="identity", reduction="sum").backward()
    torch.testing.assert_close(output.grad, -2 * past / (1 + past**2))


def test_with_a_tolerance_regression_is_never_pulled_away_from_its_target():
    output, target = torch.zeros(3, requires_grad=True), torch.ones(3, requires_grad=True)
    behind_between_and_beyond = torch.tensor([-1.0, 0.5, 7.0])
    options = {"tolerance": 1e9, "activation": "identity", "reduction": "sum"}
    distillation_loss(output, behind_between_and_beyond, target, **options).backward()
    assert (output.grad.tolist(), target.grad) == ([0, -1, -2], None)


def test_with_a_tolerance_a_binary_output_is_never_pulled_away_from_its_label():
    output, past = torch.zeros(5, requires_grad=True), torch.tensor([-2.0, 2, -2, 2, 9])
    labels = torch.tensor([1, 1, 0, 0, 0.8])
    options = {"temperature": 1, "tolerance": 1e9, "activation": "sigmoid", "reduction": "sum"}
    distillation_loss(output, past, labels, **options).backward()
    pull = past[1].sigmoid().item() - 0.5
    torch.testing.assert_close(output.grad, torch.tensor([0, -pull, pull, 0, -0.3]))


@given(st.sampled_from([(), (9,), (3, 4)]), settings, st.booleans())
def test_two_logits_train_as_one_does(shape, settings, soft):
    dim = min(1, len(shape))
    first, second, past_first, past_second = 3 * torch.randn(4, *shape, dtype=torch.float64)
    share = torch.rand(shape, dtype=torch.float64) if soft else torch.randint(2, shape)
    second.requires_grad_()
    one = distillation_loss(
        second - first, past_second - past_first, share, **settings, activation="sigmoid"
    )
    two = distillation_loss(
        torch.stack([first, second], dim),
        torch.stack([past_first, past_second], dim),
        torch.stack([1 - share, share], dim) if soft else share,
        **settings,
        activation="softmax",
    )
    torch.testing.assert_close(two, one)
    torch.testing.assert_close(*(torch.autograd.grad(term, second) for term in (two, one)))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("temperature", [0.5, 3])
def test_a_masked_class_leaves_nothing_to_learn_of_two(reduction, temperature):
    past = torch.tensor([[1.0, -torch.inf], [-torch.inf, 2.0]])
    output = (past + 1).requires_grad_()
    options = {"tolerance": 0.1, "temperature": temperature, "reduction": reduction}
    term = distillation_loss(output, past, torch.tensor([0, 1]), **options).sum()
    assert term == 0
    assert not torch.autograd.grad(term, output)[0].any()


def test_agreement_does_not_look_at_the_labels():
    output, past, labels = torch.zeros(1), torch.tensor([-5.0]), torch.ones(1)
    options = {"tolerance": 0.1, "agreement": 1, "activation": "sigmoid"}
    gradient = torch.func.grad(distillation_loss)(output, past, labels, **options)
    assert gradient > 0.1


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_rounding_does_not_break_a_tiny_tolerance(activation, reduction):
    past = 30 * torch.randn(200, 5)
    output = (past + 1e-4 * torch.randn_like(past)).requires_grad_()
    options = {"tolerance": 1e-9, "activation": activation, "reduction": reduction}
    term = distillation_loss(output, past, **options).sum()
    assert term.isfinite()
    assert torch.autograd.grad(term, output)[0].isfinite().all()


def test_agreement_needs_classes():
    with pytest.raises(ValueError, match="activation='identity'"):
        distillation_loss(torch.ones(2), torch.ones(2), agreement=1, activation="identity")


def test_identity_is_the_squared_distance_whatever_the_labels():
    output, past = torch.randn(2, 3, 2)
    term = distillation_loss(output, past, torch.tensor([70, -4, 9]), activation="identity")
    torch.testing.assert_close(term, F.mse_loss(output, past))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("settings", [{}, {"tolerance": 0.1, "agreement": 3}])
def test_classes_masked_with_minus_infinity_drop_out(reduction, settings):
    kept = torch.randn(2, 4, 3)
    output, past = F.pad(kept, (0, 1), value=-torch.inf)
    options = {"activation": "softmax", "reduction": reduction, **settings}
    term = distillation_loss(output.requires_grad_(), past, **options)
    torch.testing.assert_close(term, distillation_loss(*kept, **options))
    assert torch.autograd.grad(term.sum(), output)[0].isfinite().all()


@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_a_class_that_only_the_output_masks_is_infinitely_far_off(tolerance):
    output, past = torch.tensor([[0, 0, -torch.inf]]), torch.tensor([[0, 0, -30.0]])
    assert distillation_loss(output, past, torch.tensor([0]), tolerance=tolerance) == torch.inf
