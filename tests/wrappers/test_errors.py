"""Bad input is refused at once, with its name, and changes nothing."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retroopt import RetroWrapper, ShortPeriodWarning
from tests import helpers as h

ERRORS = (TypeError, ValueError)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *(("retro", "kappa", value) for value in (-1, torch.nan, "2", None)),
        *(("retro", "period", value) for value in (0, 2.5, True)),
        *(("distill", "weight", value) for value in (-0.1, torch.inf)),
        *(("distill", "decay", value) for value in (1, -0.1)),
        ("retro", "norm", "L1"),
        ("retro", "warmup", 0.1),
        ("retro", "activation", "relu"),
        ("retro", "past_mode", "test"),
        ("retro", "compile", "max-autotune"),
        ("distill", "temperature", 0),
        *(("distill", "tolerance", value) for value in (0, torch.inf)),
        ("distill", "agreement", -1),
        ("distill", "memory", 0),
        ("distill", "memory", True),
        ("retro", "memory_device", "cpu"),
        ("retro-memory", "period", 7),
        ("retro-memory", "compile", True),
        ("distill-memory", "past_mode", "train"),
    ],
)
def test_bad_settings(kind, name, value):
    with pytest.raises(ERRORS, match=name) as caught:
        h.wrap(kind, h.make_model(), **{name: value})
    assert repr(value) in str(caught.value)


def test_agreement_in_regression_is_refused_during_warm_up():
    opt = h.wrap("distill", h.make_model(), agreement=3, activation="identity", warmup=5)
    with pytest.raises(ValueError, match=r"agreement=3\.0 compares class probabilities"):
        opt.loss(torch.zeros(8, 3), torch.zeros(8, 3), lambda net: net)


def test_a_refused_assignment_keeps_the_old_value():
    opt = h.wrap("retro", h.make_model())
    with pytest.raises(ValueError, match="kappa"):
        opt.kappa = -1
    with pytest.raises(AttributeError, match="period is fixed"):
        opt.period = 9
    assert (opt.kappa, opt.period) == (2, 3)


def test_optimizer_and_model_must_belong_together():
    model = h.make_model()
    with pytest.raises(ValueError, match="shares no parameter"):
        RetroWrapper(h.sgd(h.make_model().parameters()), model)
    with pytest.raises(TypeError, match="optimizer comes first"):
        RetroWrapper(model, h.sgd(model.parameters()))
    with pytest.raises(TypeError, match="model must be"):
        RetroWrapper(h.sgd(model.parameters()), model.parameters())


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("retro", {"target": torch.full((8,), 3)}, "target holds 3"),
        ("distill", {"target": torch.zeros(7).long()}, r"\(7,\).*\(8, 3\)"),
        ("retro", {"target": torch.zeros(8, 3)}, "activation="),
        ("retro", {"target": None}, "target is missing"),
        ("retro", {"closure": None}, "closure is needed"),
        ("retro", {"closure": lambda: 0}, "one argument"),
        ("retro", {"closure": lambda net: (net(torch.randn(8, 5).double()),)}, "pick one"),
        ("retro", {"criterion": None}, "criterion must be"),
        ("retro", {"criterion": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ("retro", {"reduction": "none"}, "no scalar"),
        ("retro", {"kappa": 1}, "Unknown options"),
        ("retro-memory", {"index": None}, "index is needed"),
        ("distill-memory", {"index": torch.arange(7)}, "one index for each row"),
        ("distill-memory", {"index": torch.arange(8) - 1}, "index holds -1"),
        ("distill-memory", {"index": torch.arange(8) + 17}, "index holds 24"),
        ("distill-memory", {"index": torch.ones(8).bool()}, "index must hold integers"),
    ],
)
def test_a_bad_first_step_fails_in_warm_up_and_leaves_no_trace(kind, change, message):
    model, batches = h.make_model(batch_norm=True), h.make_batches(5)
    opt, literal = h.wrap(kind, model, warmup=2), h.reference(kind, model, warmup=2)
    index, x, y = batches[0]
    arguments = {"closure": lambda net: net(x), "target": y, "criterion": F.cross_entropy}
    with pytest.raises(ERRORS, match=message):
        opt.step(**arguments | {"index": index} | change)
    h.assert_same(model, literal.model, 0)
    assert (opt.steps, opt.state) == (0, {})
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))


@pytest.mark.parametrize("closure", [None, lambda: 0, torch.zeros(1)])
def test_a_bad_closure_in_an_own_loop_fails_in_warm_up(closure):
    model, [(_, x, y)] = h.make_model(), h.make_batches(1)
    with pytest.raises(TypeError, match="lambda net: net"):
        h.wrap("retro", model).loss(model(x), y, closure)


def test_a_forward_closure_without_a_target():
    with pytest.raises(TypeError, match="target=y"):
        h.wrap("retro", h.make_model()).step(lambda net: net)


@h.each_kind
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_step_without_the_term_shows_the_missing_line(kind, with_closure):
    model, [batch] = h.make_model(), h.make_batches(1)
    opt, before = h.wrap(kind, model, warmup=0), copy.deepcopy(model)
    with torch.no_grad():
        h.total_loss(opt, model, batch)

    def backward():
        model(batch[1]).sum().backward()

    backward()
    with pytest.raises(RuntimeError, match=r"loss \+ opt.loss\(out, y, "):
        opt.step(backward if with_closure else None)
    h.assert_same(model, before, 0)
    assert opt.steps == 0


def test_the_term_may_be_guarded_by_active():
    model = h.make_model()
    opt, literal = h.wrap("retro", model, warmup=3), h.reference("retro", model, warmup=3)
    for number, batch in enumerate(h.make_batches(5)):
        opt.param_groups[0]["lr"] = literal.optimizer.param_groups[0]["lr"] = number / 10
        opt.zero_grad()
        _, x, y = batch
        (h.total_loss(opt, model, batch) if opt.active else F.cross_entropy(model(x), y)).backward()
        opt.step()
        literal.train_on(batch)
    h.assert_same(model, literal.model)


def test_a_short_period_is_warned_of_at_the_users_line():
    model = h.make_model()
    with pytest.warns(ShortPeriodWarning, match="period=10") as caught:
        RetroWrapper(h.sgd(model.parameters()), model, period=10)
    assert caught[0].filename == __file__
    with pytest.warns(ShortPeriodWarning, match="every 3 steps"):
        h.train(h.wrap("retro-memory", model), model, h.make_batches(1))

    with warnings.catch_warnings(action="error"):
        RetroWrapper(h.sgd(model.parameters()), model)
        opt = RetroWrapper(h.sgd(model.parameters()), model, period=10, kappa=0)
        noisy = h.make_model(dropout=0.5)
        damped = RetroWrapper(h.sgd(noisy.parameters()), noisy, period=2, kappa=4, weight=1 / 7)
    with pytest.warns(ShortPeriodWarning):
        damped.weight = 1
    with pytest.warns(ShortPeriodWarning):
        opt.kappa = 1


def test_the_wrapped_optimizer_cannot_be_swapped():
    model = h.make_model()
    opt = h.wrap("retro", model)
    with pytest.raises(AttributeError, match="Wrap the new optimizer anew"):
        opt.base = h.sgd(model.parameters())
