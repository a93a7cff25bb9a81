import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from retroopt import distillation_loss
from tests import reference

temperatures = st.floats(0.2, 10)


@given(st.sampled_from([(1, 2), (7, 5), (3, 4, 6)]), temperatures)
def test_softmax_is_the_scaled_divergence(shape, temperature):
    output, past = torch.randn(2, *shape, dtype=torch.float64)
    output.requires_grad_()
    ours = distillation_loss(output, past, temperature=temperature, activation="softmax")
    literal = reference.distillation(output, past, temperature).mean()
    torch.testing.assert_close(ours, literal)
    torch.testing.assert_close(*(torch.autograd.grad(t, output) for t in (ours, literal)))


@given(temperatures)
def test_sigmoid_is_softmax_over_two_classes(temperature):
    logits = torch.randn(2, 9, dtype=torch.float64) * 10
    two_classes = torch.stack([logits, torch.zeros_like(logits)], 2)
    torch.testing.assert_close(
        distillation_loss(*logits, temperature=temperature, activation="sigmoid"),
        reference.distillation(*two_classes, temperature).mean(),
    )


def test_identity_is_the_squared_distance_whatever_the_labels():
    output, past = torch.randn(2, 3, 2)
    term = distillation_loss(output, past, torch.tensor([70, -4, 9]), activation="identity")
    torch.testing.assert_close(term, F.mse_loss(output, past))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_classes_masked_with_minus_infinity_drop_out(reduction):
    kept = torch.randn(2, 4, 3)
    output, past = F.pad(kept, (0, 1), value=-torch.inf)
    options = {"activation": "softmax", "reduction": reduction}
    term = distillation_loss(output.requires_grad_(), past, **options)
    torch.testing.assert_close(term, distillation_loss(*kept, **options))
    assert torch.autograd.grad(term.sum(), output)[0].isfinite().all()
