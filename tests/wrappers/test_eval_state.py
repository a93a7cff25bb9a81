"""Models that merge, rescale or cache their weights, or swap their graph, for eval mode."""

import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torchvision.models.feature_extraction import create_feature_extractor
from transformers import RwkvConfig, RwkvForCausalLM

from retroopt import DistillWrapper
from tests import helpers as h
from tests.wrappers.test_past_weights import BATCHES, X, averaged


@pytest.fixture(params=[0, 1000], ids=["many frozen", "few frozen"])
def _either_number_of_frozen(request, monkeypatch):
    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", request.param)


each_number_of_frozen = pytest.mark.usefixtures("_either_number_of_frozen")


class MergesInEvalMode(nn.Linear):
    """As loralib's layers do."""

    def __init__(self):
        super().__init__(5, 3, dtype=torch.float64)
        self.weight.requires_grad_(False)
        self.change, self.merged = nn.Parameter(torch.zeros_like(self.weight)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.change.data if mode else self.change.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.change, self.bias)


class RescalesInEvalMode(nn.Linear):
    """As RWKV does."""

    def __init__(self):
        super().__init__(5, 3, dtype=torch.float64)
        self.halved = False

    def forward(self, x):
        if self.halved == self.training:
            with torch.no_grad():
                self.weight.mul_(2 if self.training else 0.5)
            self.halved = not self.training
        return F.linear(x, self.weight * (2 if self.halved else 1), self.bias)


@pytest.mark.parametrize(
    ("make", "eval_first"),
    [(MergesInEvalMode, False), (MergesInEvalMode, True), (RescalesInEvalMode, False)],
)
def test_models_that_change_their_weights_for_eval_mode(make, eval_first):
    opt, expected = averaged(model := make())
    live = model.train(not eval_first)(X)
    with opt.past_weights():
        torch.testing.assert_close(model.eval()(X), expected(X))
    torch.testing.assert_close(model(X), live)
    torch.testing.assert_close(model.train()(X), live)


class CachesInEvalMode(nn.Linear):
    """Of its attributes, only ``cache`` may be cleared."""

    def __init__(self):
        super().__init__(5, 3, dtype=torch.float64)
        self.cache, self.prior, self.results = None, None, []

    def forward(self, x):
        if self.training:
            self.cache, self.results = None, []
            return super().forward(x)
        self.cache = self.weight.detach().clone() if self.cache is None else self.cache
        self.prior = torch.zeros(3) if self.prior is None else self.prior
        self.results.append(len(x))
        return F.linear(x, self.cache, self.bias) + self.prior


@pytest.mark.parametrize("evaluated", [False, True])
def test_each_set_of_weights_has_its_own_cache(evaluated):
    (model := CachesInEvalMode()).train(not evaluated)(X)
    h.train(opt := h.wrap("distill", model.train()), model, BATCHES)
    past, model.prior = opt.past_state_dict(), torch.ones(3)
    model.train(not evaluated)(X)
    with opt.past_weights():
        torch.testing.assert_close(model.eval()(X), F.linear(X, past["weight"], past["bias"]) + 1)
    assert len(model.results) == 1 + evaluated
    torch.testing.assert_close(model.eval()(X), F.linear(X, model.weight, model.bias) + 1)


class RemembersItsMerge(nn.Linear):
    def __init__(self, in_forward):
        super().__init__(5, 3, dtype=torch.float64)
        self.weight.requires_grad_(False)
        self.change = nn.Parameter(torch.zeros_like(self.weight))
        self.added, self.in_forward = None, in_forward

    def settle(self):
        if self.training and self.added is not None:
            self.weight.data -= self.added
            self.added = None
        elif not self.training and self.added is None:
            self.added = self.change.detach().clone()
            self.weight.data += self.added

    def train(self, mode=True):
        super().train(mode)
        if not self.in_forward:
            self.settle()
        return self

    def forward(self, x):
        self.settle()
        return F.linear(x, self.weight + self.training * self.change, self.bias)


