"""Few processors round their matrix products when allowed to, so these tests do it for them."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from retroopt import graph_smoothness_loss
from retroopt._graph.smoothness import _rounds_products
from tests.graph.test_smoothness import value_and_gradient


class RoundedProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.rstrip("_") in ("addmm", "mm", "matmul"):
            factors = (a.bfloat16().float() if a.dtype is torch.float32 else a for a in args[-2:])
            args = (*args[:-2], *factors)
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _restore_the_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.mkldnn.matmul, torch.backends.cuda.matmul):
        backend.fp32_precision = "none"


@pytest.mark.parametrize("laplacian", ["combinatorial", "random-walk"])
def test_the_gradient_on_tight_clusters_is_float32s(laplacian):
    points, labels = torch.randn(3, 16).repeat(20, 1) + 0.05 * torch.randn(60, 16), torch.arange(60)
    run = partial(
        value_and_gradient, graph_smoothness_loss, points, labels % 4, laplacian=laplacian
    )
    _, expected = run()
    with RoundedProducts():
        _, unwarned = run()
        torch.set_float32_matmul_precision("medium")
        loss, gradient = run()
    assert (unwarned - expected).norm() > 0.01 * expected.norm()
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert loss.dtype is torch.float32
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.parametrize(
    ("allow", "devices"),
    [
        (lambda: None, []),
        (lambda: torch.set_float32_matmul_precision("highest"), []),
        (lambda: torch.set_float32_matmul_precision("high"), ["cpu", "cuda"]),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), ["cpu", "cuda"]),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), ["cuda"]),
        (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), ["cuda"]),
        (lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"), ["cpu"]),
    ],
)
def test_every_way_of_lowering_the_precision_is_seen(allow, devices):
    allow()
    assert [device for device in ("cpu", "cuda", "mps") if _rounds_products(device)] == devices
