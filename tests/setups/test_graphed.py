"""``torch.cuda.make_graphed_callables``, with graphs whose replay leaves the captured output."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests import helpers as h

BATCHES = h.make_batches(4)


@pytest.fixture(autouse=True)
def _graphs_that_do_nothing(monkeypatch):
    class Graph(SimpleNamespace):
        def replay(self):
            pass

    for name in ("Stream", "stream", "synchronize", "graph", "graph_pool_handle", "CUDAGraph"):
        for owner in (torch.cuda, torch.cuda.graphs):
            stand_in = Graph if name == "CUDAGraph" else MagicMock()
            monkeypatch.setattr(owner, name, stand_in, raising=False)


def trained(device):
    """A wrapper whose snapshot is a few steps old, and the model as it was then."""
    model = h.make_model(batch_norm=True).to(device)
    opt, then = h.wrap("retro", model, period=None), copy.deepcopy(model).eval()
    opt.snapshot()
    h.train(opt, model, [[tensor.to(device) for tensor in batch] for batch in BATCHES])
    return model.eval(), opt, then, BATCHES[0][1].to(device)


def evaluates_as_the_past(device):
    model, opt, then, x = trained(device)
    torch.cuda.make_graphed_callables(model, (x,))
    graphed, live = model.forward, model(x)
    assert not torch.allclose(live, then(x))
    torch.testing.assert_close(opt.past(lambda net: net(x)), then(x))
    with opt.past_weights():
        torch.testing.assert_close(model(x), then(x))
    assert model.forward is graphed
    torch.testing.assert_close(live, torch.nn.Sequential.forward(model, x))


def function_is_refused(device):
    model, opt, _, x = trained(device)
    x = x.clone().requires_grad_()
    graphed = torch.cuda.make_graphed_callables(lambda x: model(x), (x,))
    with pytest.raises(ValueError, match="replays a CUDA graph"):
        opt.past(lambda net: net(x) + graphed(x))
    torch.testing.assert_close(graphed(x), model(x))


def test_the_past_goes_around_a_graphed_module():
    evaluates_as_the_past("cpu")


def test_a_graphed_function_is_refused():
    function_is_refused("cpu")


def test_another_thread_may_replay_a_graph_meanwhile():
    _, opt, then, x = trained("cpu")

    def closure(net):
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.cuda.CUDAGraph().replay).result()
        return net(x)

    torch.testing.assert_close(opt.past(closure), then(x))