@each_number_of_frozen
@pytest.mark.parametrize("in_forward", [False, True])
def test_what_undoes_a_merge_is_not_lost_as_a_cache(in_forward):
    model = RemembersItsMerge(in_forward)
    h.train(opt := h.wrap("distill", model), model, BATCHES)
    live = model.eval()(X)
    with opt.past_weights():
        model(X)
    torch.testing.assert_close(model.train()(X), live)


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(5, 3, dtype=torch.float64)
        self.clear()

    def clear(self):
        self.cache = None

    def cached_weight(self):
        self.cache = self.weight.detach().clone() if self.cache is None else self.cache
        return self.cache

    def forward(self, x):
        if self.training:
            self.clear()
        return F.linear(x, self.weight if self.training else self.cached_weight(), self.bias)


class WithLength(Cached):
    def clear(self):
        self.cache, self.length = None, 0

    def cached_weight(self):
        if self.length < 3:
            self.cache, self.length = self.weight.detach().clone(), 3
        return self.cache


class WithFlag(Cached):
    def clear(self):
        self.cache, self.valid = None, False

    def cached_weight(self):
        if not self.valid:
            self.cache, self.valid = self.weight.detach().clone(), True
        return self.cache


class OnlyFlagIsCleared(WithFlag):
    def clear(self):
        self.valid = False


class WithSchedule(Cached):
    """Its training forward also changes a value that is no part of the cache."""

    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x)


class Ordered(Cached):
    def clear(self):
        self.cache = OrderedDict()

    def cached_weight(self):
        return self.cache.setdefault("cpu", self.weight.detach().clone())


class TakesArgs(Cached):
    def train(self, *args, **kwargs):
        self.clear()
        return super().train(*args, **kwargs)


class NamesItsMode(Cached):
    def train(self, training=True):
        self.clear()
        return super().train(training)


class AbbreviatesItsMode(Cached):
    def train(self, is_train=True):
        self.clear()
        return super().train(is_train)


@pytest.mark.parametrize("live_first", [False, True])
@pytest.mark.parametrize(
    ("make", "weight"),
    [(kind, 1) for kind in (WithLength, WithFlag, OnlyFlagIsCleared, Ordered)]
    + [(kind, 0) for kind in (TakesArgs, NamesItsMode, AbbreviatesItsMode)],
)
def test_forms_of_cache(make, weight, live_first):
    model = make()
    h.train(opt := DistillWrapper(h.sgd(model.parameters()), model, weight=weight), model, BATCHES)
    past = opt.past_state_dict()
    model.eval()
    if live_first:
        model(X)
    with opt.past_weights():
        torch.testing.assert_close(model(X), F.linear(X, *past.values()))
    torch.testing.assert_close(model(X), F.linear(X, model.weight, model.bias))
    torch.testing.assert_close(opt.past(lambda net: net(X)), F.linear(X, *past.values()))


def test_a_schedule_is_no_part_of_a_cache():
    h.train(opt := h.wrap("distill", model := WithSchedule()), model, BATCHES)
    assert opt.past(lambda net: (net(X), net.steps))[1] == len(BATCHES)
    with opt.past_weights():
        assert model.steps == len(BATCHES)


def test_a_merge_at_a_change_of_mode_leaves_the_live_weights_alone(monkeypatch):
    class Merges(MergesInEvalMode):
        def train(self, mode=True):
            return self if mode == self.training else super().train(mode)

    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", 0)
    nn.init.ones_((model := Merges()).change)
    opt = h.wrap("distill", model)
    for mode in (False, True):
        live = model.train(mode)(X)
        torch.testing.assert_close(opt.past(lambda net: net(X)), live)
        torch.testing.assert_close(model(X), live)


def test_a_training_loop_that_is_passed_on_is_not_called():
    class Fits(nn.Linear):
        def train(self, verbose=True):
            raise AssertionError("This would start a training run.")

    class Subclass(Fits):
        def train(self, *args):
            return super().train(*args)

    model = Subclass(5, 3, dtype=torch.float64)
    opt = h.wrap("distill", model)
    torch.testing.assert_close(opt.past(lambda net: net(X)), model(X))


def test_looking_for_caches_draws_no_random_numbers():
    class Draws(Cached):
        def forward(self, x):
            return super().forward(x * np.random.rand() * random.random() if self.training else x)

    opt = h.wrap("distill", Draws())
    np.random.seed(0), random.seed(0)
    opt.past(lambda net: net(X))
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert random.random() == random.Random(0).random()


