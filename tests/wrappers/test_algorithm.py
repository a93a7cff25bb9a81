"""Both wrappers and both forms, against the literal Algorithm 1."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from retroopt import RetroWrapper, _checks, retrospective_loss
from tests import helpers as h

OPTIMIZERS = {
    name: partial(kind, lr=0.02)
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
} | {
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "foreach": partial(optim.Adam, lr=0.02, foreach=True),
    "fused": partial(optim.AdamW, lr=0.02, fused=True),
}
del OPTIMIZERS["Muon"]  # It takes only matrices, and has its own test.

retro = {"kappa": st.floats(0, 5), "norm": st.sampled_from(["l1", "l2"])}
distill = {
    "temperature": st.floats(0.5, 5),
    "tolerance": st.none() | st.floats(0.01, 1),
    "agreement": st.sampled_from([0, 3]),
}
decays = st.sampled_from([0.0, 0.3, 0.99])
DRAWN = {
    "retro": retro | {"period": st.none() | st.integers(1, 5)},
    "retro-memory": retro,
    "distill": distill | {"decay": st.none() | decays},
    "distill-memory": distill | {"decay": decays},
    "class-memory": distill | {"decay": st.none() | decays},
}


@h.each_kind
@h.each_form
@settings(max_examples=25)
@given(data=st.data())
def test_follows_algorithm_1(kind, form, data):
    shared = {"warmup": st.integers(0, 6), "weight": st.floats(0.01, 1)}
    changes = data.draw(st.fixed_dictionaries(DRAWN[kind] | shared))
    make_optimizer = OPTIMIZERS[data.draw(st.sampled_from(sorted(OPTIMIZERS)))]
    model = h.make_model(data.draw(st.booleans()), dropout=data.draw(st.sampled_from([0, 0.3])))
    literal, batches = h.reference(kind, model, make_optimizer, **changes), h.make_batches(12)
    opt = h.wrap(kind, model, make_optimizer(model.parameters()), **changes)
    torch.manual_seed(1)
    h.train(opt, model, batches, form)
    torch.manual_seed(1)
    h.assert_same(model, h.train_reference(literal, batches))


@h.each_kind
def test_so_does_the_code_that_a_gpu_runs(kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(_checks, "value_range", lambda *_, may_sync: None)
    model, batches = h.make_model(), h.make_batches(9)
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))


def summed_gradient_steps(make_optimizer, model, inputs, kappa):
    """Steps on grad(task) + grad(term), each taken apart, as the paper's line 15 has it."""
    twin, past = copy.deepcopy(model), copy.deepcopy(model)
    plain, y = make_optimizer(twin.parameters()), torch.arange(len(inputs)) % 3
    opt = RetroWrapper(make_optimizer(model.parameters()), model, kappa=kappa, weight=1)

    def closure():
        plain.zero_grad()
        task = F.cross_entropy(twin(inputs), y)
        term = retrospective_loss(twin(inputs), past(inputs), y, kappa=kappa)
        task.backward()
        term.backward()
        return task + term

    for _ in range(3):
        opt.step(lambda net: net(inputs), target=y, criterion=F.cross_entropy)
        plain.step(closure)
    h.assert_same(model, twin, 1e-8)
    assert not torch.equal(model(inputs), past(inputs))


@pytest.mark.parametrize("name", [*OPTIMIZERS, "LBFGS"])
@settings(max_examples=3)
@given(kappa=st.floats(0, 5))
def test_a_step_is_the_optimizers_step_on_the_summed_gradient(name, kappa):
    make_optimizer = OPTIMIZERS.get(name, partial(optim.LBFGS, lr=0.1, max_iter=3))
    summed_gradient_steps(make_optimizer, h.make_model(), h.make_batches(1)[0][1], kappa)


def test_muon():
    model = nn.Linear(5, 3, bias=False).double()
    summed_gradient_steps(optim.Muon, model, h.make_batches(1)[0][1], 2)


@pytest.mark.parametrize("make_optimizer", [optim.SparseAdam, partial(optim.SGD, lr=0.1)])
def test_sparse_gradients(make_optimizer):
    model = nn.Embedding(9, 3, sparse=True).double()
    summed_gradient_steps(make_optimizer, model, torch.tensor([1, 4, 4, 7]), 2)


