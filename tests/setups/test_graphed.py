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
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def trained(device):
    """A wrapper whose snapshot is a few steps old, and the model as it was then."""
    model = h.make_model(batch_norm=True).to(device)
    opt, then = h.wrap("retro", model, period=None), copy.deepcopy(model).eval()
    opt.snapshot()
    h.train(opt, model, [[tensor.to(device) for tensor in batch] for batch in BATCHES])
    return model.eval(), opt, then, BATCHES[0][1].to(device)


def past_goes_around_graphed_modules(device):
    model, opt, then, x = trained(device)
    torch.cuda.make_graphed_callables(model, (x,))
    torch.cuda.make_graphed_callables(model[-1].train(), (x.new_ones(len(x), 8),))
    torch.cuda.make_graphed_callables(model[-1].eval(), (x.new_ones(len(x), 8),))
    model.unused = torch.cuda.make_graphed_callables(torch.sin, (x.clone().requires_grad_(),))
    graphed, live = model.forward, model(x)
    kept = live.clone()
    assert not torch.allclose(live, then(x))
    torch.testing.assert_close(opt.past(lambda net: net(x)), then(x))
    assert model.forward is graphed
    model.alias, hidden = model[-1].forward, x.new_ones(len(x), 8)
    torch.testing.assert_close(opt.past(lambda net: net.alias(hidden)), then[-1](hidden))
    assert torch.equal(live, kept)


def other_graphs_are_refused(device):
    """Also one that is captured after the closure's first pass."""
    model, opt, _, x = trained(device)
    x, functions = x.clone().requires_grad_(), [lambda x: 0]

    def closure(net):
        return net(x) + functions[0](x)

    opt.past(closure)
    functions[0] = torch.cuda.make_graphed_callables(lambda x: model(x), (x,))
    with pytest.raises(ValueError, match="replays a CUDA graph"):
        opt.past(closure)
    torch.testing.assert_close(functions[0](x), model(x))


def test_the_past_goes_around_a_graphed_module():
    past_goes_around_graphed_modules("cpu")


def test_any_other_graph_is_refused():
    other_graphs_are_refused("cpu")


def test_another_thread_may_replay_a_graph_meanwhile():
    _, opt, then, x = trained("cpu")

    def closure(net):
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.cuda.CUDAGraph().replay).result()
        return net(x)

    torch.testing.assert_close(opt.past(closure), then(x))
