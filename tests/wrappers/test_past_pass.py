"""The past pass gives the past model's output, and leaves the live model alone."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retroopt import RetroWrapper
from tests import helpers as h
from tests.wrappers.test_contract import IgnoresItsClosure

X = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="removed from torch"
)


def aged(build, **settings):
    """(model, wrapper, the model as it was), where the weights have moved since the snapshot."""
    torch.manual_seed(0)
    model = build()
    torch.manual_seed(0)
    then = build().train(settings.get("past_mode") == "train")
    opt = RetroWrapper(h.sgd(model.parameters()), model, period=None, **settings)
    opt.snapshot()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * parameter.requires_grad
    return model, opt, then


def assert_past(opt, then, closure):
    for _ in range(2):  # The first pass is a rehearsal, and takes another path.
        torch.testing.assert_close(opt.past(closure), closure(then))


def small(**options):
    return h.make_model(dtype=torch.float32, **options)


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.run = nn.Linear(5, 5), forward

    def forward(self, *args):
        return self.run(self, *args)


def shared_and_tied():
    shared, tied = nn.Linear(5, 5), nn.Linear(5, 5)
    tied.weight = shared.weight
    return nn.Sequential(shared, nn.Tanh(), shared, tied)


def test_shared_modules_and_tied_weights_survive_even_an_exception():
    model, opt, then = aged(shared_and_tied)
    live = dict(model.named_parameters(remove_duplicate=False))
    assert_past(opt, then, lambda net: net(X))
    with pytest.raises(ZeroDivisionError):
        opt.past(lambda net: (net(X), 1 / 0))
    assert all(p is live[name] for name, p in model.named_parameters(remove_duplicate=False))
    assert all(module.training for module in model.modules())
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_closure_gets_the_real_module_and_may_return_anything():
    model, opt, then = aged(small)
    assert_past(opt, then, lambda net: {"head": net(X), "parts": (net[0](X), [net[0].weight * 2])})
    assert_past(opt, then, lambda net: X @ net[0].weight.T)
    assert opt.past(lambda net: (net(X), net))[1] is model
    assert not opt.past(lambda net: net(X)).requires_grad


@pytest.mark.parametrize("past_mode", ["eval", "train"])
def test_batch_norm_statistics_change_nowhere(past_mode):
    model, opt, then = aged(lambda: small(batch_norm=True), past_mode=past_mode)
    model(X)
    before = copy.deepcopy((model.state_dict(), opt.state_dict()["param_groups"][0]["retroopt"]))
    assert_past(opt, then, lambda net: net(X))
    torch.testing.assert_close(model.state_dict(), before[0])
    saved = opt.state_dict()["param_groups"][0]["retroopt"]["past"]["tensors"]
    torch.testing.assert_close(saved, before[1]["past"]["tensors"])


def test_train_mode_leaves_a_frozen_batch_norm_frozen():
    model, opt, then = aged(lambda: small(batch_norm=True), past_mode="train")
    model[1].eval(), then[1].eval()
    assert_past(opt, then, lambda net: net(X))
    assert not model[1].training


def test_dropout_masks_are_the_past_passs_own():
    model, opt, _ = aged(lambda: nn.Sequential(nn.Linear(5, 50), nn.Dropout()), past_mode="train")
    passes = [lambda: model(X), lambda: opt.past(lambda net: net(X))]
    masks = [(passes[turn]() == 0).numpy().tobytes() for turn in (0, 1, 1, 0, 1, 0)]
    assert len(set(masks)) == 6


def test_every_random_stream_is_untouched():
    def noisy(self, x):
        return self.layer(x) + torch.rand(()) + random.random() + np.random.rand()

    def draws(passes):
        torch.manual_seed(3), random.seed(3), np.random.seed(3)
        pasts = [opt.past(lambda net: net(X))[0, 0].item() for _ in range(passes)]
        assert len(set(pasts)) == passes
        return model(X)

    model, opt, _ = aged(lambda: Custom(noisy))
    assert torch.equal(draws(3), draws(0))


def test_attributes_are_restored_whether_assigned_or_changed_in_place():
    def stateful(self, x):
        self.aux_loss = self.layer(x).sum()
        self.log.append(1)
        self.calls += 1
        self.total.data += 1
        self.counter += 1
        return self.layer(x) + self.counter

    model, opt, _ = aged(lambda: Custom(stateful))
    model.log, model.calls, model.total = [], 0, torch.zeros(())
    model.register_buffer("counter", torch.zeros(()))
    model(X)
    aux_loss = model.aux_loss
    first, *others = (opt.past(lambda net: net(X)) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)
    assert model.aux_loss is aux_loss
    assert (model.log, model.calls, model.total, model.counter) == ([1], 1, 1, 1)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "norm",
    [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm],
)
def test_reparametrised_weights(norm):
    model, opt, then = aged(lambda: norm(nn.Linear(5, 3)))
    model(X)
    weight = model.eval().weight
    assert_past(opt, then, lambda net: net(X))
    assert torch.equal(model.weight, weight)


class CachedConvolution(nn.Linear):
    """As torch-geometric's ``GCNConv(cached=True)``, which keeps a tuple from its first call."""

    cached = None

    def forward(self, x, edges):
        self.cached = self.cached or (edges.flip(0), torch.ones(edges.shape[1], 1))
        (ends, starts), weights = self.cached
        x = super().forward(x)
        return x.index_add(0, ends, weights * x[starts])