@pytest.mark.parametrize("prepared", [lambda net: net, lambda net: net.eval()], ids=["", "eval()"])
def test_a_feature_extractor_has_a_graph_for_each_mode(prepared):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(5, 3, dtype=torch.float64)

        def forward(self, x):
            return self.head(F.dropout(x, 0.5, self.training))

    model = create_feature_extractor(Net(), ["head"]).train()
    opt = h.wrap("distill", model)
    passes = [opt.past(lambda net: (prepared(net)(X)["head"], net.forward)) for _ in range(3)]
    for past, forward in passes:
        torch.testing.assert_close(past, model.head(X))
        assert forward == passes[0][1]  # A new one would be compiled anew.
    assert not torch.allclose(model(X)["head"], past)


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("trained", ["rwkv.blocks.2", "head"])
def test_rwkv_gets_its_frozen_weights_back(weight, trained, monkeypatch):
    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", 0)
    config = RwkvConfig(vocab_size=9, hidden_size=4, num_hidden_layers=3, rescale_every=1)
    model = RwkvForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.get_submodule(trained).requires_grad_(True)
    opt = DistillWrapper(h.sgd(model.parameters()), model, weight=weight)

    def logits(net):
        return net(torch.tensor([[1, 2]]), use_cache=False).logits[0]

    for _ in range(2):
        opt.step(logits, target=torch.tensor([2, 3]), criterion=F.cross_entropy)
    live, past = copy.deepcopy(model), opt.past_state_dict()
    with opt.past_weights():
        logits(model.eval())
    torch.testing.assert_close(logits(model), logits(live))
    h.assert_same(model, live, 0)
    torch.testing.assert_close(opt.past_state_dict(), past)
    logits(model.eval())
    with pytest.raises(RuntimeError, match="training mode first"):
        opt.past_state_dict()


def test_a_cache_of_parametrised_weights():
    opt, expected = averaged(model := parametrizations.weight_norm(nn.Linear(5, 3).double()))
    past = expected(X)
    with parametrize.cached():
        live = model(X)
        with opt.past_weights():
            torch.testing.assert_close(model(X), past)
        torch.testing.assert_close(model(X), live)


def lora_config():
    return LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)


def lora():
    return get_peft_model(h.make_model(), lora_config())


@each_number_of_frozen
@pytest.mark.parametrize(
    ("before", "inside"),
    [
        ("", "merge_adapter"),
        ("merge_adapter", ""),
        ("merge_adapter", "float double"),
        ("merge_adapter", "bfloat16"),
        ("", "merge_adapter float"),
        ("", "float merge_adapter"),
    ],
)
def test_merged_adapters(before, inside):
    opt, expected = averaged(model := lora())
    live = model(X)
    if before:
        model.merge_adapter()
    with opt.past_weights():
        torch.testing.assert_close(model(X), expected(X))
        for method in inside.split():
            getattr(model, method)()
        slack = 0.1 if inside == "bfloat16" else 1e-5 if "float" in inside else 1e-7
        output = model(X.to(next(model.parameters())))
        torch.testing.assert_close(output, expected(X).to(output), atol=slack, rtol=0)
    torch.testing.assert_close(model(X), live, atol=1e-12, rtol=0)


def test_the_same_adapters_are_merged_again():
    (model := lora()).add_adapter("other", lora_config())
    opt, _ = averaged(model)
    model.merge_adapter(["default", "other"])
    live = model(X)
    opt.past_state_dict()
    torch.testing.assert_close(model(X), live)


@pytest.mark.parametrize("steps", [0, 3])
def test_adapters_that_are_merged_before_the_frozen_weights_are_copied(steps):
    opt, _ = averaged(model := lora(), BATCHES[:steps])
    with opt.past_weights():
        expected = model(X)
    opt.load_state_dict(opt.state_dict())
    model.merge_adapter()
    opt.state_dict()
    with opt.past_weights():
        torch.testing.assert_close(model(X), expected)


@each_number_of_frozen
def test_a_snapshot_counts_merged_adapters_once():
    opt, _ = averaged(model := lora())
    live = model(X)
    model.merge_adapter()
    opt.snapshot()
    model.unmerge_adapter()
    with opt.past_weights():
        torch.testing.assert_close(model(X), live)
