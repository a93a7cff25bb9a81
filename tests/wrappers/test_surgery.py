"""Merging, fusing or pruning the live model, as for an export."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests import helpers as h
from tests.wrappers.test_eval_state import lora
from tests.wrappers.test_past_weights import BATCHES, X, averaged


def fuse(model):
    model[0], model[1] = nn.utils.fuse_linear_bn_eval(*model.eval()), nn.Identity()


def on_weight(change, **options):
    return lambda model: change(model[0], "weight", **options)


def leave(_):
    pass


PRUNE = on_weight(prune.l1_unstructured, amount=0.5)
UNPARAMETRISE = on_weight(parametrize.remove_parametrizations)
BEFORE_AND_INSIDE = {
    "fuse": (leave, fuse),
    "prune": (leave, PRUNE),
    "prune for good": (PRUNE, on_weight(prune.remove)),
    "add weight norm": (leave, on_weight(parametrizations.weight_norm)),
    "remove weight norm": (on_weight(parametrizations.weight_norm), UNPARAMETRISE),
    "remove spectral norm": (on_weight(parametrizations.spectral_norm), UNPARAMETRISE),
    "remove the old spectral norm": (
        on_weight(nn.utils.spectral_norm),
        on_weight(nn.utils.remove_spectral_norm),
    ),
}
refusal = partial(pytest.raises, RuntimeError, match="layers were changed")


@pytest.mark.parametrize("name", BEFORE_AND_INSIDE)
def test_a_change_inside_the_block_is_refused_and_training_goes_on_exactly(name):
    before, inside = BEFORE_AND_INSIDE[name]
    runs = []
    for changes in (False, True):
        torch.manual_seed(0)
        before(model := nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)).double())
        h.train(opt := h.wrap("distill", model, weight=0), model, BATCHES[:4])
        if changes:
            with refusal(), opt.past_weights():
                inside(model)
        h.train(opt, model, BATCHES[4:])
        runs.append((model.state_dict(), opt.past_state_dict()))
    torch.testing.assert_close(*runs, atol=0, rtol=0)


@pytest.mark.parametrize("few_frozen", [0, 1000])
@pytest.mark.parametrize("frozen_first", [False, True])
def test_adapters_that_are_unloaded_inside_the_block_come_back(
    frozen_first, few_frozen, monkeypatch
):
    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", few_frozen)
    opt, expected = averaged(model := lora())
    live = model(X)
    if frozen_first:
        model.requires_grad_(False)
    with refusal(), opt.past_weights():
        model.merge_and_unload()
    torch.testing.assert_close(model(X), live)
    with opt.past_weights():
        torch.testing.assert_close(model(X), expected(X))


def test_a_layer_may_be_wrapped_inside_the_block_and_parameters_may_be_hidden():
    class ListsTheHead(nn.Sequential):
        def parameters(self, recurse=True):
            return self[-1].parameters()

    model = ListsTheHead(*h.make_model())
    h.train(opt := h.wrap("distill", model), model, BATCHES)
    past = opt.past(lambda net: net(X))
    with opt.past_weights():
        model[0] = torch.compile(model[0], backend="eager")
        torch.testing.assert_close(model(X), past)


def test_the_past_of_adapters_that_are_merged_for_good_is_refused():
    opt, _ = averaged(model := lora())
    live = model(X)
    model.merge_and_unload()
    for read in (opt.past_state_dict, opt.state_dict):
        with pytest.raises(RuntimeError, match="merged and removed"):
            read()
    opt.snapshot()
    with opt.past_weights():
        torch.testing.assert_close(model(X), live)


def test_the_past_is_merged_in_another_model():
    opt, expected = averaged(model := lora())
    (export := copy.deepcopy(model)).load_state_dict(opt.past_state_dict())
    torch.testing.assert_close(export.merge_and_unload()(X), expected(X))


def test_adapters_may_be_merged_for_good_before_the_first_step():
    opt, _ = averaged(model := lora(), BATCHES[:0])
    live = model(X)
    model.merge_and_unload()
    with opt.past_weights():
        torch.testing.assert_close(model(X), live)