def test_a_cached_graph_convolution_keeps_its_cache():
    model, opt, then = aged(lambda: CachedConvolution(5, 3))
    edges = torch.randint(8, (2, 20))
    assert_past(opt, then, lambda net: net(X, edges))
    assert model.cached is None


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_recurrent_layers(cell):
    model, opt, then = aged(lambda: cell(5, 3, num_layers=2))
    live = model(X)[0]
    assert_past(opt, then, lambda net: net(X))
    assert torch.equal(model(X)[0], live)


def test_a_transformer_does_not_zero_its_padded_positions():
    def encoder():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)

    _, opt, then = aged(encoder)
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, False, True]])
    assert_past(opt, then, lambda net: net(x, src_key_padding_mask=padding))


def test_a_growing_cache_stays_live():
    def rotary(self, x):
        if len(x) > len(self.table):
            self.register_buffer("table", torch.arange(len(x))[:, None], persistent=False)
        return self.layer(x) + self.table[: len(x)]

    def build():
        model = Custom(rotary)
        model.register_buffer("table", torch.zeros(0, 1), persistent=False)
        return model

    model, opt, then = aged(build)
    for rows in (2, 8):
        model(X[:rows])
        assert_past(opt, then, lambda net, rows=rows: net(X[:rows]))


def test_frozen_parameters_are_not_copied():
    model = small()
    model[0].requires_grad_(False)
    saved = h.wrap("retro", model).state_dict()["param_groups"][0]["retroopt"]["past"]["tensors"]
    assert set(saved) == {"4.weight", "4.bias"}


@h.each_snapshot
@pytest.mark.parametrize("warmup", [0, 5])
def test_the_snapshot_follows_unfreezing(kind, warmup):
    model, batches = h.make_model(), h.make_batches(9)
    model[0].requires_grad_(False)
    literal = h.reference(kind, model, warmup=warmup)
    opt = h.wrap(kind, model, h.sgd(model[-1].parameters()), warmup=warmup)
    h.train(opt, model, batches[:3]), h.train_reference(literal, batches[:3])
    opt.add_param_group({"params": model[0].requires_grad_().parameters()})
    literal.model.requires_grad_()
    h.assert_same(h.train(opt, model, batches[3:]), h.train_reference(literal, batches[3:]))


@h.each_snapshot
@h.each_form
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, IgnoresItsClosure])
def test_lazy_modules(kind, form, optimizer):
    def lazy():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(affine=False)).double()

    batches, model = h.make_batches(7), lazy()
    h.train(h.wrap(kind, model, optimizer(model.parameters(), 0.1, 0.5)), model, batches, form)
    twin = lazy()
    twin.eval()(batches[0][1])
    h.assert_same(model, h.train_reference(h.reference(kind, twin.train()), batches))


