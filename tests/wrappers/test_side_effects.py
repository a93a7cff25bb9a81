"""Models that keep state, and closures that run more than the model."""

import copy
import random
from functools import partial
from operator import methodcaller
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from retroopt import RetroWrapper
from tests import helpers as h
from tests.wrappers.test_checkpoints import entry, through_a_file
from tests.wrappers.test_past_pass import Custom, X, aged, assert_past, small

Y = torch.arange(8) % 3


def forward(net):
    return net(X)


class Collector:
    def __init__(self):
        self.features, self.meter = {}, SimpleNamespace(calls=0, total=torch.zeros(()))

    def __call__(self, module, inputs, output):
        self.features["hidden"] = output
        self.meter.calls += 1
        self.meter.total += output.detach().sum()


def test_what_hooks_collect_is_the_live_passs_alone():
    def hook(module, inputs, output):
        nonlocal calls, sizes
        calls, sizes = calls + 1, np.add(sizes, 1, out=sizes)
        log.append(output)

    (model, opt, _), collector = aged(small), Collector()
    calls, sizes, log = 0, np.zeros(1), []
    model[0].register_forward_hook(collector), model[0].register_forward_hook(hook)
    for step in range(1, 4):
        opt.loss(model(X), Y, forward)
        assert collector.features["hidden"] is log[-1]
        assert log[-1].requires_grad
        assert collector.meter.calls == calls == sizes[0] == len(log) == step
    torch.testing.assert_close(collector.meter.total, 3 * log[0].sum())


def test_a_closure_may_return_what_hooks_collect():
    (model, opt, then), collector = aged(small), Collector()
    model[0].register_forward_hook(collector)
    for _ in range(2):
        model(X)
        past = opt.past(lambda net: (net(X), collector.features))[1]["hidden"]
        torch.testing.assert_close(past, then[0](X))


@pytest.mark.parametrize("held", ["directly", "by a trainer"])
def test_a_discriminators_statistics_move_once_a_step(held):
    model, opt, _ = aged(small)
    critics = [nn.Sequential(nn.BatchNorm1d(3), parametrizations.spectral_norm(nn.Linear(3, 3)))]
    critics.append(copy.deepcopy(critics[0]))
    twin, trainer = copy.deepcopy(critics[0]), SimpleNamespace(parts={"critics": critics})
    for _ in range(3):
        twin(model(X))
        for k, critic in enumerate(critics):
            closure = {
                "directly": lambda g: critic(g(X)),
                "by a trainer": lambda g: trainer.parts["critics"][k](g(X)),
            }[held]
            opt.loss(closure(model), Y, closure)
    for critic in critics:
        h.assert_same(critic, twin, 0)


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
def test_a_hidden_state_in_an_attribute(cell):
    def recur(self, x):
        output, self.hidden = self.cell(x, self.hidden)
        return output

    def from_the_start(net):
        net.hidden = None
        return net(X)

    model = Custom(recur)
    model.cell, model.hidden = cell(5, 3), None
    opt = h.wrap("distill", model, warmup=0)
    with pytest.raises(ValueError, match=r"carries state.*self\.hidden"):
        opt.loss(model(X), Y, forward)
    assert opt.loss(from_the_start(model), Y, from_the_start) < 1e-6


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = h.make_model()
        self.codebook = nn.Parameter(torch.eye(3).double(), requires_grad=False)

    def forward(self, x):
        output = self.body(x)
        if self.training:
            self.codebook.data.lerp_(output.detach()[:3], 0.2)
        return output @ self.codebook.clone()


@h.each_snapshot
def test_a_frozen_parameter_that_the_model_moves(kind):
    model, batches = Quantiser(), h.make_batches(9)
    literal, opt = h.reference(kind, model), h.wrap(kind, model)
    h.train(opt, model, batches[:4])
    state, opt = through_a_file(opt.state_dict()), h.wrap(kind, model)
    opt.load_state_dict(state)
    h.assert_same(h.train(opt, model, batches[4:]), h.train_reference(literal, batches))


def test_among_many_frozen_parameters_only_those_that_move_are_copied(monkeypatch):
    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", 0)
    model, batches = Quantiser(), h.make_batches(4)
    model.body[0].requires_grad_(False)
    opt = h.wrap("retro", model)
    h.train(opt, model, batches[:2])
    h.total_loss(opt, model, batches[2]).backward()
    then = copy.deepcopy(model).eval()
    opt.step()
    h.train(opt, model, batches[3:])
    assert_past(opt, then, lambda net: net(X.double()))
    assert set(entry(opt.state_dict())["method"][2]) == {"codebook"}


def with_a_large_buffer(dtype, *, beside_a_weight=False):
    """The first of its values are added to the output."""
    model = Custom(lambda self, x: self.layer(x)[:, :3] + self.holder.large[:3])
    model.holder = nn.Linear(1, 1) if beside_a_weight else nn.Module()
    model.holder.register_buffer("large", (torch.arange(2100 * 2048) % 2).to(dtype))
    return model