def test_a_trajectory_worked_out_by_hand():
    # The output is the weight w, the target 10, the task loss 0 and the learning rate 1. The slope
    # is -3 + 2 * sign(past - w): -3 while past == w, then -5. Step 2 stores w = 3, and step 4, 13.
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    opt = RetroWrapper(optim.SGD(model.parameters(), 1), model, norm="l1", weight=1, period=2)
    x, y, seen = torch.ones(1), torch.tensor([10.0]), []
    for _ in range(4):
        opt.step(
            lambda net: net(x), target=y, criterion=lambda o, _: 0 * o.sum(), activation="identity"
        )
        seen.append((model.weight.item(), opt.past(lambda net: net(x)).item()))
    assert seen == [(3, 0), (8, 3), (13, 3), (12, 13)]


@h.each_kind
@h.each_form
@pytest.mark.parametrize("off", [{"warmup": 99}, {"weight": 0}])
def test_while_off_training_is_the_optimizers_own(kind, form, off):
    model, twin = h.make_model(True, 0.3), h.make_model(True, 0.3)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    opt, plain = h.wrap(kind, model, **off), h.sgd(twin.parameters())
    torch.manual_seed(1)
    h.train(opt, model, h.make_batches(7), form)
    torch.manual_seed(1)
    for _, x, y in h.make_batches(7):
        plain.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        plain.step()
    h.assert_same(model, twin, 0)
    assert (len(passes), opt.active, opt.last_term, opt.steps) == (7, False, 0, 7)


@h.each_kind
def test_settings_can_change_between_steps(kind):
    model = h.make_model()
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    for step, batch in enumerate(h.make_batches(8)):
        for target in (opt, literal):
            target.weight = step % 3 / 2
            setattr(target, "kappa" if "retro" in kind else "temperature", 1 + step)
        h.own_loop(opt, model, batch)
        literal.train_on(batch)
    h.assert_same(model, literal.model)


def test_step_returns_the_task_loss_and_keeps_the_term_for_logging():
    model, [(_, x, y)] = h.make_model(), h.make_batches(1)
    opt, before = h.wrap("retro", model, warmup=0), model(x).detach()
    loss = opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)
    torch.testing.assert_close(loss, F.cross_entropy(before, y))
    torch.testing.assert_close(opt.last_term, 0.1 * retrospective_loss(before, before, y))
    assert not loss.requires_grad
    assert not opt.last_term.requires_grad


@pytest.mark.parametrize(
    "criterion", [nn.CrossEntropyLoss(ignore_index=0), partial(F.cross_entropy, ignore_index=0)]
)
def test_the_term_ignores_what_the_criterion_ignores(criterion):
    model, [(_, x, y)] = h.make_model(), h.make_batches(1, size=20)
    opt, kept = h.wrap("retro", model, warmup=0), model(x[y > 0]).detach()
    opt.step(lambda net: net(x), target=y, criterion=criterion)
    torch.testing.assert_close(opt.last_term, 0.1 * retrospective_loss(kept, kept, y[y > 0]))


@h.each_kind
def test_the_zero_of_warm_up_acts_like_any_term(kind):
    model, [(index, x, y)] = h.make_model(), h.make_batches(1)
    opt, output = h.wrap(kind, model), model(x)
    term = opt.loss(output, y, lambda net: net(x), reduction="none", index=index)
    assert torch.equal(term, torch.zeros(8).double())
    term.sum().backward()
    term += 1
    assert all(parameter.grad is None for parameter in model.parameters())


@h.each_snapshot
def test_weights_loaded_after_wrapping_are_the_first_past(kind):
    model, batches = h.make_model(), h.make_batches(3)
    opt = h.wrap(kind, model, warmup=0)
    with torch.inference_mode():  # A trainer's sanity check, and Accelerate's prepare().
        h.total_loss(opt, model, batches[0])
    opt.load_state_dict(opt.state_dict())
    model.load_state_dict({name: -value for name, value in model.state_dict().items()})
    literal = h.reference(kind, model, warmup=0)
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))


@pytest.mark.parametrize("steps_before", [0, 3])
def test_manual_snapshots(steps_before):
    model, batches = h.make_model(batch_norm=True), h.make_batches(4)
    opt, x = h.wrap("retro", model, period=None), batches[0][1]
    h.train(opt, model, batches[:steps_before])
    opt.snapshot()
    chosen = copy.deepcopy(model).eval()
    h.train(opt, model, batches)
    assert torch.equal(opt.past(lambda net: net(x)), chosen(x))