def test_the_snapshot_follows_a_cast_and_a_move():
    model, opt, then = aged(small)
    assert_past(opt, then, lambda net: net(X))
    model.double(), then.double()
    assert_past(opt, then, lambda net: net(X.double()))
    model.to("meta")
    assert opt.past(lambda net: net(X.double().to("meta"))).is_meta


def test_resized_embeddings_keep_the_past_of_their_old_rows():
    model, opt, then = aged(lambda: nn.Sequential(nn.Embedding(4, 3)))
    model[0] = nn.Embedding.from_pretrained(torch.cat([model[0].weight, torch.randn(2, 3)]), False)
    expected = torch.cat([then[0].weight, model[0].weight[4:]])
    torch.testing.assert_close(opt.past(lambda net: net(torch.arange(6))), expected)


@pytest.mark.parametrize("classes", [2, 3, 4])
def test_a_new_head_does_not_inherit_the_past_of_the_old_one(classes):
    def head(classes):
        return nn.Sequential(nn.Linear(3, classes), nn.BatchNorm1d(classes))

    model, opt, then = aged(lambda: nn.Sequential(nn.Embedding(4, 3), head(3)))
    model[1] = then[1] = head(classes)
    model[1][1].running_mean.fill_(2)
    expected = then.eval()(torch.arange(4))
    torch.testing.assert_close(opt.past(lambda net: net(torch.arange(4))), expected)


def test_autocast_reaches_the_past_and_keeps_no_stale_cast():
    model, opt, then = aged(small)
    other = nn.Linear(3, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_past(opt, then, lambda net: net(X))
        opt.snapshot()
        past, live = opt.past(lambda net: other(net(X))), other(model(X))
    live.sum().backward()
    assert torch.equal(past, live)
    assert other.weight.grad is not None


@pytest.mark.parametrize("hand_back", [lambda o: o, torch.detach, lambda o: o[:, :3] * 1])
def test_a_closure_that_hands_back_the_live_output(hand_back):
    model, opt, _ = aged(small)
    output = model(X)
    with pytest.raises(ValueError, match="never used the model"):
        opt.loss(output, torch.zeros(8).long(), lambda net: hand_back(output))


def test_a_model_that_changes_its_input():
    _, opt, then = aged(lambda: Custom(lambda self, x: self.layer(x.mul_(2))))
    batch = {"x": X.clone()}
    with pytest.raises(ValueError, match="in place"):
        opt.past(lambda net: net(batch["x"][:4]))
    assert_past(opt, then, lambda net: net(batch["x"].clone()))


def test_a_mutable_cache():
    def attend(self, x, cache):
        cache.keys.append(self.layer(x))
        return sum(cache.keys)

    model, opt, then = aged(lambda: Custom(attend))
    cache = SimpleNamespace(keys=[])
    model(X, cache)
    with pytest.raises(ValueError, match="SimpleNamespace that the model changes"):
        opt.past(lambda net: net(X, cache))
    assert_past(opt, then, lambda net: net(X, SimpleNamespace(keys=[])))


def test_a_container_shared_with_a_hook_carries_the_pasts_values():
    def extractor():
        model = Custom(lambda self, x: (self.layer(x), self.features["layer"])[1])
        features = model.features = {}
        model.layer.register_forward_hook(lambda _, __, output: features.update(layer=output))
        return model

    model, opt, then = aged(extractor)
    live = model(X)
    assert_past(opt, then, lambda net: net(X))
    assert model.features["layer"] is live


def test_nested_state_and_late_hooks_are_restored():
    def forward(self, x):
        self.state.aux_loss = self.layer(x).sum()
        self.losses["aux"].append(1)
        if not self.training:
            self.layer.register_forward_hook(lambda *_: None)
        return self.layer(x)

    model, opt, _ = aged(lambda: Custom(forward))
    model.state, model.losses = SimpleNamespace(), {"aux": []}
    model(X)
    for _ in range(2):
        opt.past(lambda net: net(X))
    assert model.state.aux_loss.requires_grad
    assert (model.losses, model.layer._forward_hooks) == ({"aux": [1]}, {})


def test_parameters_reached_by_another_way():
    def listed():
        model = Custom(lambda self, x: F.linear(x, *self.weights))
        model.weights = list(model.parameters())
        return model

    _, opt, then = aged(listed)
    assert_past(opt, then, lambda net: net(X))

    model, opt, then = aged(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))
    with nn.utils.parametrize.cached():
        model(X)
        assert_past(opt, then, lambda net: net(X))

    model, opt, _ = aged(lambda: Custom(lambda self, x: x @ weight))
    weight = model.layer.weight
    with pytest.raises(
        ValueError, match=r"'layer\.weight' through a reference or a view of its own"
    ):
        opt.past(lambda net: net(X))