def test_a_quantised_models_buffers_are_copied_only_once_they_move():
    model, batches = with_a_large_buffer(torch.int32), h.make_batches(2, dtype=torch.float32)
    opt = h.wrap("retro", model)
    h.train(opt, model, batches[:1])
    state = opt.state_dict()
    assert set(entry(state)["past"]["tensors"]) == {"layer.weight", "layer.bias"}
    assert not entry(state)["method"][2]
    model.holder.large += 1
    h.train(opt, model, batches[1:])
    assert set(entry(opt.state_dict())["method"][2]) == {"holder.large"}
    # A checkpoint may list it, and torch.distributed.checkpoint loads only what a wrapper has.
    entry(state)["past"]["names"] += ("holder.large",)
    opt.load_state_dict(state)


@pytest.mark.parametrize("change", [lambda mask: mask.copy_(mask.roll(1)), torch.Tensor.zero_])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bool, torch.uint8, torch.int64, torch.int8], ids=str
)
def test_a_large_mask_or_queue_keeps_its_past(dtype, change):
    build = partial(with_a_large_buffer, dtype, beside_a_weight=dtype is torch.int8)
    model, opt, then = aged(build)
    change(model.holder.large.data)
    assert_past(opt, then, forward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_large_buffer_that_is_written_inside_past_weights_is_put_back(dtype):
    model, opt, then = aged(partial(with_a_large_buffer, dtype))
    with opt.past_weights():
        model.holder.large.add_(1)
    assert torch.equal(model.holder.large, then.holder.large)


def rebinding(self):
    self.layer.weight.data = self.layer.weight.data.clamp(-0.1, 0.1)


WRITES = {
    "data =": rebinding,
    "data in place": lambda self: self.layer.weight.data.mul_(2),
    "buffer": lambda self: F.batch_norm(X, self.mean, self.mean + 1, training=True),
    "attribute": lambda self: self.table.data.add_(1),
    "container": lambda self: self.log.append(1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("past_mode", ["eval", "train"])
def test_writes_that_come_only_in_later_passes(write, frozen, past_mode):
    def sometimes(self, x):
        if len(x) < 8:
            WRITES[write](self)
        return self.layer(x) + self.mean + self.table + len(self.log)

    def build():
        model = Custom(sometimes)
        model.layer.weight.requires_grad_(not frozen)
        model.register_buffer("mean", torch.zeros(5))
        model.table, model.log = torch.zeros(5), []
        return model

    model, opt, then = aged(build, past_mode=past_mode)
    live = model(X)
    for rows in (8, 4, 4):
        opt.past(lambda net: net(X[:rows]))
    assert_past(opt, then, forward)
    assert torch.equal(model(X), live)


def test_large_live_tensors_are_copied_only_if_they_are_written(monkeypatch):
    def grow(self, x):
        if len(x) == 4:
            self.layer.weight.mul_(2)
        return self.layer(x)

    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", 0)
    model = Custom(grow)
    model.layer.weight.requires_grad_(False)
    opt = h.wrap("retro", model)
    with pytest.raises(RuntimeError, match="changed a live tensor"):
        [opt.past(lambda net: net(X[:rows])) for rows in (8, 4)]
    opt, before = h.wrap("retro", model), model.layer.weight.clone()
    [opt.past(lambda net: net(X[:rows])) for rows in (4, 4)]
    assert torch.equal(model.layer.weight, before)


OUTSIDE = torch.Generator()
GENERATORS = {
    "torch": (torch.Generator, lambda g: torch.rand((), generator=g).item()),
    "numpy": (partial(np.random.default_rng, 0), lambda g: g.random()),
    "python": (partial(random.Random, 0), lambda g: g.random()),
    "global": (lambda: OUTSIDE.manual_seed(0) and 0, lambda _: torch.rand((), generator=OUTSIDE)),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_models_own_generator(name):
    make, draw = GENERATORS[name]
    model, opt, _ = aged(lambda: Custom(lambda self, x: 0 * self.layer(x) + draw(self.generator)))
    model.generator = make()
    expected, model.generator = model(X), make()
    pasts = [opt.past(forward) for _ in range(2)]
    assert torch.equal(model(X), expected)
    assert not any(torch.equal(past, expected) for past in pasts)


class Rescaling(nn.Linear):
    """As RWKV does."""

    def __init__(self):
        super().__init__(5, 3)
        self.rescaled = False

    def forward(self, x):
        if self.rescaled == self.training:
            self.weight.data.mul_(2 if self.training else 0.5)
            self.rescaled = not self.training
        return F.linear(x, self.weight * (2 if self.rescaled else 1))


class Caching(nn.Linear):
    """As LeViT does."""

    def __init__(self):
        super().__init__(5, 3)
        self.cache = {}

    def train(self, mode=True):
        self.cache = {} if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return super().forward(x)
        return F.linear(x, self.cache.setdefault("weight", self.weight * 1), self.bias)


class Merging(nn.Linear):
    """Its eval mode lives in train(), as in loralib."""

    def __init__(self):
        super().__init__(5, 3)
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.bias[:, None] * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)


@pytest.mark.parametrize("build", [Rescaling, Caching, Merging])
@pytest.mark.parametrize("past_first", [False, True])
def test_what_a_live_eval_pass_sets_up_does_not_reach_the_past(build, past_first):
    model, opt, then = aged(build)
    if past_first:
        assert_past(opt, then, forward)
    live = model.eval()(X)
    assert_past(opt, then, forward)
    assert torch.equal(model(X), live)
    model.train()
    assert_past(opt, then, forward)


def test_weights_that_are_rescaled_for_eval_mode_are_no_snapshot():
    model, opt, _ = aged(Rescaling)
    opt.past(forward), model.eval()(X)
    with pytest.raises(RuntimeError, match=r"Rescaling\.rescaled.*training mode first"):
        opt.snapshot()


def test_what_the_user_sets_reaches_the_past():
    def build():
        model = Custom(lambda self, x: self.layer(x) * self.context)
        model.context = None
        return model

    model, opt, then = aged(build)
    model.eval().context = then.context = torch.full((5,), 2.0)
    assert_past(opt, then, forward)


def test_an_attribute_that_comes_to_need_a_guard():
    model, opt, _ = aged(small)
    model[0].total = 0

    def counting(net):
        net[0].total += 1
        return net(X)

    opt.past(counting), opt.past(counting)
    model[0].total = torch.tensor(0)
    opt.past(counting)
    assert model[0].total == 0


def good(x, net):
    return net(x)


def bad(x, net):
    return x


class Runner:
    def __init__(self, function):
        self.function = function

    def __call__(self, net):
        return self.function(X, net)


@pytest.mark.parametrize(
    "make",
    [lambda f: partial(f, X), Runner, lambda f: Runner(f).__call__, lambda f: lambda n: f(X, n)],
)
def test_each_closure_is_audited(make):
    _, opt, then = aged(small)
    assert_past(opt, then, make(good))
    with pytest.raises(ValueError, match="never used the model"):
        opt.past(make(bad))


def test_each_methodcaller_is_audited():
    _, opt, then = aged(small)
    assert_past(opt, then, methodcaller("forward", X))
    with pytest.raises(ValueError, match="never used the model"):
        opt.past(methodcaller("extra_repr"))


def test_the_past_stays_pruned_when_pruning_is_made_permanent():
    model, opt, _ = aged(small)
    prune.l1_unstructured(model[0], "weight", 0.5)
    before, kept = opt.past(forward), model[0].weight_mask.bool()
    prune.remove(model[0], "weight")
    torch.testing.assert_close(opt.past(forward), before)
    assert torch.equal(opt.past_state_dict()["0.weight"] != 0, kept)


def nest(model):
    model[0] = nn.Sequential(model[0])


@pytest.mark.parametrize(
    "change",
    [
        nest,
        lambda model: prune.identity(model[0], "weight"),
        lambda model: parametrizations.weight_norm(model[0]),
    ],
)
def test_a_renamed_parameter_keeps_its_past(change):
    model, opt, then = aged(small)
    assert_past(opt, then, forward)
    change(model)
    assert_past(opt, then, forward)
    change(twin := small())
    state, opt = through_a_file(opt.state_dict()), RetroWrapper(h.sgd(twin.parameters()), twin)
    state["param_groups"][0]["params"] = opt.state_dict()["param_groups"][0]["params"]
    opt.load_state_dict(state)
    assert_past(opt, then, forward)


def test_weights_of_a_tensor_subclass_are_refused_at_once():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model := small(), int8_weight_only_quantized_training())
    with pytest.raises(TypeError, match=r"model\.0\.weight is a Int8.*memory="):
        h.wrap("retro", model)
    model[0].requires_grad_(False), model[-1].weight.requires_grad_(False)
    opt = h.wrap("distill", model)
    h.train(opt, model, h.make_batches(4, dtype=torch.float32))
    assert opt.last_term > 0


def test_past_lets_a_hook_hand_over_the_past_features():
    model, features, batches = h.make_model(), {}, h.make_batches(2)
    model[0].register_forward_hook(lambda _, x, output: features.update(hidden=output))
    opt, first = h.wrap("retro", model), model[0](batches[0][1])
    h.train(opt, model, batches)
    for _ in range(2):
        model(batches[0][1])
        opt.past(lambda net: net(batches[0][1]))
        torch.testing.assert_close(features["hidden"], first)


def test_a_model_whose_train_is_its_own_loop_and_that_renews_a_constant():
    class Homemade(nn.Linear):
        scale = None

        def train(self, epochs=10):
            raise AssertionError

        def forward(self, x):
            self.scale = torch.tensor(2.0) if self.scale is None else self.scale.clone()
            return super().forward(x) * self.scale

    model, (_, x, y) = Homemade(5, 3).double(), h.make_batches(1)[0]
    opt = h.wrap("distill", model, warmup=0)
    assert opt.loss(model(x), y, lambda net: net(x)) == 0
