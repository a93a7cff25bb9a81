"""``compile=True`` gives the plain past pass's result, and stops compiling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from retroopt import _torch_internals as internals
from tests import helpers as h
from tests.wrappers.test_past_pass import X, aged, assert_past, small


@pytest.fixture
def _however_short(monkeypatch):
    monkeypatch.setattr("retroopt._replay.rehearsal.FEWEST_OPERATORS", 0)


class Residual(nn.Module):
    """Convolutions with and without BatchNorm, bias, groups and one channel."""

    def __init__(self, flatten=torch.flatten):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, padding=1)
        self.first = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.second = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2), nn.BatchNorm2d(4, affine=False)
        )
        self.last, self.head, self.flatten = nn.Conv2d(4, 2, 1, 2), nn.Linear(18, 3), flatten

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.second(self.first(x).relu_())).relu()
        return self.head(self.flatten(self.last(x), 1))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.head(self.embed(tokens).mean(1))


class Uncapturable(Tokens):
    def forward(self, tokens):
        self.largest = tokens.max().item()
        return super().forward(tokens) * (2 if self.largest % 2 else 1)


def images(step):
    return torch.randn(5 if step % 4 == 3 else 8, 1, 6, 6)  # With a short last batch.


def tokens(step):
    return torch.randint(9, (8, 2 + step))


def follows_the_uncompiled_wrapper(kind, model, draw, **settings):
    """Returns the number of graphs compiled by each step."""
    twin, graphs = copy.deepcopy(model), []
    opt, plain = h.wrap(kind, model, compile=True, **settings), h.wrap(kind, twin, **settings)
    for step in range(14):
        x, before = draw(step), counters["stats"]["unique_graphs"]
        for wrapper in (opt, plain):
            y = torch.arange(len(x), device=x.device) % 3
            wrapper.step(lambda net, x=x: net(x), target=y, criterion=F.cross_entropy)
        opt.load_state_dict(opt.state_dict())
        graphs.append(counters["stats"]["unique_graphs"] - before)
        torch.testing.assert_close(opt.last_term, plain.last_term, atol=1e-4, rtol=0)
    h.assert_same(model, twin, 1e-4)
    return graphs


@pytest.mark.usefixtures("_however_short")
@pytest.mark.filterwarnings("error:compile=True failed")
@pytest.mark.parametrize(
    ("kind", "model", "draw"),
    [("retro", Residual, images), ("distill", Residual, images), ("distill", Tokens, tokens)],
)
def test_refreshes_loads_and_new_shapes_compile_at_most_twice(kind, model, draw):
    settings = {"norm": "l2"} if kind == "retro" else {}  # Rounding may flip the sign under L1.
    assert sum(follows_the_uncompiled_wrapper(kind, model(), draw, **settings)) == 2


@pytest.mark.filterwarnings("error:compile=True failed")
def test_a_model_that_views_its_feature_maps():
    model = Residual(lambda x, _: x.view(len(x), -1))
    assert sum(follows_the_uncompiled_wrapper("distill", model, lambda _: images(0))) == 1


@pytest.mark.usefixtures("_however_short")
def test_an_uncapturable_model():
    assert not any(follows_the_uncompiled_wrapper("distill", Uncapturable(), tokens)[10:])


@pytest.mark.usefixtures("_however_short")
def test_without_a_compiler_it_warns_and_runs_uncompiled():
    options = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(options), pytest.warns(UserWarning, match="uncompiled"):
        follows_the_uncompiled_wrapper("distill", Tokens(), lambda _: tokens(40))


def test_a_pass_too_short_to_gain_is_not_compiled():
    assert not any(follows_the_uncompiled_wrapper("distill", Tokens(), tokens))


def test_the_past_pass_stays_out_of_the_users_cuda_graphs(monkeypatch):
    def with_one_output_buffer(graph, inputs):  # torch's CUDA graphs share their memory.
        return lambda *inputs: [buffer.copy_(graph(*inputs)[0])]

    (model, opt, then), buffer = aged(small), torch.empty(8, 3)
    forward = torch.compile(lambda net: net(X), backend=with_one_output_buffer)
    monkeypatch.setattr(internals, "replays_cuda_graphs", lambda: True)
    with torch.no_grad():
        live = forward(model)
        assert_past(opt, then, lambda net: forward(net) if net is model else net(X))
        torch.testing.assert_close(live, model(X))