@pytest.mark.parametrize("width", [5, 20_000])  # Only a small tensor is copied for the pass.
@pytest.mark.parametrize("view", [torch.t, lambda weight: weight.data.T, lambda w: w[:2].T])
def test_a_stored_view_of_a_parameter_is_refused(width, view):
    model = Custom(lambda self, x: self.layer(x).sum() + x @ self.tied)
    model.layer = nn.Linear(5, width)
    model.tied = view(model.layer.weight)
    for closure in (lambda net: net(X), lambda net: net.run(net, X)):
        with pytest.raises(ValueError, match=r"'layer\.weight' through a reference or a view"):
            h.wrap("retro", model).past(closure)


def test_views_that_do_not_give_the_present_weights_are_allowed():
    def build():
        model, flat = Custom(lambda self, x: x @ self.saved + self.beside), torch.ones(30)
        model.layer.weight.data, model.beside = flat[:25].view(5, 5), flat[25:]
        model.register_buffer("saved", model.layer.weight.detach().T)
        return model

    _, opt, then = aged(build)
    assert_past(opt, then, lambda net: net(X))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_that_rescales_its_weights_for_eval_mode(frozen):
    def forward(self, x):  # As RWKV does.
        if not self.training and not hasattr(self, "rescaled"):
            self.rescaled = self.layer.weight.data.div_(2) is not None
        return self.layer(x)

    def build():
        model = Custom(forward)
        model.layer.weight.requires_grad_(not frozen)
        return model

    model, opt, then = aged(build)
    live = model(X)
    assert_past(opt, then, lambda net: net(X))
    assert torch.equal(model(X), live)


def test_a_lazy_module_must_run_live_first():
    model = nn.LazyLinear(3)
    with pytest.raises(RuntimeError, match="Run the live model first"):
        h.wrap("retro", model).past(lambda net: net(X))
    assert (model(X).shape, model.in_features) == ((8, 3), 5)


def test_forward_hooks_fire_in_both_passes_and_may_ask_for_gradients(capsys):
    def hook(module, inputs, output):
        output.retain_grad()
        output.register_hook(lambda gradient: None).remove()
        print(output.requires_grad)

    model, opt, _ = aged(small)
    model[0].register_forward_hook(hook)
    for _ in range(2):
        opt.step(lambda net: net(X), target=torch.zeros(8).long(), criterion=F.cross_entropy)
    assert capsys.readouterr().out.split() == ["True", "False"] * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@needs_torchscript
def test_torchscript_is_refused_at_construction():
    scripted = torch.jit.script(nn.Linear(5, 3))
    for model in (scripted, nn.Sequential(scripted)):
        with pytest.raises(TypeError, match="TorchScript"):
            h.wrap("retro", model)


def test_data_parallel_is_unwrapped():
    _, opt, then = aged(lambda: nn.DataParallel(small()).cpu())
    assert_past(opt, then.module, lambda net: net[0](X))


def test_zero_3_is_refused_by_name():
    model = small()
    model[0].weight.ds_id = 0  # How DeepSpeed marks the parameters that it has partitioned.
    with pytest.raises(TypeError, match="ZeRO-3"):
        h.wrap("distill", model)
